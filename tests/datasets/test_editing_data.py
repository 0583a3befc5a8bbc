"""The resizer, the layouts of restoration sets, and the samples that are cut from them."""

import logging
import re

import numpy as np
import pytest
from distinct import distinct
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from stepcell.datasets.editing import degradations
from stepcell.datasets.editing.samples import Patches, Recipe, WholeImages
from stepcell.datasets.editing.splits import PairSplits
from stepcell.datasets.imaging.bicubic import resize
from stepcell.datasets.imaging.images import read_image
from stepcell.datasets.paired.clips import Clip
from stepcell.datasets.paired.layouts import Layout
from stepcell.metrics.fidelity import Fidelity
from stepcell.metrics.restoration import RestorationMetric
from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import Source

rng = np.random.default_rng


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def noise(*shape, seed=0):
    return rng(seed).integers(0, 256, shape, np.uint8)


def make(root, files):
    """Square images by relative path and side."""
    for name, side in files.items():
        distinct(save(root / name, noise(side, side, 3)))


def splits(layout, **flags):
    return PairSplits(Source(**flags), layout)


def named(root, clips):
    """Each clip as its files' relative paths in a line: targets, then inputs or masks."""
    return [" ".join(file.relative_to(root).as_posix() for file in clip.files) for clip in clips]


def bicubic_metric(scale, **options):
    fidelity = Fidelity(rounded=True, y_only=True, border=scale)
    return RestorationMetric(fidelity, "bicubic", lambda image: resize(image, scale), "", **options)


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_the_resizer_reproduces_the_inputs_of_set5(data, scale):
    clips = splits(Layout(scale=scale), val_data=data / "Set5").val
    assert len(clips) == 5
    for clip in clips:
        height, width = (side - side % scale for side in clip.size)
        target = read_image(clip.targets[0])[:height, :width].transpose(2, 0, 1)
        made = resize(target, 1 / scale).transpose(1, 2, 0)
        assert np.abs(made.astype(int) - read_image(clip.inputs[0])).max() <= 1


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("scale", "published"), [(3, 30.39), (4, 28.42)])
def test_bicubic_has_its_published_score_on_set5(data, scale, published, channels):
    clips = splits(Layout(scale=scale), val_data=data / "Set5").val
    samples, metric = WholeImages(clips, Recipe(scale=scale, channels=channels)), bicubic_metric(scale)
    wholes = [samples.sample(index, rng(0)) for index in range(len(samples))]
    scores = metric.summarise([metric.record(0, sample, sample[1]) for sample in wholes])
    assert scores.baseline.metrics["psnr"] == pytest.approx(published, abs=0.03)


@given(st.sampled_from([1 / 4, 1 / 3, 1 / 2, 2, 3, 4]), st.integers(6, 9), st.integers(6, 9))
def test_the_resizer_equals_pillow_away_from_the_border(factor, rows, columns):
    image = rng(rows).random((12 * rows, 12 * columns), np.float32)
    found = resize(image, factor)
    expected = np.array(Image.fromarray(image).resize(found.shape[::-1], Image.Resampling.BICUBIC))
    assert found.shape == (round(12 * rows * factor), round(12 * columns * factor))
    np.testing.assert_allclose(found[8:-8, 8:-8], expected[8:-8, 8:-8], atol=1e-5)


def test_the_resizer_mirrors_at_the_border():
    image = rng(0).random((6, 6))
    np.testing.assert_allclose(resize(image, 0.5), resize(np.pad(image, 6, "symmetric"), 0.5)[3:-3, 3:-3])


