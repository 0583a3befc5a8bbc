"""Warp, target, flip and decoder share one convention."""

import numpy as np
import pytest
from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st

from stepcell.datasets.pose.framing import Augmentation, Framing
from stepcell.datasets.pose.geometry import Crop, decode, heat_maps, map_size
from stepcell.datasets.pose.skeleton import describe_skeleton

SKELETON = describe_skeleton(["nose", "left_hand", "right_hand"])
sizes = st.sampled_from([(64, 64), (128, 96), (256, 192), (64, 128)])
seeds = st.integers(0, 2**32 - 1)
crops = st.builds(
    Crop, st.floats(-50, 500), st.floats(-50, 500), st.floats(5, 3000), st.floats(-180, 180), st.booleans()
)


def framing(size, sigma=2.0):
    return Framing(size, 1.25, sigma, (0.0,) * 3, (1.0,) * 3)


@settings(max_examples=200)
@given(crops, sizes, st.floats(0.75, 3), seeds)
def test_keypoints_come_back_through_target_flip_and_decoder(crop, size, sigma, seed):
    grid, frame = map_size(size), framing(size, sigma)
    # Anywhere on the map, to its very edges, where a blur would mislead the decoder.
    shares = np.random.default_rng(seed).uniform(-0.1, 1.1, (3, 2)).clip(0, 1)
    crop = evolve(crop, mirrored=False)
    keypoints = np.column_stack([crop.to_image(shares * grid[::-1] - 0.5, grid), np.ones(3)])
    plain, _ = frame.targets(keypoints, crop, SKELETON)
    mirrored, _ = frame.targets(keypoints, evolve(crop, mirrored=True), SKELETON)
    found = frame.keypoints((plain + mirrored[[0, 2, 1], :, ::-1]) / 2, crop)
    errors = np.linalg.norm(found[:, :2] - keypoints[:, :2], axis=1) * grid[1] / crop.width
    assert errors.max() < 0.1


@given(sizes, st.floats(60, 700), st.floats(-180, 180), st.booleans(), seeds)
def test_a_blob_in_the_image_lands_on_its_target(size, width, degrees, mirrored, seed):
    point = 200 + np.random.default_rng(seed).uniform(-0.1, 0.1, (1, 2)) * width
    blob, _ = heat_maps(point, np.array([True]), (400, 400), width / 30)
    image = np.repeat((255 * blob[0, :, :, None]).round().astype(np.uint8), 3, axis=2)
    crop, frame = Crop(200, 200, width, degrees, mirrored), framing(size)
    plane = frame.input(image, crop)[0].astype(np.float64) ** 2
    centroid = [np.average(axis, weights=plane) for axis in np.indices(size)[::-1]]
    maps, _ = frame.targets(np.tile([*point[0], 1], (3, 1)), crop, SKELETON)
    np.testing.assert_allclose(4 * decode(maps, 2.0)[0][0] + 1.5, centroid, atol=0.15)


def test_a_mirrored_crop_is_the_crop_reversed():
    image = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    crop = Crop.around(np.array([0, 0, 64, 64]), (64, 64), 1.0)
    np.testing.assert_array_equal(crop.warp(image, (64, 64)), image)
    np.testing.assert_array_equal(evolve(crop, mirrored=True).warp(image, (64, 64)), image[:, ::-1])


def test_a_large_image_is_not_aliased():
    stripes = np.tile(np.array([0, 255], np.uint8)[None, :, None], (900, 450, 3))
    assert np.ptp(Crop(450, 450, 9 * 64).warp(stripes, (64, 64))) <= 2


def test_unlabelled_and_distant_joints_have_no_weight():
    points = np.array([[5.0, 5], [5, 5], [-5.9, 5], [-6.1, 5], [5, 21.1]])
    maps, weights = heat_maps(points, np.array([1, 0, 1, 1, 1], bool), (16, 12), 2.0)
    assert weights.tolist() == [1, 0, 1, 0, 0]
    assert maps[0, 5, 7] == pytest.approx(np.exp(-0.5))
    assert not maps[weights == 0].any()


