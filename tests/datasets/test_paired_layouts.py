"""Pairs as public sets and people name them, for editing and for denoising."""

import logging
import re

import numpy as np
import pytest
import tifffile
from distinct import distinct
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from stepcell.datasets.denoising.clean_images import CleanImages, RealPair
from stepcell.datasets.denoising.samples import NoisyImages, NoisyPatches
from stepcell.datasets.editing.samples import Patches, Recipe
from stepcell.datasets.editing.splits import PairSplits
from stepcell.datasets.imaging.images import Page
from stepcell.datasets.paired.layouts import Layout
from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import Source

PHOTO = np.random.default_rng(0).integers(0, 256, (16, 16), np.uint8)
MASK = np.uint8(255) * (PHOTO > 200)


def make(root, *forms, pixels=PHOTO):
    """The files of forms such as `gt/{}.png`, for the numbers 1 to 3."""
    for name in {form.format(number) for form in forms for number in (1, 2, 3)}:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / name, "PNG")
        distinct(root / name)


def named(root, items):
    found = [
        (item.clean, item.noisy) if isinstance(item, RealPair) else getattr(item, "files", [item])
        for item in items
    ]
    return sorted(tuple(str(file.relative_to(root)) for file in files) for files in found)


def expected(target, *inputs):
    sides = [(target, form) for form in inputs] or [(target,)]
    return sorted(tuple(form.format(number) for form in side) for side in sides for number in (1, 2, 3))


def warned(caplog):
    return " ".join(record.getMessage() for record in caplog.records if record.levelno > logging.INFO)


NOISE = {
    "same names": ("clean/{}.png", "noisy/{}.png"),
    "PolyU": ("desk_{}_mean.JPG", "desk_{}_real.JPG"),
    "a mark in the scene's name": ("high_street_{}_mean.png", "high_street_{}_real.png"),
    "SIDD": ("Data/{0}_S6/{0}_GT_SRGB_010.PNG", "Data/{0}_S6/{0}_NOISY_SRGB_010.PNG"),
    "real and mean folders": ("mean/{}.png", "real/{}.png"),
    "joined to the number": ("gt{}.png", "input{}.png"),
    "unmarked targets": ("{}.png", "{}_noisy.png"),
    "targets around the inputs": ("{}.png", "noisy/{}.png"),
    "CBSD68": ("original_png/{}.png", "noisy25/{}.png"),
    "any prefix and suffix": ("gt/ref-{:03d}.png", "input/shot{}_iso3200.png"),
    "several shots": ("gt/{}.png", "noisy/{}_1.png", "noisy/{}_2.png"),
    "several shots in one folder": ("{}_gt.png", "{}_noisy_1.png", "{}_noisy_2.png"),
    "a folder for each level": ("gt/{}.png", "noisy/15/{}.png", "noisy/50/{}.png"),
    "joined words": ("CleanImages/{}.png", "NoisyImages/{}.png"),
    "LOL-v2": ("Normal/normal{:05d}.png", "Low/low{:05d}.png"),
}
PAIRS = NOISE | {
    "RESIDE": ("clear/{}.png", "hazy/{}_1_0.9.png", "hazy/{}_2_0.85.png"),
    "DIV2K mild": ("HR/{:04d}.png", "LR_mild/{:04d}x4m.png"),
    "fog": ("clear/{}.png", "foggy/{}.png"),
    "no rain": ("no_rain/{}.png", "rain/{}.png"),
    "unmarked inputs": ("{}_gt.png", "{}.png"),
    "FMD": ("gt/{}/avg50.png", "raw/{}/HV110_P0500510000.png", "raw/{}/HV110_P0500510001.png"),
}


@pytest.mark.parametrize("name", PAIRS)
def test_pairs_are_found_without_a_warning(tmp_path, name, caplog):
    make(tmp_path, *PAIRS[name])
    assert named(tmp_path, PairSplits(Source(val_data=tmp_path), Layout()).val) == expected(*PAIRS[name])
    if name in NOISE:
        assert named(tmp_path, CleanImages(Source(val_data=tmp_path)).val) == expected(*PAIRS[name])
    if name not in ("FMD", "unmarked inputs"):
        source = Source(val_data=tmp_path, data_format="clean" if name in NOISE else None)
        assert named(tmp_path, CleanImages(source).val) == expected(PAIRS[name][0])
    assert not warned(caplog)


