"""Through a network that changes nothing, a picture's pixels, colours and metadata come back."""

import io
import itertools
import os
import struct

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from identity import INKS, LINEAR_GREY, LINEAR_P3, passed_through
from PIL import Image, ImageCms, ImageOps, PngImagePlugin
from PIL.ExifTags import IFD, Base
from stored_models import STORED

import stepcell
from stepcell.datasets.imaging.images import pages, read_picture

FORMS = [
    *itertools.product(["1", "L", "LA", "P", "RGB", "RGBA", "I;16"], ["png", "tif"]),
    *[("F", "tif"), ("CMYK", "tif"), ("L", "jpg"), ("RGB", "jpg"), ("CMYK", "jpg")],
    *[("RGB", "webp"), ("RGBA", "webp"), ("RGB", "avif")],
]
POSITION = {1: "N", 2: (48.0, 8.0, 15.5)}


def picture(mode, seed=0, size=(10, 14)):
    values = np.random.default_rng(seed).integers(0, 256, (*size, 4), np.uint8)
    if mode in ("I;16", "F"):
        return Image.fromarray(
            values[..., 0] * np.uint16(257) if mode == "I;16" else values[..., 0] / np.float32(255)
        )
    return Image.fromarray(values if "A" in mode else values[..., :3]).convert(mode)


def described(orientation=1, owner="A. Person"):
    exif = Image.Exif()
    exif[Base.Orientation], exif[Base.Copyright] = orientation, owner.encode()
    exif[IFD.Exif] = {Base.DateTimeOriginal: "2001:02:03 04:05:06", Base.ExposureTime: 0.125}
    exif[IFD.GPSInfo] = dict(POSITION)
    return exif


def shown(path):
    """The upright picture in sRGB, as Pillow and LittleCMS show it, and its alpha."""
    with Image.open(io.BytesIO(path.read_bytes())) as stored:
        profile, image = stored.info.get("icc_profile"), ImageOps.exif_transpose(stored)
    if image.mode in ("I;16", "F"):
        return np.array(image), profile
    alpha = np.array(image.convert("RGBA"))[..., 3]
    image = image.convert({"1": "L", "LA": "L", "P": "RGB", "RGBA": "RGB"}.get(image.mode, image.mode))
    if profile:
        image = ImageCms.profileToProfile(
            image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), 0, "RGB"
        )
    return np.array(image.convert("RGB")), alpha


@pytest.mark.parametrize(("mode", "suffix"), FORMS)
@settings(max_examples=4)
@given(
    seed=st.integers(0, 99),
    orientation=st.integers(1, 8),
    owner=st.text("aZ9©é写", min_size=1, max_size=9),
    dpi=st.tuples(st.integers(50, 900), st.integers(50, 900)),
    has_profile=st.booleans(),
    form=st.sampled_from(["mindir", "tif"]),
)
def test_every_mode_and_container(
    tmp_path_factory, mode, suffix, seed, orientation, owner, dpi, has_profile, form
):
    owner = ascii(owner) if suffix == "avif" else owner  # Pillow cannot write another beside a rotation.
    source, exif = tmp_path_factory.mktemp("in") / f"a.{suffix}", described(orientation, owner)
    exif[Base.XResolution], exif[Base.YResolution], exif[Base.ResolutionUnit] = *dpi, 2
    profile = {"CMYK": INKS, "RGB": LINEAR_P3, "RGBA": LINEAR_P3, "P": LINEAR_P3}.get(mode, LINEAR_GREY)
    # Given as bytes to Pillow's TIFF writer, a text loses its accents.
    options = {"tiffinfo": dict(exif)} if suffix == "tif" else {"exif": exif.tobytes()}
    picture(mode, seed).save(source, dpi=dpi, icc_profile=profile if has_profile else None, **options)

    [result] = passed_through(source, source.parent / "out", format=form)
    assert result.suffix == (".tif" if "tif" in (suffix, form) else ".png")
    for found, expected in zip(shown(result), shown(source), strict=True):
        if mode == "F" and isinstance(expected, np.ndarray):
            np.testing.assert_allclose(found, expected, atol=1e-6)
        else:
            np.testing.assert_array_equal(found, expected)
    with Image.open(result) as image:
        tags = image.getexif()
        assert tags.get(Base.Orientation, 1) == 1 and tags[Base.Copyright].encode("latin-1") == owner.encode()
        assert tags.get_ifd(IFD.Exif) == described()[IFD.Exif] and tags.get_ifd(IFD.GPSInfo) == POSITION
        assert image.info["dpi"] == pytest.approx(dpi[:: -1 if orientation > 4 else 1], abs=0.02)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("channels", [2, 3, 4])
