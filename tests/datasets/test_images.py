"""The image reader, writer and lister, on files as cameras and editors save them."""

import logging
import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from stepcell.datasets.imaging import images
from stepcell.datasets.imaging.images import image_size, list_images, read_image, read_picture
from stepcell.runtime.errors import InputError

RNG = np.random.default_rng(0)
RGB = RNG.integers(0, 256, (6, 10, 3), np.uint8)
DEEP = RNG.integers(0, 65536, (6, 10, 4), np.uint16)


def png(width, height, depth, colour_type, rows=b""):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">2I5B", width, height, depth, colour_type, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize("name", ["a.png", "A.BMP", "фото 1.Tif", "a.webp", "a.ppm"])
def test_lossless_formats_read_alike_from_paths_and_bytes(tmp_path, name):
    Image.fromarray(RGB).save(tmp_path / name, lossless=True)
    for source in (tmp_path / name, (tmp_path / name).read_bytes()):
        np.testing.assert_array_equal(read_image(source), RGB)
        assert image_size(source) == (6, 10)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("1", "png"),
        ("L", "pgm"),
        ("LA", "png"),
        ("P", "png"),
        ("RGBA", "png"),
        ("CMYK", "tif"),
        ("CMYK", "jpg"),
    ],
)
def test_every_mode_gives_the_colours_that_pillow_shows(tmp_path, mode, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(RGB).convert(mode).save(path)
    with Image.open(path) as shown:
        np.testing.assert_array_equal(read_image(path), np.array(shown.convert("RGB")))
        np.testing.assert_allclose(read_image(path, 1)[..., 0], np.array(shown.convert("L"), int), atol=1)
    assert (read_picture(path).alpha is not None) == mode.endswith("A")


@pytest.mark.parametrize(
    ("suffix", "channels"),
    [("png", 1), ("png", 3), ("png", 4), ("tif", 1), ("tif", 3), ("pgm", 1), ("ppm", 3)],
)
def test_16_bits_survive_reading_and_writing(tmp_path, suffix, channels):
    path, copy = tmp_path / f"a.{suffix}", tmp_path / f"b.{suffix}"
    cv2.imwrite(str(path), DEEP[..., [2, 1, 0, 3][:channels] if channels > 1 else 0])
    picture = read_picture(path)
    np.testing.assert_array_equal(picture.pixels, DEEP[..., : min(channels, 3)])
    np.testing.assert_array_equal(picture.to_uint8(min(channels, 3)), np.rint(picture.pixels / 257))
    images.write_picture(copy, picture.with_values(picture.to_float()))
    np.testing.assert_array_equal(*(cv2.imread(str(file), cv2.IMREAD_UNCHANGED) for file in (path, copy)))


def test_16_bit_grey_with_alpha():
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in DEEP[..., :2])
    picture = read_picture(png(10, 6, 16, 4, rows))
    np.testing.assert_array_equal(np.dstack([picture.pixels, picture.alpha]), DEEP[..., :2])


def test_alpha_and_colour_profile_follow_an_enlarged_picture(tmp_path):
    Image.new("RGBA", (10, 6), (1, 2, 3, 77)).save(tmp_path / "a.png", icc_profile=b"wide")
    picture = read_picture(tmp_path / "a.png").with_values(np.full((12, 20, 3), 2, np.float32))
    images.write_picture(tmp_path / "new" / "a.png", picture)
    with Image.open(tmp_path / "new" / "a.png") as written:
        assert written.getcolors() == [(240, (255, 255, 255, 77))]
        assert written.info["icc_profile"] == b"wide"


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(tmp_path, suffix, orientation):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(RGB).save(path, exif=exif)
    with Image.open(path) as stored:
        upright = np.array(ImageOps.exif_transpose(stored))
    np.testing.assert_array_equal(read_image(path), upright)
    assert image_size(path) == upright.shape[:2]
    assert image_size(path, exif=False) == read_image(path, exif=False).shape[:2]
    assert suffix == "tif" or image_size(path, exif=False) == (6, 10)


def test_listing_is_natural_and_skips_strays_runs_and_loops(tmp_path):
    wanted = ["f2.PNG", "F10.jpg", "sub/é.webp"]
    strays = [".DS_Store", "._f2.PNG", "Thumbs.db", "README", "png", "__MACOSX/a.png", ".git/a.png"]
    for name in [*wanted, *strays, "run/.stepcell", "run/samples.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    assert list_images(tmp_path) == [tmp_path / name for name in wanted]
    assert list_images(tmp_path, recursive=False) == [tmp_path / name for name in wanted[:2]]


def test_missing_and_empty_folders_name_the_flag(tmp_path):
    with pytest.raises(InputError, match=r"--data .*holds no images"):
        images.require_images(tmp_path, "--data")
    with pytest.raises(InputError, match=r"--data .*no such file"):
        images.require_images(tmp_path / "gone", "--data")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_bad_files_are_named_or_skipped(tmp_path, caplog):
    large = Image.fromarray(RNG.integers(0, 256, (64, 64, 3), np.uint8))
    large.save(tmp_path / "good.png")
    for name in ("cut.jpg", "cut.png"):
        large.save(tmp_path / name)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:1500])
    (tmp_path / "empty.png").touch()
    (tmp_path / "huge.png").write_bytes(png(13_000, 13_000, 8, 0))
    tifffile.imwrite(tmp_path / "nan.tif", np.array([[0.5, np.nan]], np.float32))
    tifffile.imwrite(tmp_path / "range.tif", np.array([[0.5, 255]], np.float32))
    paths = list_images(tmp_path)
    with pytest.raises(InputError, match=r"cut.jpg: .*truncated.* 5 more .*--skip_bad"):
        images.verify_images(paths, skip_bad=False)
    with caplog.at_level(logging.WARNING):
        assert images.readable_images(paths, skip_bad=True) == [tmp_path / "good.png"]
    for cause in ("cut.png: cannot", "empty.png: is empty", "160 megapixels", "holds NaN", "reaches 255"):
        assert cause in caplog.text
