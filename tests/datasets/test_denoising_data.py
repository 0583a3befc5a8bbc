"""Patches, noise and the choice of files for denoising."""

import numpy as np
import pytest
from distinct import distinct
from PIL import Image

from stepcell.datasets.denoising import samples as denoising
from stepcell.datasets.denoising.clean_images import CleanImages
from stepcell.datasets.denoising.samples import NoisyImages, NoisyPatches, PatchOrder
from stepcell.datasets.imaging import cache
from stepcell.metrics.denoising import DenoisingMetric
from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import Source


def save(folder, *names, pixels=None):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.zeros((16, 16), np.uint8) if pixels is None else pixels).save(folder / name)
        distinct(folder / name)
    return [folder / name for name in names]


def draws(samples, count, index=0):
    return [samples.sample(index, np.random.default_rng(seed)) for seed in range(count)]


def test_an_epoch_of_train400_has_the_papers_238400_patches(tmp_path):
    files = save(tmp_path, "a.png", pixels=np.zeros((180, 180), np.uint8)) * 400
    assert len(NoisyPatches(files, 1, (25, 25), patch=40, stride=10)) == 238_400


def test_patches_come_in_eight_orientations_and_four_scales(tmp_path):
    rows, columns = np.mgrid[:50, :120]
    files = save(tmp_path, "slope.png", pixels=(columns + 2 * rows).astype(np.uint8))
    slopes = set()
    for _, clean in draws(NoisyPatches(files, 1, (25, 25), 20, 20), 400):
        down, across = np.diff(clean[0], axis=0).mean(), np.diff(clean[0], axis=1).mean()
        slopes.add(
            (down > 0, across > 0, abs(down) > abs(across), round(abs(down * across) ** 0.5 * 255 * 4))
        )
    assert len({slope[:3] for slope in slopes}) == 8
    assert {slope[3] for slope in slopes} == {6, 7, 8}  # 4 * sqrt(2) / scale, rounded


@pytest.mark.parametrize("shape", [(3, 50), (41, 40, 3), (90, 45, 3)])
@pytest.mark.parametrize("channels", [1, 3])
def test_any_image_gives_full_patches(tmp_path, shape, channels):
    files = save(tmp_path, "a.png", pixels=np.full(shape, 51, np.uint8))
    for noisy, clean in draws(NoisyPatches(files, channels, (25, 25), 40, 40), 8):
        assert (noisy.shape, noisy.dtype) == ((channels, 40, 40), np.float32)
        np.testing.assert_allclose(clean, 0.2, atol=1e-6)


def test_blind_noise_covers_its_range(tmp_path):
    patches = NoisyPatches(save(tmp_path, "a.png"), 1, (0, 55), 40, 40)
    sigmas = [255 * (noisy - clean).std() for noisy, clean in draws(patches, 300)]
    np.testing.assert_allclose(np.quantile(sigmas, [0, 0.5, 1]), [0, 27.5, 55], atol=3)


@pytest.mark.parametrize(("sigma", "decibels"), [(15, 24.61), (25, 20.17), (50, 14.15)])
def test_the_noisy_input_scores_the_closed_form(tmp_path, sigma, decibels):
    files = save(tmp_path, "black.png", pixels=np.zeros((300, 300), np.uint8))
    [sample] = draws(NoisyImages(files, 1, (sigma, sigma)), 1)
    metric = DenoisingMetric(files, "")
    scores = metric.summarise([metric.record(0, sample, sample[0])])
    assert scores.baseline.metrics["psnr"] == pytest.approx(decibels, abs=0.05)
    assert scores.metrics["psnr"] == pytest.approx(decibels + 3.01, abs=0.1)  # clipping halves the error


def test_a_set_beyond_the_cache_is_still_decoded_once_an_epoch(tmp_path, monkeypatch):
    files = save(tmp_path, *(f"{n}.png" for n in range(20)))
    monkeypatch.setattr(denoising, "CACHE_BYTES", 16 * 16 * 8 * 2)
    reads, read = [], cache.read_picture
    monkeypatch.setattr(cache, "read_picture", lambda file, **_: reads.append(file) or read(file))
    patches, rng = NoisyPatches(files, 1, (25, 25), 8, 4), np.random.default_rng(0)
    order = PatchOrder(patches).order(rng)
    assert sorted(order) == list(range(len(patches)))
    for index in order:
        patches.sample(index, rng)
    assert sorted(reads) == sorted(files)
    assert len(patches._cache._pictures) < len(files)


def images(**flags):
    return CleanImages(Source(**flags))


def test_validation_images_never_train(tmp_path):
    flat = save(tmp_path, *(f"{n}.png" for n in range(20)))
    held = images(data=tmp_path)
    assert (len(held.val), held.origin) == (2, "held out with seed 0")
    assert sorted(held.train + held.val) == sorted(flat)
    [inner] = save(tmp_path, "mine/a.png")
    assert images(data=tmp_path, val_data=tmp_path / "mine/../mine").train == flat
    assert images(data=tmp_path, val_data=flat[0]).train == [*flat[1:], inner]
    named = images(data=tmp_path, val_split="Mine")
    assert (named.train, named.val) == (flat, [inner])


@pytest.mark.parametrize(
    ("folders", "train", "val"),
    [
        (["Train2017", "test", "valid"], "Train2017", "valid"),
        (["trainval", "val", "test"], "trainval", "test"),
        ([".", "test"], ".", "test"),
    ],
)
def test_splits_are_found_by_name(tmp_path, folders, train, val):
    save(tmp_path, *(f"{folder}/a.png" for folder in folders))
    found = images(data=tmp_path)
    assert (found.train, found.val) == ([tmp_path / train / "a.png"], [tmp_path / val / "a.png"])
    assert images(val_data=tmp_path, val_split=val).val == found.val
    assert f"split {val}" in found.origin
    assert ("picks its best model" in found.origin) == (val == "test")


def test_splits_that_are_not_there_are_named(tmp_path):
    save(tmp_path, "val/a.png", "test/a.png")
    with pytest.raises(InputError, match=r"has only test, val. Choose with --train_split"):
        _ = images(data=tmp_path).train
    with pytest.raises(InputError, match=r"--val_split dev: .* It has test, val"):
        _ = images(data=tmp_path, val_split="dev").val


def test_a_list_reads_as_windows_saves_it(tmp_path):
    files = save(tmp_path, "my photos/a 1.png", "b.png")
    listing = tmp_path / "list.txt"
    listing.write_bytes(f'\ufeffmy photos\\a 1.png\r\n\r\n"{files[1]}" \r\n'.encode())
    assert images(val_data=listing).val == files
    listing.write_text("b.png\n\ngone.png")
    with pytest.raises(InputError, match=r"list.txt, line 3: no file .*gone.png"):
        _ = images(val_data=listing).val