LAYOUTS = {
    "DIV2K": (
        {"scale": 4},
        {"DIV2K_train_LR_bicubic/X2/0001x2.png": 16, "DIV2K_train_LR_unknown/X4/0001x4.png": 8},
        ["DIV2K_train_HR/0001.png DIV2K_train_LR_bicubic/X4/0001x4.png"],
        ["DIV2K_valid_HR/0801.png DIV2K_valid_LR_bicubic/X4/0801x4.png"],
    ),
    "scales as folders": (
        {"scale": 4},
        {"train/X2/a.png": 16},
        ["train/X1/a.png train/X4/a.png"],
        ["val/X1/b.png val/X4/b.png"],
    ),
    "GoPro": (
        {"scale": 1},
        {"train/A/blur_gamma/1.png": 32},
        ["train/A/sharp/1.png train/A/blur/1.png", "train/B/sharp/1.png train/B/blur/1.png"],
        ["test/C/sharp/1.png test/C/blur/1.png"],
    ),
    "two named folders": (
        {"scale": 1, "input_dir": "scan", "target_dir": "print master"},
        {},
        ["train/print master/é.PNG train/scan/é.bmp"],
        ["val/print master/b.png val/scan/b.png"],
    ),
    "marks in one folder": (
        {"scale": 4},
        {},
        ["train/img_1_HR.png train/img_1_LR.png"],
        ["val/img_2_HR.png val/img_2_LR.png"],
    ),
    "masks": (
        {"scale": 1, "masks": True},
        {},
        ["train/images/a.jpg train/masks/a_mask.png"],
        ["val/images/b.jpg val/masks/b.png"],
    ),
    "REDS": (
        {"scale": 4, "video": True},
        {"train_blur/0/0.png": 32, "train_blur_bicubic/X4/0/0.png": 8},
        [
            "train_sharp/0/0.png train_sharp/0/1.png "
            + " ".join(f"train_sharp_bicubic/X4/0/{t}.png" for t in "01")
        ],
        ["val_sharp/0/0.png val_sharp/0/1.png val_sharp_bicubic/X4/0/0.png val_sharp_bicubic/X4/0/1.png"],
    ),
    "frames by order": (
        {"scale": 4, "video": True},
        {},
        ["train/GT/a/f2.png train/GT/a/f10.png train/BIx4/a/small0.png train/BIx4/a/small1.png"],
        ["val/hr/hr_01.png val/hr/hr_02.png val/lr_x4/lr_01.png val/lr_x4/lr_02.png"],
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_read_as_downloaded(tmp_path, name):
    options, decoys, train, val = LAYOUTS[name]
    make(tmp_path, decoys)
    for clip in train + val:
        files = re.split(r"(?<=\.\w{3}) ", clip)
        sides = [32] * (len(files) // 2) + [32 // options["scale"]] * (len(files) // 2)
        make(tmp_path, dict(zip(files, sides, strict=True)))
        (tmp_path / files[-1]).with_name("Thumbs.db").write_text("stray")
    source = splits(Layout(**options), data=tmp_path)
    assert (named(tmp_path, source.train), named(tmp_path, source.val)) == (train, val)


@pytest.mark.parametrize("text", ["1/a\n1/b\n", "\ufeff1\\a \r\n\r\n1/b/"])
def test_vimeo_lists_pick_the_clips_however_they_were_saved(tmp_path, text):
    for folder, side in (("sequences", 16), ("BIx4", 4)):
        make(tmp_path, {f"{folder}/1/{clip}/im{t}.png": side for clip in "abcd" for t in (1, 2, 3)})
    (tmp_path / "sep_trainlist.txt").write_bytes(text.encode())
    (tmp_path / "sep_testlist.txt").write_text("1/d\n")
    source = splits(Layout(scale=4, video=True), data=tmp_path)
    assert [clip.inputs[2].parent.name for clip in source.train] == ["a", "b"]
    assert (len(source.val), source.centre_only, source.val_name) == (1, True, "test")
    (tmp_path / "sep_testlist.txt").write_text("1/d\n1/e\n")
    with pytest.raises(InputError, match=r"sep_testlist.txt, line 2: there is no clip 1/e"):
        len(splits(source.layout, data=tmp_path).val)


def test_a_plain_folder_holds_out_images_that_it_does_not_train_on(tmp_path):
    make(tmp_path, {f"{folder}{i}.png": 16 + i for i in range(10) for folder in ("", "train station/")})
    source = splits(Layout(scale=2), data=tmp_path)
    train, val = (set(named(tmp_path, part)) for part in (source.train, source.val))
    assert (len(train), len(val), len(train | val)) == (18, 2, 20)


def test_images_beside_a_validation_folder_train(tmp_path):
    make(tmp_path, {"a.png": 16, "more/b.png": 16, "val/c.png": 16})
    source = splits(Layout(), data=tmp_path)
    assert (named(tmp_path, source.train), named(tmp_path, source.val)) == (
        ["a.png", "more/b.png"],
        ["val/c.png"],
    )


def test_a_folder_whose_name_misleads_is_reported_and_can_be_overruled(tmp_path, caplog):
    make(tmp_path, {"train/high tide/a.png": 16, "train/dunes/b.png": 16, "val/c.png": 16})
    assert named(tmp_path, splits(Layout(), data=tmp_path).train) == ["train/high tide/a.png"]
    assert "b.png" in caplog.text
    everything = splits(Layout(target_dir="."), data=tmp_path).train
    assert named(tmp_path, everything) == ["train/dunes/b.png", "train/high tide/a.png"]


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"HR/a.png": 32, "HR/b.png": 32, "LR/a.png": 8}, {}, r"b.png has no partner"),
        ({"HR/a.png": 32, "LR/a.png": 8, "LR/c.png": 8}, {}, r"c.png has no target"),
        ({"HR/a.png": 32, "LR/a.png": 8, "LR/a.jpg": 8}, {}, r"a.png has no partner, or more than one"),
        ({"HR/a.png": 32, "LR/a.png": 16}, {}, r"a.png is 16x16 and its target is 32x32.*--scale 2"),
        ({"sharp/a.png": 32, "blur/a.png": 32}, {}, r"--job restore"),
        ({"before/a.png": 32, "after/a.png": 32}, {}, r"same names.*--input_dir"),
        ({"clean/a.png": 32, "misty/a.png": 32}, {}, r"same names.*--input_dir"),
        ({"LR/a.png": 8, "other/a.png": 32}, {}, r"no folder of targets"),
        ({"HR/a.png": 32, "LR/a.png": 8, "LQ/a.png": 8}, {}, r"any of LQ, LR"),
        ({"HR/a.png": 32, "LR/a.png": 8}, {"input_dir": "small"}, r"--input_dir small: no such folder"),
        ({"a.png": 12}, {}, r"a.png is 12x12; a side must have at least 16"),
        (
            {"a/1.png": 32, "a/2.png": 16, "b/1.png": 32},
            {"video": True},
            r"2.png is 16x16, but .*1.png is 32x32",
        ),
        ({"hr/1.png": 32, "hr/2.png": 32, "lr/1.png": 8}, {"video": True}, r"2.png has no partner"),
    ],
)
def test_faults_in_the_data_are_named(tmp_path, files, options, message):
    make(tmp_path, files)
    with pytest.raises(InputError, match=message):
        len(splits(Layout(scale=4, **options), data=tmp_path).train)


