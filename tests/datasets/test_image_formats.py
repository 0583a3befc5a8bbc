"""TIFF as instruments and libraries write it, the newer formats, and ranges that a type does not tell."""

import contextlib
import io

import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from stepcell.datasets.accounting import name_unused
from stepcell.datasets.imaging import listing, reading
from stepcell.datasets.imaging.cache import ImageCache
from stepcell.datasets.imaging.images import (
    Page,
    Picture,
    image_size,
    list_images,
    pages,
    picture_of,
    read_image,
    read_picture,
    readable_images,
    write_picture,
    write_stack,
)
from stepcell.datasets.imaging.metadata import Metadata
from stepcell.runtime.errors import InputError

RNG = np.random.default_rng(1)
DEEP = RNG.integers(0, 65536, (20, 36, 5), np.uint16)
BYTES = (DEEP >> 8).astype(np.uint8)
SMOOTH = np.array(Image.fromarray(BYTES[:2, :3, :3]).resize((48, 32), Image.BICUBIC))


def tiff(array, **options):
    stream = io.BytesIO()
    tifffile.imwrite(stream, array, **options)
    return stream.getvalue()


def encoded(image, kind, **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


@pytest.mark.parametrize("dtype", ["u1", "u2", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_every_layout_order_and_compression_gives_the_samples(dtype, channels):
    values = {"u1": BYTES, "u2": DEEP, "i4": DEEP}.get(dtype, BYTES / 256)[..., :channels].astype(dtype)
    kind = {"photometric": "rgb" if channels > 2 else "minisblack"}
    kind |= {} if channels % 2 else {"extrasamples": ["unassalpha"]}
    layouts = [(values, "contig"), (values.transpose(2, 0, 1), "separate")]
    for array, layout in layouts if channels > 1 else [(values[..., 0], None)]:
        for options in (
            {"byteorder": ">", "compression": "zlib"},
            {"compression": "lzw", "predictor": True, "rowsperstrip": 7},
            {"bigtiff": True, "tile": (16, 16), "compression": "zstd"},
        ):
            picture = read_picture(tiff(array, planarconfig=layout, **kind, **options))
            np.testing.assert_array_equal(picture.stacked(), values)
            assert picture.pixels.dtype == {"u1": "u1", "u2": "u2", "i4": "u2"}.get(dtype, "f4")


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("1", name) for name in ("raw", "tiff_ccitt", "group3", "group4")]
    + [("RGB", name) for name in ("tiff_lzw", "jpeg", "tiff_adobe_deflate", "packbits", "lzma", "zstd")]
    + [("P", "tiff_lzw"), ("YCbCr", "jpeg"), ("CMYK", "tiff_lzw"), ("L", "jpeg")],
)
def test_what_libtiff_writes_is_read_as_it_reads_it(tmp_path, mode, compression):
    first, second = (Image.fromarray(pixels).convert(mode) for pixels in (SMOOTH, SMOOTH[::-1]))
    first.save(tmp_path / "a.tif", compression=compression, save_all=True, append_images=[second])
    found = pages(tmp_path / "a.tif")
    assert len(found) == 2
    with Image.open(tmp_path / "a.tif") as shown:
        for page in found:
            shown.seek(page.index)
            np.testing.assert_array_equal(read_image(page), np.array(shown.convert("RGB")))


def test_bands_that_are_not_called_colours(tmp_path, caplog):
    bands = {"photometric": "minisblack", "planarconfig": "contig"}
    np.testing.assert_array_equal(read_picture(tiff(DEEP[..., :3], **bands)).stacked(), DEEP[..., :3])
    inverted = read_picture(tiff(DEEP[..., 0], photometric="miniswhite"))
    np.testing.assert_array_equal(inverted.pixels, 65535 - DEEP[..., :1])
    with pytest.raises(InputError, match="5 planes"):
        read_picture(tiff(DEEP, **bands))
    (tmp_path / "a.tif").write_bytes(tiff(DEEP[..., :4], photometric="rgb", extrasamples=["unspecified"]))
    assert read_picture(readable_images([tmp_path / "a.tif"], False)[0]).alpha is None
    assert "beyond red, green and blue" in caplog.text


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"imagej": True, "truncate": True}, {"ome": True}])
def test_a_stack_is_its_pages_and_is_written_back_as_one(tmp_path, options, caplog):
    stack, path = DEEP.transpose(2, 0, 1), tmp_path / "a.tif"
    tifffile.imwrite(path, stack, byteorder=">", **options)
    assert pages(path) == [Page(path, index) for index in range(5)]
    write_stack(tmp_path / "b.tif", map(read_picture, pages(path)))
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "b.tif"), stack)
    readable_images([path], False, stacks=True)
    assert not caplog.records
    readable_images([path], False)
    assert "leaves 4 unused" in caplog.text
    path.write_bytes(path.read_bytes()[:4000])
    with pytest.raises(InputError, match=r"cut off|truncated"):
        readable_images([path], False, stacks=True)


def test_a_thumbnail_is_no_page(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(SMOOTH)
        writer.write(SMOOTH[::4, ::4], subfiletype=1)
    assert pages(tmp_path / "a.tif") == [tmp_path / "a.tif"]


def test_float_colour_with_alpha_is_written_exactly(tmp_path):
    values = (DEEP / 65535).astype(np.float32)
    write_picture(tmp_path / "a.tif", Picture(values[..., :3], values[..., 3], Metadata(profile=b"wide")))
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "a.tif"), values[..., :4])
    assert read_picture(tmp_path / "a.tif").metadata.profile == b"wide"


