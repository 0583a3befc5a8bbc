"""Tiling, PSNR and SSIM, splits and text files."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage, signal

from stepcell.datasets.imaging.photos import held_out_photos, train_photos
from stepcell.datasets.imaging.tiling import Tile, run_tiled
from stepcell.datasets.split_names import VAL_NAMES, pick_split
from stepcell.datasets.splits import hold_out
from stepcell.datasets.text import read_lines
from stepcell.metrics.fidelity import Fidelity, psnr, ssim
from stepcell.runtime.errors import InputError

quick = settings(max_examples=40, deadline=None, derandomize=True)


@quick
@given(
    shape=st.tuples(st.integers(1, 12), st.integers(1, 30), st.integers(1, 30)),
    size=st.integers(8, 14),
    scale=st.integers(1, 3),
    blend=st.integers(0, 3),
)
def test_tiles_in_space_and_time_equal_the_whole(shape, size, scale, blend):
    seen = set()

    def run(clip):
        seen.add(clip.shape)
        return ndimage.uniform_filter(clip, (3, 5, 5), mode="constant").repeat(scale, 1).repeat(scale, 2)

    clip = np.random.default_rng(0).random(shape, np.float32)
    tiled = run_tiled(run, clip, [Tile(0, 5, 1), *(Tile(axis, size, 2, scale, blend) for axis in (-2, -1))])
    assert seen == {tuple(np.minimum(shape, (5, size, size)))}
    np.testing.assert_allclose(tiled, run(clip), atol=1e-6)


def test_blending_hides_the_step_between_tiles_of_a_global_network():
    ramp = np.linspace(0, 1, 112, dtype=np.float32)
    hard, soft = (
        np.diff(
            run_tiled(lambda tile: np.full_like(tile, tile.mean()), ramp, [Tile(0, 32, blend=blend)])
        ).max()
        for blend in (0, 16)
    )
    assert soft < hard / 16


def test_psnr_of_a_known_error():
    black = np.zeros((3, 4, 4))
    assert psnr(black + 25 / 255, black) == pytest.approx(20.172, abs=1e-3)
    assert psnr(black, black) == 100
    assert np.isnan(psnr(black + np.nan, black))


def test_ssim_follows_the_paper():
    rng = np.random.default_rng(0)
    a = rng.random((3, 300, 24))
    b = a + rng.normal(0, 0.2, a.shape)
    bell = np.exp(-(np.arange(-5, 6) ** 2) / (2 * 1.5**2))

    def mean(x):
        return signal.convolve(x, np.outer(bell, bell)[None] / bell.sum() ** 2, "valid")

    ma, mb = mean(a), mean(b)
    top = (2 * ma * mb + 1e-4) * (2 * (mean(a * b) - ma * mb) + 9e-4)
    bottom = (ma**2 + mb**2 + 1e-4) * (mean(a * a + b * b) - ma**2 - mb**2 + 9e-4)
    assert ssim(a, b) == pytest.approx((top / bottom).mean())
    assert ssim(a[:, :2], a[:, :2]) == pytest.approx(1)


def test_the_protocol_crops_rounds_and_takes_y():
    target = np.zeros((3, 16, 16))
    output = np.ones_like(target)
    output[:, 2:-2, 2:-2] = np.array([10.4, -7, 0])[:, None, None] / 255
    score = Fidelity(rounded=True, y_only=True, border=2).score(output, target)
    assert score["psnr"] == pytest.approx(20 * np.log10(255 / (65.481 * 10 / 255)))


@quick
@given(count=st.integers(2, 30_000), seed=st.integers(0, 99))
def test_the_hold_out_is_a_seeded_partition(count, seed):
    train, val = hold_out(count, seed)
    assert 1 <= len(val) <= min(len(train), 1000)
    np.testing.assert_array_equal(np.sort(np.r_[train, val]), np.arange(count))
    np.testing.assert_array_equal(val, hold_out(count, seed)[1])


def test_two_years_of_a_split_are_ambiguous():
    with pytest.raises(InputError, match=r"val2014, val2017. Choose one with --val_split"):
        pick_split(["val2014", "val2017"], None, VAL_NAMES, "--val_split", Path("coco"))


def test_lines_keep_their_numbers_however_the_file_was_saved(tmp_path):
    path = tmp_path / "list.txt"
    path.write_bytes("\ufeffé 1\r\n\r\n \t\r\n\tb 2 \rc".encode())
    assert read_lines(path) == [(1, "é 1"), (4, "b 2"), (5, "c")]
    path.write_text("a", "utf-16")
    with pytest.raises(InputError, match=r"list.txt: is not UTF-8"):
        read_lines(path)


def test_demo_photographs_are_installed_and_disjoint():
    photos = train_photos() + held_out_photos()
    assert len({path.read_bytes() for path in photos}) == len(photos)
