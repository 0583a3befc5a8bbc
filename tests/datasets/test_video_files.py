"""Video files: rotation, colours, timing and sound, read and written."""

import attrs
import av
import numpy as np
import pytest
from video_files import first_frame, save_video, timing, to_yuv

from stepcell.datasets.imaging.images import Picture
from stepcell.datasets.imaging.video.reading import open_video
from stepcell.datasets.imaging.video.writing import write_video
from stepcell.runtime.errors import InputError

RGB = np.random.default_rng(0).integers(0, 256, (2, 3, 3), np.uint8).repeat(16, 0).repeat(16, 1)


def copied(source, change=lambda pixels: pixels):
    video, target = open_video(source), source.with_stem("copy")
    with write_video(target, video) as write:
        for frame in video.frames():
            write(attrs.evolve(frame, picture=Picture(change(frame.picture.pixels))))
    return target


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_frames_are_upright(tmp_path, turns, mirrored):
    video = open_video(save_video(tmp_path / "a.mov", [RGB], rotation=90 * turns, mirrored=mirrored))
    expected = np.rot90(RGB, turns)[:, :: -1 if mirrored else 1]
    [frame] = video.frames()
    assert video.size == expected.shape[:2]
    np.testing.assert_allclose(frame.picture.pixels, expected.astype(int), atol=2)


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("matrix", [1, 6, 9])
def test_the_colour_matrix_and_range_are_obeyed_and_kept(tmp_path, matrix, full_range, suffix):
    source = save_video(tmp_path / f"a{suffix}", [RGB], matrix=matrix, full_range=full_range)
    np.testing.assert_allclose(next(open_video(source).frames()).picture.pixels, RGB.astype(int), atol=2)
    frame = first_frame(copied(source))
    assert (frame.colorspace, frame.color_range) == (matrix, 1 + full_range)
    levels = frame.to_ndarray(format="yuv444p")[:, 8::16, 8::16]
    np.testing.assert_allclose(levels, to_yuv(RGB, matrix, full_range)[:, 8::16, 8::16], atol=3)


def test_an_untagged_video_is_tagged_once_players_would_take_it_for_hd(tmp_path):
    source = save_video(tmp_path / "a.mp4", [RGB], tagged=False)
    assert first_frame(copied(source)).colorspace == 2
    assert first_frame(copied(source, lambda pixels: pixels.repeat(20, 0))).colorspace == 6


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv", ".webm"])
def test_uneven_times_odd_sides_and_sound_are_kept(tmp_path, suffix):
    times = [0, 33, 50, 200, 210, 400, 440]
    source = save_video(tmp_path / f"a{suffix}", [RGB[:31, :45]] * 7, times, sound=0.45)
    target = copied(source)
    assert timing(target)[0] == pytest.approx(timing(source)[0], abs=0.022)  # one packet of sound
    assert timing(target)[1:] == timing(source)[1:]
    assert np.diff(timing(target)[1]) * 1000 == pytest.approx(np.diff(times))
    assert open_video(target).size == (31, 45)


def test_frames_can_be_written_at_a_higher_rate(tmp_path):
    video = open_video(save_video(tmp_path / "a.mp4", [RGB] * 4))
    with write_video(tmp_path / "b.mp4", video, speed_up=3) as write:
        for frame in video.frames():
            for third in range(3):
                step = frame.duration / 3
                write(attrs.evolve(frame, time=frame.time + third * step, duration=step))
    duration, times, *_ = timing(tmp_path / "b.mp4")
    assert [*times, duration] == pytest.approx(np.arange(13) / 75)


def test_ten_bits_and_wide_pixels_stay(tmp_path):
    ramp = np.broadcast_to(np.arange(20000, 24096, 64, np.uint16)[:, None], (16, 64, 3)).copy()
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", 25, {"qp": "0"}, width=64, height=16, pix_fmt="yuv420p10le")
        stream.codec_context.sample_aspect_ratio = 2
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(ramp, "rgb48le")), *stream.encode(None)])
    video = open_video(copied(tmp_path / "a.mp4"))
    pixels = next(video.frames()).picture.pixels
    assert video.pixel_aspect == 2 and len(np.unique(pixels[8, :, 1])) > 32
    np.testing.assert_allclose(pixels, ramp.astype(int), atol=300)


def one_frame(path, rotation=0, **tags):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 25, width=48, height=32)
        stream.set_display_rotation(rotation)
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(RGB, "rgb24")), *stream.encode(None)])
    return path


@pytest.mark.parametrize(("rotation", "shape"), [(90, 1 / 3), (180, 3), (270, 1 / 3)])
def test_a_turned_video_of_wide_pixels_keeps_its_shape_on_the_screen(tmp_path, rotation, shape):
    with av.open(str(copied(one_frame(tmp_path / "a.mp4", rotation, sample_aspect_ratio=2)))) as container:
        [stream] = container.streams.video
        assert stream.width * stream.sample_aspect_ratio / stream.height == pytest.approx(shape)


def test_the_primaries_and_the_transfer_curve_are_kept(tmp_path):
    bt2020, hlg = 9, 18
    frame = first_frame(copied(one_frame(tmp_path / "a.mp4", color_primaries=bt2020, color_trc=hlg)))
    assert (frame.color_primaries, frame.color_trc) == (bt2020, hlg)


def test_a_damaged_file_is_named_and_so_is_a_short_one(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (50, 16, 16, 3), np.uint8)
    for suffix in (".mp4", ".mkv"):
        path = save_video(tmp_path / f"a{suffix}", frames)
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=r"a.mp4: cannot be read as a video"):
        open_video(tmp_path / "a.mp4")
    with pytest.raises(InputError, match=r"a.mkv: is damaged: its frames from 0.\d+ to 2.00 s"):
        open_video(tmp_path / "a.mkv").verify(skip_bad=False)