def test_deep_colour_keeps_its_samples_and_its_profile(tmp_path, channels, suffix):
    values = np.random.default_rng(channels).integers(1, 65536, (6, 9, channels), np.uint16)
    profile, alpha = LINEAR_GREY if channels == 2 else LINEAR_P3, ["unassalpha"][: 1 - channels % 2]
    kind = {"photometric": "minisblack" if channels == 2 else "rgb", "planarconfig": "contig"}
    tifffile.imwrite(tmp_path / "a.tif", values, iccprofile=profile, extrasamples=alpha, **kind)
    [first] = passed_through(tmp_path / "a.tif", tmp_path / "first", format=suffix)
    [second] = passed_through(first, tmp_path / "second")
    np.testing.assert_array_equal(imagecodecs.imread(second), values)
    assert read_picture(second).metadata.profile == profile


def test_the_thumbnail_goes_and_the_size_follows(tmp_path):
    exif, thumbnail = described(6), io.BytesIO()
    exif[IFD.Exif] |= {Base.ExifImageWidth: 14, Base.ExifImageHeight: 10}
    picture("RGB").save(thumbnail, "JPEG")
    picture("RGB").save(tmp_path / "a.jpg", exif=exif.tobytes() + thumbnail.getvalue(), dpi=(300, 150))
    with Image.open(passed_through(tmp_path / "a.jpg", tmp_path / "out", 3, format="same")[0]) as image:
        camera = image.getexif().get_ifd(IFD.Exif)
        assert (image.format, image.info["dpi"]) == ("JPEG", (450, 900)) and b"JFIF" not in image.info["exif"]
        assert (camera[Base.ExifImageWidth], camera[Base.ExifImageHeight]) == image.size == (30, 42)


def test_a_pillow_answer_has_the_metadata_too(tmp_path):
    picture("RGB").save(tmp_path / "a.jpg", exif=described(3), dpi=(100, 100), icc_profile=LINEAR_P3)
    answer = stepcell.load(STORED / "editing/model.safetensors", resize=2)(Image.open(tmp_path / "a.jpg"))
    assert (answer.size, answer.info["dpi"], answer.info["icc_profile"]) == ((28, 20), (200, 200), LINEAR_P3)
    assert answer.getexif()[Base.Copyright] == "A. Person" and Base.Orientation not in answer.getexif()


@pytest.mark.parametrize("mode", ["RGB", "I;16"])
def test_png_keeps_its_colour_chunks_and_texts(tmp_path, mode, caplog):
    chunks = PngImagePlugin.PngInfo()
    kept = {b"gAMA": struct.pack(">I", 70000), b"cHRM": bytes(range(32)), b"cICP": bytes([12, 13, 0, 1])}
    for name, content in (kept | {b"tEXt": b"Copyright\0Mine"}).items():
        chunks.add(name, content)
    picture(mode).save(tmp_path / "a.png", pnginfo=chunks)
    [result] = passed_through(tmp_path / "a.png", tmp_path / "out", 2)
    assert all(name + content in result.read_bytes() for name, content in kept.items())
    assert Image.open(result).info["Copyright"] == "Mine" and not caplog.text
    passed_through(tmp_path / "a.png", tmp_path / "out", format="webp")
    assert "loses its PNG colour chunks" in caplog.text


@pytest.mark.parametrize("bits", [2, 4, 8, 16])
def test_a_transparent_grey(tmp_path, bits):
    levels = np.arange(16).reshape(2, 8) % 4
    rows = np.unpackbits(levels.astype(">u2").view("u1").reshape(2, 8, 2), 2)[..., -bits:].reshape(2, -1)
    pixels = imagecodecs.zlib_encode(np.insert(np.packbits(rows, 1), 0, 0, 1).tobytes())
    with (tmp_path / "a.png").open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        header = struct.pack(">IIB4x", 8, 2, bits)
        for chunk in ((b"IHDR", header), (b"tRNS", b"\0\2"), (b"IDAT", pixels), (b"IEND", b"")):
            PngImagePlugin.putchunk(file, *chunk)
    np.testing.assert_array_equal(read_picture(tmp_path / "a.png").alpha == 0, levels == 2)


