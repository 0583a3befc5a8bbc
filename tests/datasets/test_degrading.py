"""Recipes of degradations, against SciPy, Pillow and the statistics that they name."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from stepcell.datasets.editing.degrading import blur_kernel, degraded, sinc_kernel
from stepcell.datasets.editing.samples import Patches, Recipe, WholeImages
from stepcell.datasets.editing.steps import REAL_ESRGAN, describe, parse
from stepcell.datasets.imaging.bicubic import resize
from stepcell.datasets.imaging.images import read_image
from stepcell.datasets.imaging.photos import train_photos
from stepcell.datasets.paired.clips import Clip

PIXELS = read_image(train_photos()[0])[100:164, 180:228]
PHOTO = np.float32(PIXELS.transpose(2, 0, 1)[None] / 255)


def apply(recipe, frames=PHOTO, scale=1, seed=0):
    return degraded(frames, parse(recipe), scale, np.random.default_rng(seed))


def flat(level, frames=1):
    return np.full((frames, 3, 128, 128), level, np.float32)


def test_blur_is_scipys_gaussian():
    expected = ndimage.gaussian_filter(PHOTO, (0, 0, 1.5, 1.5), mode="mirror")
    np.testing.assert_allclose(apply({"blur": 1.5}), expected, atol=1e-5)


def test_an_anisotropic_kernel_has_two_deviations_within_the_range():
    [step] = parse({"blur": [1, 3], "anisotropic": 1})
    kernels = [blur_kernel(step, np.random.default_rng(seed)) for seed in range(20)]
    spreads = [np.cov(np.indices(k.shape).reshape(2, -1), aweights=k.ravel(), bias=True) for k in kernels]
    sigmas = np.sqrt(np.linalg.eigvalsh(spreads))
    assert 0.99 < sigmas.min() < sigmas.max() < 3 and np.ptp(sigmas, axis=1).max() > 1
    assert max(abs(spread[0, 1]) for spread in spreads) > 1  # They are turned.


def test_sinc_passes_the_frequencies_below_its_cutoff():
    [step] = parse({"sinc": 0.5, "size": 61})
    response = abs(np.fft.fft2(sinc_kernel(step, np.random.default_rng(0)), (100, 100)))[0]
    np.testing.assert_allclose(response[[10, 20, 30, 45]] / response[5], [1, 1, 0, 0], atol=0.1)


def test_jpeg_is_pillows():
    file = io.BytesIO()
    Image.fromarray(PIXELS).save(file, "JPEG", quality=10)
    np.testing.assert_allclose(apply({"jpeg": 10})[0].transpose(1, 2, 0) * 255, Image.open(file), atol=1.01)


def test_noise_has_its_deviation_and_is_new_in_each_frame():
    noise = (apply({"noise": 25}, flat(0.5, 2)) - 0.5) * 255
    assert noise.std() == pytest.approx(25, rel=0.01)
    assert abs(np.corrcoef(noise.reshape(6, -1)) - np.eye(6)).max() < 0.03
    assert np.ptp(apply({"noise": 25, "grey": 1}, flat(0.5)), axis=1).max() == 0


@pytest.mark.parametrize("level", [0.1, 0.6])
def test_poisson_noise_grows_with_the_light(level):
    assert apply({"poisson": 1.5}, flat(level)).std() == pytest.approx(1.5 * (level / 256) ** 0.5, rel=0.02)


@pytest.mark.parametrize("colour", ["red", "lime", "blue"])
def test_grey_poisson_noise_grows_with_pillows_luma(colour):
    pixel = Image.blend(Image.new("RGB", (1, 1), colour), Image.new("RGB", (1, 1), "grey"), 0.5)
    frames = flat(1) * np.float32(pixel).reshape(3, 1, 1) / 255
    noise = apply({"poisson": 1, "grey": 1}, frames) - frames
    assert noise.var() == pytest.approx(pixel.convert("L").getpixel((0, 0)) / 255 / 256, rel=0.04)


def test_steps_go_in_their_order_and_shrinking_comes_after_the_first_blurs():
    assert apply([{"noise": 25}, {"blur": 2}], flat(0.5)).std() < 0.02
    assert apply([{"blur": 2}, {"noise": 25}], flat(0.5), 4).std() == pytest.approx(25 / 255, rel=0.05)
    assert apply([{"noise": 25}, {"resize": 1}], flat(0.5), 4).std() < 0.03
    expected = resize(apply({"blur": 2}), 1 / 4).clip(0, 1)
    np.testing.assert_allclose(apply([{"blur": 2}, {"noise": 0}], scale=4), expected, atol=1e-6)


def test_chances_and_weights_are_the_shares_of_the_samples():
    recipe = {"one_of": [{"noise": 50}, []], "weights": [3, 1], "chance": 0.4}
    noisy = [apply(recipe, flat(0.5)[..., :2, :2], seed=seed).std() > 0 for seed in range(500)]
    assert np.mean(noisy) == pytest.approx(0.3, abs=0.05)


@given(st.integers(0, 10_000), st.sampled_from([1, 2, 4]), st.sampled_from([1, 3]))
def test_real_esrgans_recipe_follows_its_seed_and_keeps_the_picture(seed, scale, channels):
    photo = PHOTO[:, :channels]
    found, plain = apply(REAL_ESRGAN, photo, scale, seed), resize(photo, 1 / scale)
    np.testing.assert_array_equal(found, apply(REAL_ESRGAN, photo, scale, seed))
    assert found.shape == plain.shape and found.dtype == np.float32 and 0 <= found.min() <= found.max() <= 1
    assert 0.002 < abs(found - plain).mean() < 0.2


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    Image.fromarray(PIXELS).save(file := tmp_path_factory.mktemp("photo") / "a.png")
    return [Clip((file,), size=PIXELS.shape[:2])]


@given(st.integers(0, 1000), st.sampled_from([None, 3]), st.integers(8, 30))
def test_degraded_patches_stay_aligned_with_their_targets(clips, seed, frames, patch):
    recipe = Recipe(scale=2, frames=frames, degrade=parse({"resize": 1, "method": "area"}))
    small, target = Patches(clips, recipe, patch).sample(0, np.random.default_rng(seed))
    means = target.reshape(*target.shape[:-2], patch, 2, patch, 2).mean((-3, -1))
    np.testing.assert_allclose(small, means, atol=0.51 / 255)


def test_the_protocol_names_the_recipe(clips):
    recipe = Recipe(degrade=parse([{"blur": [0.5, 2]}, {"jpeg": 10}]))
    assert WholeImages(clips, recipe).describe() == "1 image, inputs made by blur 0.5 to 2 then jpeg 10"
    assert describe(parse(REAL_ESRGAN)) == "random blur/sinc/resize/noise/poisson/jpeg"


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (["jpeg"], "Each names one of blur"),
        ({"blur": 1, "jpeg": 30}, "Each names one of blur"),
        ({"jpeg": 0}, "from 1 to 100"),
        ({"noise": [30, 10]}, r"range \[low, high\]"),
        ({"noise": "much"}, "a number"),
        ({"noise": 5, "gray": 1}, "It takes grey, chance"),
        ({"resize": 1, "method": "lanczos"}, "matlab, area"),
        ({"one_of": [{"blur": 1}], "weights": [1, 2]}, "but the weights"),
    ],
)
def test_a_wrong_step_is_explained(recipe, message):
    with pytest.raises(ValueError, match=message):
        parse(recipe)