def test_skip_bad_goes_on_without_unpaired_unfit_and_damaged_files(tmp_path, caplog):
    make(tmp_path, {f"HR/{name}.png": 32 for name in "abcd"} | {"LR/a.png": 8, "LR/b.png": 12})
    (tmp_path / "LR/c.png").write_text("damaged")
    with caplog.at_level(logging.WARNING):
        kept = splits(Layout(scale=4, skip_bad=True), val_data=tmp_path).val
    assert named(tmp_path, kept) == ["HR/a.png LR/a.png"]
    assert all(f"{name}.png" in caplog.text for name in "bcd")


@pytest.fixture(scope="module")
def blocky(tmp_path_factory):
    """A clip whose targets are its inputs with every pixel tripled, and a ragged edge."""
    root = tmp_path_factory.mktemp("blocky")
    small = noise(3, 12, 17, 3)
    large = np.pad(small.repeat(3, 1).repeat(3, 2), ((0, 0), (0, 2), (0, 1), (0, 0)))
    targets, inputs = (
        tuple(save(root / f"{name}{t}.png", frame) for t, frame in enumerate(frames))
        for name, frames in (("hr", large), ("lr", small))
    )
    return Clip(targets, inputs, size=(38, 52))


@given(st.integers(0, 1000), st.integers(8, 20), st.sampled_from([None, 2, 7]), st.booleans())
def test_input_and_target_stay_aligned_in_every_frame(blocky, seed, patch, frames, still):
    clips = blocky.frames() if still or not frames else [blocky]
    samples = Patches(clips, Recipe(scale=3, frames=frames), patch)
    small, large = samples.sample(seed % len(samples), rng(seed))
    assert small.shape == (*[frames] * bool(frames), 3, patch, patch)
    np.testing.assert_array_equal(small.repeat(3, -1).repeat(3, -2), large)