@pytest.mark.parametrize(("axes", "shape"), [("YX", ()), ("TYX", (3,)), ("TZCYX", (2, 3, 2))])
@pytest.mark.parametrize("kind", ["imagej", "ome"])
def test_a_stack_keeps_its_axes_and_its_scale(tmp_path, kind, axes, shape):
    stack = np.random.default_rng(0).integers(0, 4096, (*shape, 6, 8), np.uint16)
    notes = (
        {"unit": "um", "spacing": 1.5} if kind == "imagej" else {"PhysicalSizeX": 0.5, "PhysicalSizeZ": 1.5}
    )
    options = {kind: True, "resolution": (2, 2), "photometric": "minisblack"}
    tifffile.imwrite(tmp_path / "a.tif", stack, metadata=notes | {"axes": axes}, **options)
    with tifffile.TiffFile(passed_through(tmp_path / "a.tif", tmp_path / "out", 2)[0]) as file:
        assert (file.series[0].axes, file.pages[0].resolution) == (axes, (4, 4))
        np.testing.assert_array_equal(file.asarray(), stack.repeat(2, -1).repeat(2, -2))
        if kind == "imagej":
            assert notes.items() <= file.imagej_metadata.items()
        else:
            assert 'PhysicalSizeX="0.25"' in file.ome_metadata and 'PhysicalSizeZ="1.5"' in file.ome_metadata


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("turned", [False, True])
def test_a_geotiff_covers_the_same_ground(tmp_path, centred, turned, caplog):
    def corners(path):
        with tifffile.TiffFile(path) as file:
            tags, (height, width) = file.pages[0].geotiff_tags, file.pages[0].shape[:2]
        pixels = np.array([[0, 0], [width, height]]) - (tags["GTRasterTypeGeoKey"] - 1) / 2
        if turned:
            matrix = np.array(tags["ModelTransformation"])
            return pixels @ matrix[:2, :2].T + matrix[:2, 3]
        point = np.array(tags["ModelTiepoint"])
        return point[3:5] + (pixels - point[:2]) * tags["ModelPixelScale"][:2] * [1, -1]

    keys = (1, 1, 0, 2, 1025, 0, 1, 1 + centred, 3072, 0, 1, 25832)
    matrix = [(34264, "d", 16, (3, 4, 0, 700, 4, -3, 0, 900, 0, 0, 0, 0, 0, 0, 0, 1))]
    place = matrix if turned else [(33550, "d", 3, (6, 9, 0)), (33922, "d", 6, (2, 1, 0, 700, 900, 0))]
    tifffile.imwrite(tmp_path / "a.tif", np.array(picture("RGB")), extratags=[*place, (34735, "H", 12, keys)])
    [result] = passed_through(tmp_path / "a.tif", tmp_path / "out", 3)
    np.testing.assert_allclose(corners(result), corners(tmp_path / "a.tif"))
    passed_through(tmp_path / "a.tif", tmp_path / "out", format="png")
    assert "loses its place on the map" in caplog.text


@pytest.mark.parametrize("mode", ["L", "P"])
def test_reading_a_late_page_does_not_walk_through_the_earlier_ones(tmp_path, mode):
    first, *rest = (picture(mode, seed) for seed in range(5))
    first.save(path := tmp_path / "a.tif", save_all=True, append_images=rest)
    last, before = pages(path)[-1], path.stat()
    with tifffile.TiffFile(path) as file:
        second = file.pages[1].offset
    with path.open("r+b") as stream:  # The chain of pages is cut, unknown to the reader.
        stream.seek(second)
        stream.write(bytes(6))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(read_picture(last).to_uint8(), rest[-1].convert("RGB"))


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_last_bytes_and_no_more(tmp_path, progressive, caplog):
    picture("RGB", size=(96, 128)).save(tmp_path / "whole.jpg", progressive=progressive)
    content = (tmp_path / "whole.jpg").read_bytes()
    for cut in (2, 9):
        (tmp_path / f"{cut}.jpg").write_bytes(content[:-cut])
        [result] = passed_through(tmp_path / f"{cut}.jpg", tmp_path / "out")
        np.testing.assert_array_equal(
            shown(result)[0][:78], cv2.imread(str(tmp_path / "whole.jpg"))[:78, :, ::-1]
        )
        assert caplog.text.count(f"{cut}.jpg lacks its last few bytes") == 1
    (tmp_path / "cut.jpg").write_bytes(content[: len(content) * 2 // 3])
    with pytest.raises(stepcell.InputError, match=r"cut\.jpg: .*truncated"):
        passed_through(tmp_path / "cut.jpg", tmp_path / "out")


@pytest.mark.parametrize("keep_gps", [False, True])
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_what_is_shared_tells_no_position_unless_asked(tmp_path, suffix, keep_gps):
    source, xmp = tmp_path / f"a.{suffix}", b'<x exif:GPSLatitude="48,8N"/>'
    picture("RGB", size=(32, 48)).save(source, exif=described(6).tobytes(), xmp=xmp, icc_profile=LINEAR_P3)
    with source.open("ab") as file:
        file.write(b"a film, with its location" if suffix == "jpg" else b"")
    detect = stepcell.load(STORED / "detection/model.safetensors", format="coco", keep_gps=keep_gps)
    detect.predict(source, tmp_path / "out")
    [drawn], [copy] = (
        list((tmp_path / "out" / folder).iterdir()) for folder in ("pictures", "coco/images/train")
    )
    for file in (drawn, copy):
        with Image.open(file) as image:
            assert image.getexif().get_ifd(IFD.GPSInfo) == (POSITION if keep_gps else {})
            assert (image.getexif()[Base.Copyright], image.info["icc_profile"]) == ("A. Person", LINEAR_P3)
        assert keep_gps or not (b"GPS" in file.read_bytes() or b"location" in file.read_bytes())
    np.testing.assert_array_equal(shown(copy)[0], shown(source)[0])
