"""Noise and compression, measured on the picture alone, against what was put in."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_noise import noise, scene, shot
from PIL import Image

from stepcell.datasets.denoising.noise_level import measure_noise, plain_noise
from stepcell.datasets.denoising.noisy_only import REACH, NoisyShots
from stepcell.datasets.editing.compression import jpeg_step
from stepcell.datasets.imaging.images import Picture, list_images, read_image, read_picture
from stepcell.datasets.imaging.photos import held_out_photos, train_photos


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.floats(4, 30), st.sampled_from([1, 2, 3]), st.sampled_from([1, 3]), st.integers(0, 99))
def test_level_and_correlation_are_those_of_the_made_noise(sigma, box, channels, seed):
    found = measure_noise(Picture(shot(sigma, box, 256, seed, channels)))
    assert found.sigma == pytest.approx(sigma, rel=0.2)
    assert found.correlation == pytest.approx(1 - 1 / box, abs=0.1)
    assert found.is_smeared == found.suits_a_camera_model == (box > 1)


def test_photon_noise_is_followed_up_to_a_few_bright_spots():
    light = np.full((384, 384, 1), 3.0)
    for number, level in enumerate((20, 40, 80, 160)):
        light[40:100, 30 + 80 * number : 90 + 80 * number] = level
    found = measure_noise(Picture(np.float32(2 * np.random.default_rng(0).poisson(light / 2) / 255)))
    for level in (3, 40, 160):
        gain = found.gain_at(np.full((1, 8, 8), level / 255, np.float32)).mean()
        assert 255 * np.sqrt(found.variance[0] * gain) == pytest.approx(np.sqrt(2 * level), rel=0.25)


@pytest.mark.parametrize("box", [1, 3])
def test_fresh_noise_measures_as_the_noise_that_it_imitates(box):
    first = measure_noise(Picture(shot(12, box, 256, channels=3)))
    fresh = first.draw(np.ones((256, 256), np.float32), np.random.default_rng(0))
    assert 255 * fresh.std() == pytest.approx(first.sigma, rel=0.1)
    assert np.mean(fresh[..., 1:] * fresh[..., :-1]) / fresh.var() == pytest.approx(1 - 1 / box, abs=0.1)


@pytest.mark.parametrize("pixels", [np.full((64, 64, 3), 90, np.uint8), shot()[:12]])
def test_a_blank_or_tiny_picture_tells_nothing(pixels):
    assert measure_noise(Picture(pixels)) is None


@pytest.mark.parametrize("kind", ["white", "smeared", "rows", "columns"])
def test_the_blind_spot_follows_the_correlation(tmp_path, kind):
    values = scene(256) + noise((256, 256, 1), 10, box=2 if kind == "smeared" else 1)
    values += {"rows": noise((256, 1, 1), 6, 1), "columns": noise((1, 256, 1), 6, 1)}.get(kind, 0)
    Image.fromarray(values[..., 0]).save(tmp_path / "a.tif")
    [spot] = NoisyShots([tmp_path / "a.tif"], 1, None).blind_spot
    rows, columns = np.abs(np.mgrid[-REACH : REACH + 1, -REACH : REACH + 1])
    least = {"white": rows + columns == 0, "smeared": rows + columns <= 1, "rows": rows == 0}
    most = np.maximum(rows, columns) <= 1 if kind == "smeared" else least.get(kind, columns == 0)
    assert (spot >= least.get(kind, columns == 0)).all() and (spot <= most).all()


@pytest.mark.parametrize("shrinking", [1, 2, 4])
@pytest.mark.parametrize("name", ["astronaut", "coffee", "rocket", "camera", "chelsea"])
def test_a_clean_photograph_is_not_handed_to_the_model_that_would_blur_it(name, shrinking):
    [file] = (file for file in (*train_photos(), *held_out_photos()) if file.stem == name)
    pixels = np.atleast_3d(Image.open(file).reduce(shrinking))
    assert not measure_noise(Picture(pixels)).suits_a_camera_model


def test_bundled_photographs_are_not_plainly_noisy():
    assert plain_noise([*train_photos(), *held_out_photos()], None) is None


@pytest.mark.parametrize(
    ("name", "noisy"),
    [("T91", 0), ("Train400", 0), ("Set12", 0), ("CC15/clean", 0), ("CC15/noisy", 1), ("confocal/noisy", 1)],
)
def test_real_sets_are_told_apart(data, name, noisy):
    assert bool(plain_noise(list_images(data / name), None)) == noisy


@pytest.mark.parametrize(("quality", "step"), [(20, 30), (50, 12), (75, 6), (100, 0)])
@pytest.mark.parametrize("turns", [0, 1, 2])
def test_compression_is_found_in_a_picture_that_was_saved_again(quality, step, turns):
    """The steps are those of the JPEG standard's table, scaled as libjpeg does."""
    Image.fromarray(read_image(held_out_photos()[0])[:203, :245]).save(
        file := io.BytesIO(), "JPEG", quality=quality
    )
    assert jpeg_step(Picture(np.rot90(np.asarray(Image.open(file)), turns))) == pytest.approx(step, abs=1)


def test_a_drawing_is_not_compressed_but_its_jpeg_file_is(tmp_path):
    board = (np.indices((96, 96)).sum(0) // 12 % 2 * 200 + 20).astype(np.uint8)
    Image.fromarray(board).save(tmp_path / "a.jpg", quality=50)
    assert jpeg_step(Picture(board[..., None])) == 0
    assert jpeg_step(read_picture(tmp_path / "a.jpg")) >= 12