def test_a_narrow_range_is_named_and_can_be_set(tmp_path, caplog):
    values, path = DEEP[..., 0] >> 4 | 1, tmp_path / "a.tif"
    values[0, 0] = 4095
    tifffile.imwrite(path, values)
    readable_images([path], False, bit_depth=12)
    assert not caplog.records
    with pytest.raises(InputError, match=r"a.tif: the brightest value is 4095 .* --bit_depth 12"):
        readable_images([path], skip_bad=True)
    picture = read_picture(path, bit_depth=12)
    np.testing.assert_allclose(picture.to_float()[..., 0], values / 4095, rtol=1e-6)
    np.testing.assert_array_equal(read_image(path, 1, bit_depth=12)[..., 0], np.rint(values / 4095 * 255))
    np.testing.assert_array_equal(
        picture.with_values(2 * picture.to_float()).pixels[..., 0], np.minimum(2 * values, 4095)
    )
    np.testing.assert_array_equal(read_image(tiff(SMOOTH), bit_depth=12), SMOOTH)
    with pytest.raises(InputError, match=r"a.tif: .*4095 does not fit --bit_depth 10. Give at least 12"):
        read_picture(path, bit_depth=10)


@pytest.mark.parametrize(
    ("name", "kind"), [("a.avif", "AVIF"), ("a.jpg", "AVIF"), ("a.jp2", "JPEG2000"), ("a.mpo", "MPO")]
)
def test_newer_formats_whatever_their_name(tmp_path, name, kind):
    image = Image.fromarray(SMOOTH)
    both_eyes = {"save_all": True, "append_images": [image.rotate(180)]} if kind == "MPO" else {}
    image.save(tmp_path / name, kind, quality=95, **both_eyes)
    (file,) = readable_images(list_images(tmp_path), False)
    assert image_size(file) == (32, 48)
    assert np.abs(read_image(file) - SMOOTH.astype(int)).mean() < 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_a_pillow_image_gives_what_its_file_does(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    content = encoded(Image.fromarray(SMOOTH), kind, exif=exif)
    np.testing.assert_array_equal(picture_of(Image.open(io.BytesIO(content))).pixels, read_image(content))


def test_png_with_large_metadata():
    history = PngImagePlugin.PngInfo()
    history.add_text("history", "x" * 3_000_000, zip=True)
    for options in ({"pnginfo": history}, {"icc_profile": bytes(3_000_000)}):
        np.testing.assert_array_equal(read_image(encoded(Image.fromarray(SMOOTH), "PNG", **options)), SMOOTH)


def test_heic_is_read_with_its_plugin():
    stream = io.BytesIO()
    pytest.importorskip("pillow_heif").from_pillow(Image.fromarray(SMOOTH)).save(stream, quality=95)
    assert np.abs(read_image(stream.getvalue()) - SMOOTH.astype(int)).mean() < 3


def test_heic_without_its_plugin_gives_the_pip_line(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(reading, "READS_HEIC", False)
    monkeypatch.setattr(listing, "SUFFIXES", listing.SUFFIXES - set(listing.HEIC_SUFFIXES))
    (tmp_path / "a.HEIC").write_bytes(b"\0\0\0\x18ftypheic" + bytes(12))
    with pytest.raises(InputError, match="pip install pillow-heif"):
        read_picture(tmp_path / "a.HEIC")
    with pytest.raises(InputError, match="pip install pillow-heif"):
        listing.require_images(tmp_path, "--data")
    name_unused(tmp_path, "--data", [])
    assert "1 .heic file was not read (a.HEIC). HEIC needs a plug-in: pip" in caplog.text


def test_the_cache_drops_what_was_read_first(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", DEEP.transpose(2, 0, 1))
    cache, frames = ImageCache(2 * DEEP[..., 0].nbytes), pages(tmp_path / "a.tif")
    read = [cache.read(frame) for frame in frames[:3]]
    assert [cache.read(frames[index]) is read[index] for index in (2, 1, 0)] == [True, True, False]


@pytest.mark.filterwarnings("ignore")
def test_damaged_files_are_read_or_refused_in_a_sentence(tmp_path, rounds=40):
    image, rng = Image.fromarray(SMOOTH), np.random.default_rng(0)
    for content in (
        tiff(DEEP[:4, :4].transpose(2, 0, 1), imagej=True),
        tiff(DEEP[..., :3], compression="lzw", tile=(16, 16)),
        tiff(DEEP[:8, :8, 0] / 65535, compression="zlib", byteorder=">"),
        encoded(image.convert("P"), "TIFF"),
        encoded(image, "AVIF"),
        encoded(image, "JPEG2000"),
    ):
        for _ in range(rounds):
            data = np.frombuffer(content, np.uint8).copy()
            data[rng.integers(min(len(data), rng.choice([300, 10_000])), size=3)] = rng.integers(256, size=3)
            (tmp_path / "a.tif").write_bytes(data[: rng.integers(len(data)) if rng.random() < 0.2 else None])
            with contextlib.suppress(InputError):
                for page in pages(tmp_path / "a.tif"):
                    assert read_picture(page).pixels.shape[:2] == image_size(page)


@pytest.mark.parametrize(
    ("content", "kind"),
    [(b"\n<!DOCTYPE html>", "web page"), (b"\xff\n0", "JPEG XL"), (b"version https://git-lfs", "Git LFS")],
)
def test_what_only_bears_an_images_name_is_called_what_it_is(content, kind):
    with pytest.raises(InputError, match=f"a.jpg: is .*{kind}"):
        read_picture(content, name="a.jpg")
