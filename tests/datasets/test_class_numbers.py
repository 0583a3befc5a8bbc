"""Which class a number means: in merged YOLO sets, in MindYOLO's settings, and in lists that start at 0 or 1."""

import pytest
from box_formats import SCENES, listing, write, write_yolo
from label_sets import images

from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import Source
from stepcell.trainers.detection.data import DetectionSplits


def names(root, classes=None, **flags):
    """The classes of each image's objects."""
    splits = DetectionSplits(Source(data=root, **flags), classes).everything().values()
    return {image: [row[0] for row in rows] for found in splits for image, rows in listing(found).items()}


def yolo_set(folder, numbers, file, text):
    """One image, named as its folder is."""
    images(folder / "train/images", [folder.name])
    rows = "".join(f"{number} 0.5 0.5 0.2 0.{i + 1}\n" for i, number in enumerate(numbers))
    write(folder / f"train/labels/{folder.name}.txt", rows)
    write(folder / file, text)


def merged(root, classes, prefix=""):
    return write(
        root / "data.yaml", f"train: [{prefix}a/train/images, {prefix}b/train/images]\nnames: {classes}"
    )


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("data.yaml", "train: ../train/images\nnames: [Dog, cat]"),
        ("classes.txt", "dog\ncat"),
        ("train/labels/classes.txt", "dog\ncat"),
    ],
)
def test_merged_sets_are_matched_by_name(tmp_path, caplog, file, text):
    yolo_set(tmp_path / "a", [0, 1], "data.yaml", "names: [cat, bird]")
    yolo_set(tmp_path / "b", [0, 1], file, text)
    merged(tmp_path, "[cat, bird, dog]")
    assert names(tmp_path) == {"a": ["cat", "bird"], "b": ["dog", "cat"]}
    [warning] = caplog.messages
    assert f"b/{file} calls class 0" in warning


def test_merged_sets_may_lie_beside_the_folder_of_their_settings(tmp_path):
    yolo_set(tmp_path / "a", [0], "data.yaml", "names: [cat]")
    yolo_set(tmp_path / "b", [0], "data.yaml", "names: [dog]")
    assert names(merged(tmp_path / "both", "[cat, dog]", "../")) == {"a": ["cat"], "b": ["dog"]}


def test_rows_that_were_renumbered_already_stay_as_they_are(tmp_path):
    yolo_set(tmp_path / "a", [0], "data.yaml", "names: [cat]")
    yolo_set(tmp_path / "b", [1, 2], "data.yaml", "names: [dog, bird]")
    assert names(merged(tmp_path, "[cat, dog, bird]")) == {"a": ["cat"], "b": ["dog", "bird"]}


def test_one_number_for_two_classes_is_refused_but_a_new_name_for_one_is_not(tmp_path, caplog):
    yolo_set(tmp_path / "a", [0], "data.yaml", "names: [cat]")
    yolo_set(tmp_path / "b", [0], "data.yaml", "names: [dog]")
    with pytest.raises(
        InputError, match=r"a/data.yaml calls class 0 'cat', but .*b/data.yaml calls class 0 'dog'"
    ):
        names(merged(tmp_path, "[cat]"))
    write(tmp_path / "b/data.yaml", "names: [cat]")
    assert names(merged(tmp_path, "[pet]")) == {"a": ["pet"], "b": ["pet"]}
    assert "calls class 0 'cat', but it was read as 'pet'" in caplog.text


@pytest.mark.parametrize(
    ("file", "prefix"),
    [
        ("pets/own.yaml", "."),
        ("pets/own.yaml", "./pets"),
        ("own.yaml", "./pets"),
        ("configs/own.yaml", "./pets"),
    ],
)
def test_mindyolos_settings_name_the_splits_and_the_classes(tmp_path, caplog, file, prefix):
    (write_yolo(tmp_path / "pets") / "data.yaml").unlink()
    for split, scenes in SCENES.items():
        write(tmp_path / f"pets/{split}.txt", "".join(f"./images/{split}/{name}.png\n" for name in scenes))
    write(
        tmp_path / file,
        "__BASE__: [\n  '../yolov8n.yaml',\n]\nper_batch_size: 16\ndata:\n  dataset_name: pets\n"
        f"  train_set: {prefix}/train.txt  # 3 images\n  val_set: {prefix}/val.txt\n  test_set: {prefix}/val.txt\n"
        "  nc: 3\n  names: [ 'cat', no,\n           'road sign' ]\n  train_transforms: []\n",
    )
    for source in (tmp_path, tmp_path / file):
        splits = DetectionSplits(Source(data=source)).everything()
        assert {split: listing(found) for split, found in splits.items()} == SCENES
    assert not caplog.text


def lists(root, train, val, classes="cat\ndog\nbird"):
    images(root, ["train", "val"])
    for split, numbers in (("train", train), ("val", val)):
        write(root / f"{split}.txt", f"{split}.png " + " ".join(f"2,4,10,20,{number}" for number in numbers))
    return write(root / "classes.txt", classes).parent


@pytest.mark.parametrize(
    ("train", "val", "expected"),
    [
        ([0, 2], [1], {"train": ["cat", "bird"], "val": ["dog"]}),
        ([1, 2], [0], {"train": ["dog", "bird"], "val": ["cat"]}),
        ([1, 3], [2], {"train": ["cat", "bird"], "val": ["dog"]}),
        ([1, 2], [3], {"train": ["cat", "dog"], "val": ["bird"]}),
    ],
)
def test_any_list_of_a_set_shows_where_its_classes_start(tmp_path, caplog, train, val, expected):
    lists(tmp_path, train, val)
    assert names(tmp_path) == names(tmp_path / "train.txt", val_data=tmp_path / "val.txt") == expected
    assert not caplog.text


def test_lists_that_could_start_at_0_or_1_start_at_1_and_say_so(tmp_path, caplog):
    assert names(lists(tmp_path, [1], [2])) == {"train": ["cat"], "val": ["dog"]}
    assert "could count from 0 or from 1, and 1 was read as 'cat'" in caplog.text
    caplog.clear()
    assert names(tmp_path, ["dog", "bird"]) == {"train": ["dog"], "val": ["bird"]}
    assert "could count" not in caplog.text


def test_the_background_is_class_0(tmp_path, caplog):
    assert names(lists(tmp_path, [1], [2], "background\ncat\ndog")) == {"train": ["cat"], "val": ["dog"]}
    assert not caplog.text


def test_a_list_with_more_numbers_than_names_is_refused(tmp_path):
    with pytest.raises(
        InputError, match=r"train\.txt: has class 0 and class 3, but only 3 classes are named"
    ):
        names(lists(tmp_path, [0, 3], [1]))


def test_the_zoos_row_of_zeros_is_no_class_0(tmp_path):
    write(lists(tmp_path, [1, 3], [2]) / "val.txt", "val.png 2,4,10,20,2 0,0,0,0,0,1")
    assert names(tmp_path)["val"] == ["dog"]