def test_all_eight_turns_occur_and_all_frames_share_one(tmp_path):
    file = save(tmp_path / "a.png", noise(16, 16))
    samples = Patches([Clip((file, file), size=(16, 16))], Recipe(scale=2, frames=2), 8)
    drawn = [samples.sample(0, rng(seed))[1] for seed in range(60)]
    assert len({clip.tobytes() for clip in drawn}) == 8
    assert all(np.array_equal(*clip) for clip in drawn)


def test_a_clip_made_from_a_still_moves_steadily(tmp_path):
    file = save(tmp_path / "ramp.png", np.add.outer(np.arange(100), np.arange(100)).astype(np.uint8))
    clips, recipe = [Clip((file,), size=(100, 100))], Recipe(scale=4, channels=1, frames=5)
    for samples in (Patches(clips, recipe, 8), WholeImages(clips, recipe)):
        moves = np.array(
            [np.diff(samples.sample(0, rng(seed))[1].mean((1, 2, 3))) * 255 for seed in range(9)]
        )
        assert np.ptp(moves, axis=1).max() < 2.01
        assert 3 < np.abs(moves).max() < 12.01


def test_random_holes_cover_about_their_share():
    assert degradations.random_holes((400, 300), 0.3, 8, rng(0)).mean() == pytest.approx(0.3, abs=0.04)


@pytest.mark.parametrize("white", [1, 255])
def test_a_given_mask_turns_with_its_image_and_hides_it(tmp_path, white):
    pixels = noise(20, 20)
    image, mask = save(tmp_path / "a.png", pixels), save(tmp_path / "m.png", (pixels > 200) * np.uint8(white))
    samples = Patches([Clip((image,), masks=(mask,), size=(20, 20))], Recipe(inpaint=True, channels=1), 12)
    for seed in range(8):
        masked, target = samples.sample(0, rng(seed))
        holes = target > 200.5 / 255
        np.testing.assert_array_equal(masked, np.concatenate([target * ~holes, holes]))
        np.testing.assert_allclose(degradations.mean_fill(masked)[holes], target[~holes].mean(), rtol=1e-5)


def test_a_grey_file_scores_the_same_for_luma_and_rgb_networks(tmp_path):
    clips = [Clip((save(tmp_path / "a.png", noise(32, 32)),), size=(32, 32))]
    samples = [
        WholeImages(clips, Recipe(scale=2, channels=channels)).sample(0, rng(0)) for channels in (1, 3)
    ]
    luma, rgb = (bicubic_metric(2).record(0, sample, sample[1])[1] for sample in samples)
    assert rgb == pytest.approx(luma, abs=1e-3)


def test_vimeo_scores_the_centre_frame_alone():
    target = np.zeros((3, 1, 16, 16), np.float32)
    output = target + np.array([51, 5, 51], np.float32).reshape(3, 1, 1, 1) / 255
    sample = (target[..., ::2, ::2], target, np.array(True))
    model, _ = bicubic_metric(2, centre_only=True).record(0, sample, output)
    assert model["psnr"] == pytest.approx(20 * np.log10(255 / 5))


def test_the_audit_names_pairs_that_cannot_be_right(tmp_path):
    make(tmp_path, {"sharp/same.png": 16, "blur/same.png": 16, "sharp/other.png": 16, "sharp/good.png": 24})
    save(tmp_path / "blur/other.png", noise(16, 16, 3, seed=1))
    save(tmp_path / "blur/good.png", noise(24, 24, 3) // 2)
    audit = WholeImages(splits(Layout(), val_data=tmp_path).val, Recipe()).audit()
    assert audit.counts == {"targets": 3, "given inputs": 3, "sizes": "16x16 to 24x24"}
    other, same = audit.warnings
    assert "other.png does not look like its target" in other
    assert "same.png equals its target" in same
