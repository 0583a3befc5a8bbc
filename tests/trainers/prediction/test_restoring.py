"""Image to image: transparency, tiles, the noise's level, strength, and video."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mindspore import nn
from PIL import Image
from stored_models import stored_model
from video_files import save_video, timing

from stepcell.datasets.denoising.noise_level import measure_noise
from stepcell.datasets.imaging.images import Picture, read_image
from stepcell.datasets.imaging.photos import held_out_photos
from stepcell.datasets.imaging.tiling import Tile, run_tiled
from stepcell.datasets.imaging.video.reading import open_video
from stepcell.nets.restoration.enlarge import Bicubic
from stepcell.runtime.errors import InputError
from stepcell.trainers.denoising.config import DenoisingConfig
from stepcell.trainers.denoising.predictor import DenoisingPredictor
from stepcell.trainers.editing.config import EditingConfig, NetConfig
from stepcell.trainers.editing.predictor import EditingPredictor


class Halve(nn.Cell):
    def construct(self, x):
        return x / 2


def noisy(sigma):
    clean = read_image(held_out_photos()[0], 1)[..., 0]
    return (
        (clean + np.random.default_rng(0).normal(0, sigma, clean.shape)).round().clip(0, 255).astype(np.uint8)
    )


@pytest.mark.parametrize("channels", [1, 3])
def test_a_white_disc_is_enlarged_without_a_rim_of_the_hidden_colour(channels):
    disc = (np.hypot(*np.mgrid[-8:9, -8:9]) < 6).astype(np.uint8)
    palette = Image.fromarray(disc).convert("P")
    palette.putpalette([0, 255, 0, 255, 255, 255])
    palette.info["transparency"] = 0
    enlarge = EditingPredictor(Bicubic(channels, 4), EditingConfig(channels=channels))
    for large in map(np.asarray, enlarge([np.dstack([disc * 255] * 4), palette])):
        assert large[..., :3][large[..., 3] > 0].min() >= 254
        assert large[..., 3].mean() / 255 == pytest.approx(disc.mean(), abs=0.01)


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(length=st.integers(1, 150), size=st.integers(17, 40), multiple=st.sampled_from([2, 4, 8]))
def test_tiles_start_where_a_networks_strides_do(length, size, multiple):
    def first_of_each_cell(x):
        return x[::multiple].repeat(multiple)[: len(x)]

    values = np.arange(length, dtype=np.float32)
    found = run_tiled(first_of_each_cell, values, [Tile(0, size, margin=3, blend=2, multiple=multiple)])
    np.testing.assert_allclose(found, first_of_each_cell(values), atol=1e-4)


@pytest.mark.parametrize(
    ("receptive_field", "side", "warnings"), [(None, 40, 1), (9, 40, 1), (8, 40, 0), (None, 32, 0)]
)
def test_tiles_that_change_the_result_are_announced_once(caplog, receptive_field, side, warnings):
    network = Halve()
    network.receptive_field = receptive_field
    config = EditingConfig(job="restore", tile=32)
    EditingPredictor(network, config)([np.zeros((8, side, 3), np.uint8)] * 2)
    assert caplog.text.count(f"--tile {side}") == warnings


@pytest.mark.parametrize("sigma", [5, 15, 25, 50])
def test_the_noise_of_a_photograph_is_estimated(sigma):
    clipped = np.std(noisy(sigma).astype(float) - noisy(0))
    assert measure_noise(Picture(noisy(sigma)[..., None])).sigma == pytest.approx(clipped, rel=0.1, abs=2.5)


@pytest.mark.parametrize(
    ("sigma", "blind", "message"),
    [
        (5, False, "detail will be lost"),
        (25, False, ""),
        (50, False, "noise will remain"),
        (5, True, ""),
        (50, True, ""),
    ],
)
def test_noise_outside_the_models_range_is_announced_once(caplog, sigma, blind, message):
    DenoisingPredictor(Halve(), DenoisingConfig(blind=blind))([noisy(sigma)] * 2)
    assert [message in record.message for record in caplog.records] == [True] * bool(message)


@pytest.mark.parametrize(("strength", "level"), [(0, 200), (0.25, 175), (1, 100)])
def test_strength_blends_the_result_with_the_input(strength, level):
    image = np.full((5, 6, 3), 200, np.uint8)
    assert (DenoisingPredictor(Halve(), DenoisingConfig(strength=strength))(image) == level).all()


@pytest.mark.parametrize("stored_channels", [1, 3])
def test_a_colour_model_sees_independent_noise_in_a_grey_picture(stored_channels):
    seen = []

    class Watch(nn.Cell):
        def construct(self, x):
            seen.append(x.asnumpy().reshape(3, -1))
            return x

    grey = np.random.default_rng(0).normal(128, 20, (128, 128, 1)).astype(np.uint8).repeat(stored_channels, 2)
    np.testing.assert_array_equal(DenoisingPredictor(Watch(), DenoisingConfig(channels=3))(grey), grey)
    np.testing.assert_allclose(np.corrcoef(seen[0]), np.eye(3), atol=0.05)


def frames(count):
    """A bright corner on a grey that tells the frames apart."""
    clip = (
        np.zeros((count, 16, 24, 3), np.uint8)
        + np.arange(20, 20 + 8 * count, 8, np.uint8)[:, None, None, None]
    )
    clip[:, :8, :8] = 250
    return clip


@pytest.mark.parametrize("job", ["sr", "video"])
def test_a_video_comes_out_upright_and_whole(tmp_path, job):
    source, zoom = save_video(tmp_path / "in/a.MOV", frames(20), sound=0.8, rotation=-90), 1 + (job == "sr")
    config = EditingConfig(job=job, scale=zoom, channels=3, net=NetConfig(name="any:Network"))
    predictor = EditingPredictor(Bicubic(3, 2) if job == "sr" else nn.Identity(), config)
    assert predictor.predict(source.parent, tmp_path / "out") == [tmp_path / "out/a.mov"]
    assert timing(tmp_path / "out/a.mov") == timing(source)
    found = np.array([frame.picture.pixels for frame in open_video(tmp_path / "out/a.mov").frames()])
    expected = np.rot90(frames(20), -1, (1, 2)).repeat(zoom, 1).repeat(zoom, 2)
    middles = np.s_[:, 4 * zoom :: 8 * zoom, 4 * zoom :: 8 * zoom]
    np.testing.assert_allclose(found[middles], expected[middles].astype(int), atol=4)


class Thrice(DenoisingPredictor):
    factor = 3

    def results(self, items):
        return ((item, Picture(item.pixels + 2 * part)) for item in items for part in range(3))


def test_several_answers_share_their_frames_time(tmp_path):
    predictor, out = Thrice(Halve(), DenoisingConfig()), tmp_path / "out"
    source = save_video(tmp_path / "in/clip.mkv", frames(3), [0, 30, 330])
    Image.fromarray(frames(1)[0]).save(tmp_path / "in/07.png")
    *images, video = predictor.predict(source.parent, out)
    assert images == [out / "07.png", out / "07_1.png", out / "07_2.png"]
    assert [read_image(image)[-1, -1, 0] for image in images] == [20, 22, 24]
    assert timing(video)[1][:7] == pytest.approx([0, 0.01, 0.02, 0.03, 0.13, 0.23, 0.33])
    assert timing(video)[0] == pytest.approx(timing(source)[0], abs=0.002)
    assert [image[-1, -1, 0] for image in predictor(list(frames(2)))] == [20, 22, 24, 28, 30, 32]


@pytest.mark.parametrize("task", ["pose", "face", "detection"])
def test_what_is_found_in_a_video_is_listed_by_time(tmp_path, task):
    source = save_video(tmp_path / "a.mkv", frames(3), [0, 40, 200])
    video, lines = stored_model(task).predict(source, tmp_path / "out")
    assert (video, lines) == (tmp_path / "out/pictures/a.mkv", tmp_path / "out/a.jsonl")
    rows = [json.loads(line) for line in lines.read_text().splitlines()]
    assert [(row["frame"], row["time"]) for row in rows] == [(0, 0), (1, 0.04), (2, 0.2)]
    last = stored_model(task)(list(open_video(source).frames())[-1].picture.pixels)
    np.testing.assert_allclose([found["box"] for found in rows[-1]["objects"]], last.boxes, atol=0.01)
    assert timing(video) == timing(source)


def test_an_interrupted_video_leaves_no_file_and_a_damaged_one_can_be_skipped(tmp_path):
    def interrupt(event):
        if event.done == 10:
            raise KeyboardInterrupt

    source, out = save_video(tmp_path / "in/a.mp4", frames(20)).parent, tmp_path / "out"
    predictor = DenoisingPredictor(Halve(), DenoisingConfig())
    predictor.listener = interrupt
    with pytest.raises(KeyboardInterrupt):
        predictor.predict(source, out)
    assert not out.exists()

    (source / "b.mp4").write_bytes(b"not a video")
    with pytest.raises(InputError, match=r"b.mp4: cannot be read as a video.*--skip_bad"):
        predictor.predict(source, out)
    assert DenoisingPredictor(Halve(), DenoisingConfig(skip_bad=True)).predict(source, out) == [out / "a.mp4"]