@settings(max_examples=60, suppress_health_check=list(HealthCheck), deadline=None, derandomize=True)
@given(
    st.sampled_from([*NOISE.values(), ("{}.png",), ("a/{}.png",)]),
    st.sampled_from(["preview.png", "extra/7.png", "9_noisy.png", "masks/1.png", "notes.txt", "x/scan.dcm"]),
    st.integers(0, 3),
    st.booleans(),
)
def test_a_stray_changes_nothing_and_is_named_or_is_used(
    tmp_path_factory, caplog, forms, stray, depth, editing
):
    root = tmp_path_factory.mktemp("stray")
    make(root, *forms)
    folders = (root / forms[-1].format(1)).relative_to(root).parts[:-1]
    stray = "/".join([*folders[:depth], stray])
    make(root, stray, pixels=MASK if "masks" in stray else PHOTO)
    caplog.clear()
    try:
        found = named(
            root,
            (
                PairSplits(Source(val_data=root), Layout()) if editing else CleanImages(Source(val_data=root))
            ).val,
        )
    except InputError as error:
        found, said = expected(*forms), str(error)
    else:
        said = warned(caplog)
    assert [files for files in found if stray not in files] == expected(*forms)
    assert stray in said or (any(stray in files for files in found) and "masks" not in stray)


@pytest.mark.parametrize(
    "forms",
    [
        ("trainB/{}.png", "trainA/{}.png", "testB/{}.png", "testA/{}.png"),
        ("train/B/{}.png", "train/A/{}.png", "val/B/{}.png", "val/A/{}.png"),
        ("B/train/{}.png", "A/train/{}.png", "B/val/{}.png", "A/val/{}.png"),
    ],
)
def test_a_and_b_pair_in_the_direction_that_is_said_or_chosen(tmp_path, forms, caplog):
    make(tmp_path, *forms)
    turned = PairSplits(Source(data=tmp_path, data_format="b-to-a"), Layout())
    assert named(tmp_path, turned.train) == expected(forms[1], forms[0])
    assert not warned(caplog)
    for found in (PairSplits(Source(data=tmp_path), Layout()), CleanImages(Source(data=tmp_path))):
        assert [named(tmp_path, part) for part in (found.train, found.val)] == [
            expected(*forms[:2]),
            expected(*forms[2:]),
        ]
    assert "read as a-to-b" in warned(caplog)


def test_naming_the_training_folders_finds_those_of_the_test(tmp_path):
    make(tmp_path, "trainB/{}.png", "trainA/{}.png", "testB/{}.png", "testA/{}.png")
    found = PairSplits(Source(data=tmp_path), Layout(input_dir="trainB", target_dir="trainA"))
    assert named(tmp_path, found.val) == expected("testA/{}.png", "testB/{}.png")


@pytest.mark.parametrize("seed", range(3))
def test_no_target_lies_on_both_sides_of_a_hold_out(tmp_path, seed):
    make(tmp_path, *NOISE["several shots"])
    source = Source(data=tmp_path, seed=seed)
    for found in (PairSplits(source, Layout()), CleanImages(source)):
        train, val = ([target for target, _ in named(tmp_path, part)] for part in (found.train, found.val))
        assert (len(train), len(val), set(train) & set(val)) == (4, 2, set())


def test_ordinary_words_do_not_pair_photographs_that_do_not_match(tmp_path):
    make(tmp_path, "normal/x{}.png", "snow/1{}.png", "mask/portrait{}.png", "noisy street/2{}.png")
    assert len(CleanImages(Source(val_data=tmp_path)).val) == 12
    assert len(PairSplits(Source(val_data=tmp_path), Layout(target_dir=".")).val) == 12


@pytest.mark.parametrize("form", ["masks/{}.png", "{}_mask.png"])
def test_masks_are_no_photographs(tmp_path, form):
    make(tmp_path, "{}.png")
    make(tmp_path, form, pixels=MASK)
    source = Source(val_data=tmp_path)
    for found in (
        CleanImages(source),
        *(PairSplits(source, Layout(target_dir=name)) for name in (None, ".")),
    ):
        assert named(tmp_path, found.val) == expected("{}.png")
    assert named(tmp_path, PairSplits(source, Layout(masks=True)).val) == expected("{}.png", form)


@pytest.mark.parametrize("form", ["holes/{}.png", "a/b/{}.png", "{}_seg.png", "m{}.png", "{}_mask001.png"])
def test_masks_of_any_name_are_known_by_their_shades(tmp_path, form, caplog):
    make(tmp_path, "{}.png")
    make(tmp_path, form, pixels=MASK)
    assert named(tmp_path, CleanImages(Source(val_data=tmp_path)).val) == expected("{}.png")
    assert "3 files as masks" in warned(caplog)
    make(tmp_path, "{}.png", pixels=MASK)  # line art
    assert len(CleanImages(Source(val_data=tmp_path)).val) == (3 if "mask" in form else 6)


