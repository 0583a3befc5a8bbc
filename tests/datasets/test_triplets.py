"""Samples for interpolation, and cuts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from stepcell.datasets.editing.cuts import is_scene_cut
from stepcell.datasets.editing.samples import Recipe
from stepcell.datasets.editing.triplets import TripletPatches, WholeTriplets, mean_of_frames, moving_frames
from stepcell.datasets.imaging.images import Picture, read_image
from stepcell.datasets.imaging.photos import train_photos
from stepcell.datasets.paired.clips import Clip

PHOTOS = [read_image(file)[:256, :256] for file in train_photos()[:3]]
RECIPE = Recipe(frames=3, motion=8)


def clip_of(folder, frames):
    files = [folder / f"{t}.png" for t in range(len(frames))]
    for file, frame in zip(files, frames, strict=True):
        Image.fromarray(frame).save(file)
    return [Clip(tuple(files), size=frames[0].shape[:2])]


def pan(photo, count):
    return [photo[100:164, 100 + t : 164 + t] for t in range(count)]


def test_the_target_lies_between_its_two_frames_in_either_direction(tmp_path):
    clips = clip_of(tmp_path, [PHOTOS[0][100:164, 100:164] // 2 + 3 * t for t in range(6)])
    patches, steps = TripletPatches(clips, RECIPE, 16), set()
    for seed in range(20):
        pair, target = patches.sample(0, np.random.default_rng(seed))
        np.testing.assert_allclose(mean_of_frames(pair), target, atol=1e-6)
        steps |= set(np.rint((pair[3:] - pair[:3]) * 255).flat)
    assert steps == {-6, 6}


@given(st.integers(0, 1000))
def test_a_still_moves_steadily(seed):
    places = np.indices((200, 200), np.float32)  # Each pixel says where it came from.
    earlier, between, later = moving_frames(places, (80, 80, 40, 40), 8, np.random.default_rng(seed))
    assert np.median(abs((earlier + later) / 2 - between)) < 0.15
    assert 0 < np.median(np.hypot(*(later - earlier))) < 9


def test_no_triplet_spans_a_cut(tmp_path):
    whole = WholeTriplets(clip_of(tmp_path, pan(PHOTOS[0], 4) + pan(PHOTOS[1], 3)), RECIPE)
    assert [len(triplet.targets) for triplet in whole.triplets] == [3, 3, 1, 1, 3]
    assert whole.describe() == "3 triplets and 2 moved stills"
    pair, target, _ = whole.sample(0, np.random.default_rng(0))
    frames = np.stack([pair[:3], target, pair[3:]]).transpose(0, 2, 3, 1)
    np.testing.assert_allclose(frames * 255, pan(PHOTOS[0], 3), atol=1e-3)


def letterboxed(pixels):
    return np.pad(pixels, [(60, 60), (0, 0), (0, 0)])


@pytest.mark.parametrize("frame", [np.asarray, letterboxed])
@pytest.mark.parametrize("index", range(3))
def test_a_cut_is_told_from_a_fast_pan_a_fade_and_noise(index, frame):
    def cut(first, second):
        return is_scene_cut(Picture(frame(first)), Picture(frame(second)))

    photo, view = PHOTOS[index], PHOTOS[index][:200, :200]
    noisy = np.uint8(np.random.default_rng(0).normal(view, 30).clip(0, 255))
    assert not any(cut(view, other) for other in (view, photo[15:215, 30:230], view // 2, noisy))
    assert cut(view, PHOTOS[index - 1][:200, :200]) and cut(view, 0 * view)