@given(seeds, st.sampled_from([0.0, 1.0, -1.0, np.nan]))
def test_any_map_decodes_to_a_point_near_its_peak(seed, gain):
    maps = gain * np.random.default_rng(seed).normal(size=(4, 16, 16))
    points, heights = decode(maps, 1.0)
    peaks = np.column_stack(np.unravel_index(np.nan_to_num(maps).reshape(4, -1).argmax(1), (16, 16))[::-1])
    assert np.isfinite(heights).all()
    assert np.abs(points - peaks).max() <= 1


def test_of_chances_the_likelier_place_wins_and_not_the_higher_spike():
    maps, _ = heat_maps(np.float32([[20.3, 11.6]]), np.array([True]), (32, 32), 2.0)
    maps[0, 25, 8] = 1.5
    np.testing.assert_allclose(decode(maps, 2.0, chances=True)[0], [[20.3, 11.6]], atol=0.05)
    np.testing.assert_allclose(decode(maps, 2.0)[0], [[8, 25]], atol=0.05)


def test_augmentation_keeps_its_limits_and_chances():
    augment = Augmentation(scale=0.3, rotation=40, rotation_chance=0.6, flip=True)
    rng, keypoints = np.random.default_rng(0), np.ones((3, 3))
    drawn = [augment(Crop(0, 0, 100), keypoints, SKELETON, (64, 64), rng) for _ in range(2000)]
    widths, degrees, mirrored = np.array([(c.width, c.degrees, c.mirrored) for c in drawn]).T
    assert (widths.min(), widths.max(), np.abs(degrees).max()) == pytest.approx((70, 130, 80))
    assert ((degrees != 0).mean(), mirrored.mean()) == pytest.approx((0.6, 0.5), abs=0.04)
    nameless = describe_skeleton(["a", "b", "c"])
    assert not any(augment(Crop(0, 0, 100), keypoints, nameless, (64, 64), rng).mirrored for _ in range(20))


def test_half_body_takes_either_half_equally_often():
    skeleton = describe_skeleton([f"{part}{i}" for part in ("arm", "knee") for i in range(5)])
    keypoints = np.column_stack([np.zeros(10), 10 * np.arange(10), np.ones(10)])
    rng, augment = np.random.default_rng(0), Augmentation(half_body=1)
    drawn = [augment(Crop(0, 45, 120), keypoints, skeleton, (64, 64), rng) for _ in range(600)]
    assert {(crop.y, crop.width) for crop in drawn} == {(20, 60), (70, 60)}
    assert np.mean([crop.y == 20 for crop in drawn]) == pytest.approx(0.5, abs=0.06)


def test_the_classic_convention_is_that_of_the_published_models():
    framing = Framing((64, 48), 1.0, 2.0, (0.5, 0.25, 0), (1, 1, 1), bgr=True, classic=True)
    crop, skeleton = framing.crop(np.array([0, 0, 48, 64])), describe_skeleton(["left_eye", "right_eye"])
    joints = np.array([[21, 39, 2], [31, 9, 2]], float)
    maps, _ = framing.targets(joints, crop, skeleton)
    # Input pixel 4x is map pixel x, so these lie a quarter pixel from a whole one, where the decoder is exact.
    assert maps[0, 10, 5] == pytest.approx(np.exp(-(0.25**2 + 0.25**2) / 8))
    np.testing.assert_allclose(framing.keypoints(maps, crop)[:, :2], joints[:, :2])
    mirrored, _ = framing.targets(joints, evolve(crop, mirrored=True), skeleton)
    moved, _ = framing.targets(joints + np.array([1, 0, 0]), crop, skeleton)
    np.testing.assert_allclose(framing.mirrored_back(mirrored, skeleton)[..., 1:], moved[..., 1:], atol=1e-6)
    red = np.full((64, 48, 3), (255, 0, 0), np.uint8)
    np.testing.assert_allclose(framing.input(red, crop)[:, 9, 9], [-0.5, -0.25, 1])
    np.testing.assert_array_equal(framing.picture(framing.input(red, crop)), red)