@pytest.mark.parametrize(
    "forms",
    [("{}_before", "{}_after"), ("in/in{}", "out/out{}"), ("{}_ISO100", "{}_ISO3200"), ("n{}", "c{}")],
)
def test_pairs_whose_names_tell_no_target_are_doubted(tmp_path, forms, caplog):
    for other, count in ((PHOTO.T.copy(), 0), (PHOTO // 2, 2)):
        make(tmp_path, f"{forms[0]}.png")
        make(tmp_path, f"{forms[1]}.png", pixels=other)
        source = Source(val_data=tmp_path)
        assert len(CleanImages(source).val) == len(PairSplits(source, Layout()).val) == 6
        assert warned(caplog).count("6 images come in twos") == count


@pytest.mark.parametrize("target_dir", [None, "."])
def test_a_pool_of_masks_among_the_photographs(tmp_path, target_dir, caplog):
    make(tmp_path, "{}.png", "holes/{}.png")
    layout = Layout(masks=True, mask_pool=tmp_path / "holes", target_dir=target_dir)
    assert named(tmp_path, PairSplits(Source(val_data=tmp_path), layout).val) == expected("{}.png")
    assert not warned(caplog)


def test_noisy_shots_without_partners_are_not_clean(tmp_path, caplog):
    make(tmp_path, "photos/a{}.png", "photos/b{}.png", "noisy/7{}.png")
    assert len(CleanImages(Source(val_data=tmp_path)).val) == 6
    assert "3 files as noisy inputs" in warned(caplog)


def test_inputs_whose_names_match_nothing_are_not_clean(tmp_path):
    make(tmp_path, "gt/x{}.png", "input/7{}.png")
    with pytest.raises(InputError, match="has no partner"):
        len(CleanImages(Source(val_data=tmp_path)).val)


def test_names_that_agree_by_chance_are_doubted(tmp_path, caplog):
    make(tmp_path, "long/{}.png")
    make(tmp_path, "short/{}.png", pixels=PHOTO.T.copy())
    assert len(CleanImages(Source(val_data=tmp_path)).val) == 3
    assert "do not resemble their targets" in warned(caplog)
    assert len(CleanImages(Source(val_data=tmp_path), target_dir=".").val) == 6


def test_real_pairs_stay_aligned_and_get_no_further_noise(tmp_path):
    make(tmp_path, "clean/{}.png", pixels=PHOTO // 2)
    make(tmp_path, "noisy/{}.png", pixels=PHOTO // 2 + 51)
    pairs = CleanImages(Source(val_data=tmp_path)).val
    for samples in (NoisyImages(pairs, 3, (25, 25)), NoisyPatches(pairs, 1, (25, 25), 8, 8)):
        assert (samples.describe(), samples.audit().warnings) == ("3 pairs, real noise", [])
        for seed in range(8):
            noisy, clean = samples.sample(2, np.random.default_rng(seed))
            np.testing.assert_allclose(noisy - clean, 0.2, atol=1e-6)


def test_stacks_pair_page_by_page_and_are_held_out_whole(tmp_path):
    for name, offset in (
        (f"{number}_{side}.tif", offset) for number in (1, 2) for side, offset in (("gt", 0), ("noisy", 819))
    ):
        tifffile.imwrite(tmp_path / name, np.full((5, 16, 16), 3276 + offset, np.uint16))
        distinct(tmp_path / name)
    source = Source(data=tmp_path, bit_depth=12)
    stills, video = (PairSplits(source, Layout(video=video)) for video in (False, True))
    assert [len(clip.targets) for clip in stills.train + video.val] == [1] * 5 + [5]
    assert len({clip.targets[0].file for clip in stills.val}) == 1
    pairs = CleanImages(source).train
    assert pairs[3].noisy == Page(
        pairs[3].clean.file.with_name(pairs[3].clean.file.name.replace("gt", "noisy")), 3
    )
    for samples in (
        Patches(video.train, Recipe(frames=2, bit_depth=12), 8),
        NoisyPatches(pairs, 1, (9, 9), 8, 8, 12),
    ):
        given, target = samples.sample(0, np.random.default_rng(0))
        np.testing.assert_allclose([given.mean(), target.mean()], [1, 0.8], rtol=1e-5)
    tifffile.imwrite(tmp_path / "2_gt.tif", np.zeros((6, 16, 16), np.uint16))
    with pytest.raises(InputError, match=re.compile(r"2_noisy.tif has 5 frames, but .*2_gt.tif has 6")):
        len(CleanImages(source).train)
