"""Links, copies and cuts of one photograph stay on one side of training and validation, in every task."""

import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from box_formats import write
from face_files import splits_of, write_people
from PIL import Image

from stepcell.datasets.denoising.clean_images import CleanImages
from stepcell.datasets.editing.splits import PairSplits
from stepcell.datasets.paired.layouts import Layout
from stepcell.datasets.pose.files import PoseSplits
from stepcell.datasets.splits import hold_out
from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import Source
from stepcell.trainers.detection.data import DetectionSplits

TASKS = {
    "denoising": CleanImages,
    "editing": lambda source: PairSplits(source, Layout()),
    "detection": DetectionSplits,
    "pose": PoseSplits,
}
KINDS = ("copy", "symlink", "hardlink", "roboflow", "crop")
PEOPLE = ["Ann", "Bob", "Cy", "Dee", "Eve", "Flo"]


def save(path, photograph, variant=0):
    """All have one size in bytes. The first pixel tells the photograph."""
    pixels = np.random.default_rng([photograph, variant]).integers(256, size=(48, 48, 3), dtype=np.uint8)
    pixels[0, 0] = photograph
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def repeat(kind, original, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    {"copy": lambda file: shutil.copy(file, path), "symlink": path.symlink_to, "hardlink": path.hardlink_to}[
        kind
    ](original)


def family(kind, photograph, folders):
    """A picture of the photograph in each of the folders."""
    first = None
    for k, folder in enumerate(folders):
        if kind == "roboflow":
            save(
                folder / f"p{photograph}_jpg.rf.{zlib.crc32(bytes([photograph, k])):032x}.bmp", photograph, k
            )
        elif kind == "crop":
            save(folder / f"{photograph:04d}_s{k + 1:03d}.bmp", photograph, k)
        elif first:
            repeat(kind, first, folder / f"{k}{photograph:03d}.bmp")
        else:
            first = save(folder / f"9{photograph:03d}.bmp", photograph)


def opened(task, root, **flags):
    if task in ("detection", "pose"):
        for image in root.rglob("*.bmp"):
            shapes = (
                '[{"label": "a", "shape_type": "rectangle", "group_id": 1, "points": [[2, 2], [40, 40]]},'
            )
            shapes += '{"label": "tip", "shape_type": "point", "group_id": 1, "points": [[9, 9]]}]'
            write(image.with_suffix(".json"), f'{{"shapes": {shapes}, "imagePath": "{image.name}"}}')
    return TASKS[task](Source(**{"data": root} | flags))


def shown(splits):
    """The photograph of each picture that trains, and of each that validates."""
    return [
        sorted(Image.open(file).getpixel((0, 0))[0] for file in splits.files(items))
        for items in (splits.train, splits.val)
    ]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("task", TASKS)
def test_a_hold_out_takes_whole_photographs(tmp_path, task, kind):
    for photograph in range(10):
        family(kind, photograph, [tmp_path] * 3)
    train, val = shown(opened(task, tmp_path))
    assert (len(train), len(val), set(train) & set(val)) == (27, 3, set())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("task", TASKS)
def test_a_given_split_is_scored_whole_and_its_relatives_do_not_train(tmp_path, task, kind):
    for photograph, splits in enumerate([["train"], ["train"], ["train", "val"], ["val"]]):
        family(kind, photograph, [tmp_path / split for split in splits])
    assert shown(opened(task, tmp_path)) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("task", TASKS)
def test_validation_that_repeats_the_training_data_gives_way(tmp_path, task):
    ours, copy = tmp_path / "a", tmp_path / "b"
    for photograph in range(10):
        family("copy", photograph, [ours, copy])
    for val_data in (ours, copy):
        splits = opened(task, tmp_path, data=ours, val_data=val_data)
        assert shown(splits) == shown(opened(task, ours))
        assert splits.origin == "held out with seed 0"
    assert len(opened(task, tmp_path, data=None, val_data=copy).val) == 10
    for photograph in (10, 11):
        family("copy", photograph, [copy])
    assert shown(opened(task, tmp_path, data=ours, val_data=copy)) == [list(range(10)), [10, 11]]


def test_copies_of_one_picture_are_too_few(tmp_path):
    family("copy", 0, [tmp_path] * 5)
    with pytest.raises(InputError, match=r"too few groups of related images \(1\)"):
        len(opened("denoising", tmp_path).train)


def test_a_lone_stack_holds_out_its_last_pages(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((30, 48, 48), np.uint8))
    assert [page.index for page in opened("denoising", tmp_path).val] == [27, 28, 29]


def test_a_stray_copy_follows_its_original_and_changes_no_other_draw(tmp_path):
    files = [save(tmp_path / f"{number:02d}.bmp", number) for number in range(30)]
    train, val = (part.tolist() for part in hold_out(30, 0))
    assert shown(opened("denoising", tmp_path)) == [train, val]
    shutil.copy(files[val[0]], files[train[0]])
    assert shown(opened("denoising", tmp_path)) == [train[1:], [val[0], *val]]


def test_names_that_only_look_related_part_nothing(tmp_path):
    for number in range(10):
        save(tmp_path / f"numbered/scan_s{number:03d}.bmp", number)
    assert shown(opened("denoising", tmp_path / "numbered")) == [part.tolist() for part in hold_out(10, 0)]
    for number, name in enumerate(("train/1_s001", "train/2_s001", "val/1_s001")):
        save(tmp_path / f"each/{name}.bmp", number)
    assert shown(opened("denoising", tmp_path / "each")) == [[0, 1], [2]]


def test_no_frame_of_a_validating_clip_trains_as_a_still(tmp_path):
    for number in range(3):
        family("copy", number, [tmp_path / "train/a", tmp_path / "val/a"])
        family("copy", 10 + number, [tmp_path / "train/b"])
    assert shown(PairSplits(Source(data=tmp_path), Layout(video=True), stills=True))[0] == [10, 11, 12]


@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_person_with_a_validating_picture_does_not_train(tmp_path, kind):
    write_people(tmp_path / "train", PEOPLE)
    write_people(tmp_path / "val", ["Gil", "Hal"], first=10)
    repeat(kind, tmp_path / "val/Gil/Gil_0001.png", tmp_path / "train/Ann/other.png")
    assert splits_of(tmp_path).training().names.tolist() == PEOPLE[1:]


def test_a_held_out_person_does_not_train_under_another_name(tmp_path):
    write_people(tmp_path, PEOPLE)
    before = splits_of(tmp_path)
    held, (alias, *others) = min(before.trial.names), before.training().names.tolist()
    shutil.copytree(tmp_path / held, tmp_path / alias, dirs_exist_ok=True)
    assert splits_of(tmp_path).training().names.tolist() == others


def test_roboflows_names_tell_of_one_photograph_only_within_a_person(tmp_path):
    for number, folder in enumerate(("train/Ann", "train/Bob", "train/Cy", "val/Cy", "val/Dee")):
        for k in range(3):
            save(tmp_path / folder / f"{k}_jpg.rf.{number:016x}{k:016x}.bmp", number, k)
    assert splits_of(tmp_path).training().names.tolist() == ["Ann", "Bob"]


def test_in_a_huge_set_only_links_and_namesakes_are_opened(tmp_path, monkeypatch):
    from stepcell.datasets import related

    train = [save(tmp_path / f"train/{number}.bmp", number) for number in range(5)]
    val = [tmp_path / "val/0.bmp", tmp_path / "val/link.bmp", save(tmp_path / "val/own.bmp", 9)]
    repeat("copy", train[0], val[0])
    repeat("symlink", train[1], val[1])
    probed, probe = [], related._probe
    monkeypatch.setattr(related, "MOST_OPENED", 4)
    monkeypatch.setattr(related, "_probe", lambda file: probed.append(Path(file)) or probe(file))
    assert [mask.tolist() for mask in related.related(train, val)] == [[1, 1, 0, 0, 0], [1, 1, 0]]
    assert probed == train[:2] + val[:2]


def test_the_reading_with_a_split_is_preferred(tmp_path):
    box = "<bndbox><xmin>2</xmin><ymin>2</ymin><xmax>30</xmax><ymax>30</ymax></bndbox>"
    for split, numbers in (("train", range(6)), ("test", range(6, 9))):
        rows = ["filename,width,height,class,xmin,ymin,xmax,ymax"]
        for number in numbers:
            save(tmp_path / f"images/{number}.bmp", number)
            text = f"<annotation><filename>{number}.bmp</filename><object><name>a</name>{box}</object></annotation>"
            write(tmp_path / f"annotations/{number}.xml", text)
            rows.append(f"{number}.bmp,48,48,a,2,2,30,30")
        write(tmp_path / f"data/{split}_labels.csv", "\n".join(rows))
    assert shown(DetectionSplits(Source(data=tmp_path))) == [[0, 1, 2, 3, 4, 5], [6, 7, 8]]
    assert len(DetectionSplits(Source(val_data=tmp_path)).val) == 3
    assert len(DetectionSplits(Source(data=tmp_path, data_format="voc")).train) == 8
