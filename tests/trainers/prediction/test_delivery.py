"""`--format`, `--quality` and `--resize`, and animations."""

import json

import numpy as np
import pytest
import tifffile
from identity import passed_through
from PIL import Image, ImageSequence
from stored_models import stored_model
from video_files import first_frame, save_video

import stepcell

NOISE = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)
TIMES = [40, 100, 20, 250]


@pytest.mark.parametrize(
    ("name", "form", "written", "kind"),
    [
        ("a.jpg", "mindir", "a.png", "PNG"),
        ("a.tiff", "mindir", "a.tif", "TIFF"),
        ("a.png", "jpg", "a.jpg", "JPEG"),
        ("a.png", "webp", "a.webp", "WEBP"),
        ("a.JPEG", "same", "a.jpeg", "JPEG"),
        ("a.bmp", "same", "a.bmp", "BMP"),
        ("a.gif", "same", "a.gif", "GIF"),
    ],
)
def test_the_format(tmp_path, name, form, written, kind):
    Image.fromarray(NOISE).save(tmp_path / name)
    [result] = passed_through(tmp_path, tmp_path / "out", format=form)
    assert (result.name, Image.open(result).format) == (written, kind)
    if kind != "JPEG":
        np.testing.assert_array_equal(
            *(Image.open(file).convert("RGB") for file in (result, tmp_path / name))
        )


@pytest.mark.parametrize("name", ["a.jpg", "a.webp", "a.mp4", "a.webm"])
def test_a_lower_quality_gives_a_smaller_file(tmp_path, name):
    source = tmp_path / name
    save_video(source, [NOISE] * 2) if name.endswith(("4", "m")) else Image.fromarray(NOISE).save(source)
    files = [passed_through(source, tmp_path / f"{q}", format="same", quality=q)[0] for q in (20, 70, 99)]
    low, middle, high = (file.stat().st_size for file in files)
    assert low < middle < high


def test_what_a_format_cannot_hold_is_named(tmp_path, caplog):
    half_clear = np.broadcast_to(np.uint16([0, 65535, 0, 32768]), (8, 8, 4))
    tifffile.imwrite(tmp_path / "a.tif", half_clear, photometric="rgb", extrasamples=["unassalpha"])
    tifffile.imwrite(tmp_path / "b.tif", NOISE.transpose(2, 0, 1), photometric="minisblack")
    single, stack = passed_through(tmp_path, tmp_path / "out", format="jpg")
    assert Image.open(single).getpixel((4, 4)) == pytest.approx((127, 255, 127), abs=2)
    assert stack.name == "b.tif" and "It stays .tif" in caplog.text
    assert "loses its bit depth" in caplog.text and "loses its transparency" in caplog.text


@pytest.mark.parametrize(
    ("resize", "size"),
    [
        (1.5, (48, 36)),
        ("3x", (96, 72)),
        ("50%", (16, 12)),
        ("100x48", (64, 48)),
        ("200x", (200, 150)),
        ("x18", (24, 18)),
    ],
)
def test_the_final_size(tmp_path, resize, size):
    ramp = np.linspace(0, 248, 32).astype(np.uint8)[None].repeat(24, 0)
    Image.fromarray(ramp).save(tmp_path / "a.png", dpi=(32, 24))
    save_video(tmp_path / "b.mp4", [NOISE])
    picture, video = passed_through(tmp_path, tmp_path / "out", 2, resize=resize)
    with Image.open(picture) as image:
        assert image.size == size == (first_frame(video).width, first_frame(video).height)
        assert image.info["dpi"] == pytest.approx(size, abs=0.03)
        np.testing.assert_allclose(image, np.array(Image.fromarray(ramp).resize(size), float), atol=4)


@pytest.mark.parametrize("resize", ["big", "0", "x", "-2", "0x0", "nan"])
def test_a_size_that_is_none_is_refused(resize):
    with pytest.raises(stepcell.InputError, match="--resize takes a factor"):
        stepcell.resolve(stepcell.EditingConfig, {"resize": resize})


def played(path):
    with Image.open(path) as image:
        frames = [
            (np.array(frame.convert("RGBA")), frame.info["duration"])
            for frame in ImageSequence.Iterator(image)
        ]
        pixels, durations = zip(*frames, strict=True)
        return np.array(pixels) * (np.array(pixels)[..., 3:] > 0), list(durations), image.info.get("loop")


def animation(path, clear, **options):
    frames = np.full((4, 16, 16, 4), 0 if clear else 255, np.uint8)
    for number, frame in enumerate(frames):
        frame[4:8, 4 * number :][:, :4] = 60 * number, 200, 30, 255
        frame[12, 1] = 9, 9, 9, 255
    first, *rest = (Image.fromarray(frame if clear else frame[..., :3]) for frame in frames)
    disposal = {"disposal": 2} if path.suffix == ".gif" else {}
    first.save(path, save_all=True, append_images=rest, duration=TIMES, lossless=True, **disposal, **options)
    return path


@pytest.mark.parametrize("clear", [False, True])
@pytest.mark.parametrize(
    ("name", "form", "loops"),
    [
        ("a.gif", "same", {}),
        ("a.gif", "webp", {"loop": 0}),
        ("a.webp", "jpg", {"loop": 3}),
        ("a.png", "same", {}),
    ],
)
def test_an_animation_keeps_its_frames_and_times(tmp_path, name, form, loops, clear):
    source = animation(tmp_path / name, clear, **loops)
    [result] = passed_through(tmp_path, tmp_path / "out", format=form)
    assert result.suffix == (".webp" if form == "webp" else source.suffix)
    np.testing.assert_array_equal(played(result)[0], played(source)[0])
    assert played(result)[1:] == (TIMES, played(source)[2])


def test_a_detector_takes_an_animation_as_a_video(tmp_path):
    drawn, lines = stored_model("detection").predict(animation(tmp_path / "a.gif", False), tmp_path / "out")
    assert [json.loads(line)["time"] for line in lines.read_text().splitlines()] == [0, 0.04, 0.14, 0.16]
    assert sum(played(drawn)[1]) == sum(TIMES)


def test_an_animation_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("stepcell.datasets.imaging.animation.MOST_PIXELS", 4000)
    with pytest.raises(stepcell.InputError, match=r"a\.gif: 4 frames of 32x32 exceed"):
        passed_through(animation(tmp_path / "a.gif", False), tmp_path / "out", 2)
