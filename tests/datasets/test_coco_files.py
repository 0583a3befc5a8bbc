"""COCO files as tools and scripts write them, and COCO's AP."""

import json

import numpy as np
import pytest
from box_formats import (
    CLASSES,
    HEIGHT,
    SCENES,
    WIDTH,
    coco_document,
    listing,
    write,
    write_coco,
    write_images,
)
from PIL import Image

from stepcell.datasets.labels import coco_tables
from stepcell.datasets.labels.formats.coco import find, read_coco, read_results
from stepcell.datasets.labels.inspection import audit_annotations, verified
from stepcell.datasets.labels.layouts import Search
from stepcell.datasets.split_names import choose_splits
from stepcell.metrics.coco import Objects, coco_ap
from stepcell.runtime.errors import InputError


def renumber(new):
    def change(document):
        for table in ("images", "categories", "annotations"):
            for record in document[table]:
                record.update({key: new(value) for key, value in record.items() if key.endswith("id")})

    return change


def each(table, key, new):
    def change(document):
        for record in document[table]:
            record[key] = new(record[key])

    return change


def with_parent(name):
    def change(document):
        for category in document["categories"]:
            category["supercategory"] = name
        document["categories"].insert(0, {"id": 0, "name": name, "supercategory": "none"})

    return change


def bare(document):
    del document["info"]
    for record in document["annotations"]:
        del record["area"], record["iscrowd"], record["id"]


def numbers_as_text(document):
    document.update(json.loads(json.dumps(document), parse_int=str))


def outlines_only(document):
    for record in document["annotations"]:
        x, y, w, h = record["bbox"]
        record.update(bbox=[], segmentation=[[x, y, x + w, y, x + w / 2, y + h]])


def read(folder, change, prefix=""):
    document = coco_document("train")
    change(document)
    write_images(folder / "images", "train")
    return read_coco(write(folder / "result.json", prefix + json.dumps(document)))


DIALECTS = {
    "ids from 0": renumber(lambda i: i - 1),
    "ids with gaps": renumber(lambda i: 1000 - 7 * i),
    "ids as text": renumber(lambda i: f"id-{i}"),
    "references as text": each("annotations", "image_id", str),
    "references as decimals": each("annotations", "category_id", float),
    "a parent category": with_parent("things"),
    "a parent named as its child": with_parent("cat"),
    "no info, area or iscrowd": bare,
    "area 0": each("annotations", "area", lambda _: 0),
    "iscrowd false": each("annotations", "iscrowd", bool),
    "numbers as text": numbers_as_text,
    "outlines without boxes": outlines_only,
    "a relative Windows path": each("images", "file_name", lambda name: f"images\\{name}"),
    "an absolute Windows path": each("images", "file_name", lambda name: f"C:\\Users\\me\\{name.upper()}"),
    "a stale path": each("images", "file_name", lambda name: f"../../media/upload/1/{name}"),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_dialect_reads_as_the_clean_file(tmp_path, dialect):
    found = read(tmp_path, DIALECTS[dialect])
    assert listing(found) == SCENES["train"]
    assert list(found.classes) == CLASSES
    assert found.areas.tolist() == [record["area"] for record in coco_document("train")["annotations"]]
    assert not found.crowd.any() and not found.dropped


def test_a_byte_order_mark_is_passed_over(tmp_path):
    assert listing(read(tmp_path, lambda _: None, "\ufeff")) == SCENES["train"]


def test_classes_match_by_name_and_keep_the_files_own_ids(tmp_path):
    found = read(tmp_path, renumber(lambda i: 10 - i)).relabel(["road sign", "dog", "no", "cat"])
    assert listing(found) == SCENES["train"]
    assert found.class_ids == (7, "dog", 8, 9)
    assert "dropped 2 of its labels: the model has no class 'cat'" in found.relabel(["no"]).notes()[1]


@pytest.mark.parametrize(
    ("labels", "images"),
    [
        ("annotations/instances_{}2017.json", "{}2017"),
        ("annotations/instances_{}.json", "images/{}"),
        ("annotations/instances_{}.json", "images"),
        ("{}/_annotations.coco.json", "{}"),
        ("export/{}/labels.json", "export/{}/data"),
        ("{}.json", "photos"),
    ],
)
def test_splits_are_found_by_name(tmp_path, labels, images):
    write(write_coco(tmp_path, labels, images) / "run/result.json", '{"metrics": {"images": 3}}')
    splits = find(Search(tmp_path))
    assert [listing(splits[name]()) for name in choose_splits(tmp_path, splits)] == list(SCENES.values())


@pytest.mark.parametrize(
    ("names", "asked", "chosen"),
    [
        (["test", "train", "trainval", "valid"], (None, None), ("train", "valid")),
        (["test", "train", "trainval", "val"], ("trainval", None), ("trainval", "test")),
        (["train2017", "val2017"], (None, "train"), (None, "train2017")),
        (["default"], (None, None), ("default", None)),
        (["test"], (None, None), ("test", None)),
    ],
)
def test_the_choice_of_splits(tmp_path, names, asked, chosen):
    assert choose_splits(tmp_path, names, *asked) == chosen


def as_corners(document):
    for record in document["annotations"]:
        x, y, w, h = record["bbox"]
        record["bbox"] = [x, y, x + w, y + h]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.pop("images"), "no 'images' list"),
        (lambda d: d["images"][1].update(id="1"), r"images\[1\] \(id '1'\) repeats"),
        (lambda d: d["images"][1].pop("file_name"), r"images\[1\] \(id 2\) has no 'file_name'"),
        (lambda d: d["images"][1].update(file_name="gone.png"), "1 of its 3 images .*gone.png"),
        (lambda d: d["annotations"][2].update(image_id=9), r"annotations\[2\] \(id 3\) has image_id 9"),
        (lambda d: d["annotations"][2].update(category_id=0), "has category_id 0, which is not in"),
        (lambda d: d["annotations"][1].update(bbox=[1, 2, 3]), r"\(id 2\) has bbox \[1, 2, 3\]"),
        (lambda d: d["annotations"][1].update(bbox=["1,5", 2, 3, 4]), "where 4 numbers should be"),
        (lambda d: d["categories"][1].update(name="cat"), "two categories are named 'cat'"),
        (each("annotations", "bbox", lambda box: [side / WIDTH for side in box]), "like a fraction"),
        (as_corners, "all fit as x1, y1, x2, y2"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, change, message):
    with pytest.raises(InputError, match=rf"result\.json: .*{message}"):
        read(tmp_path, change)


def test_a_base_name_that_is_not_unique_is_refused(tmp_path):
    for folder in ("images/x", "images/y"):
        write_images(tmp_path / folder, "val")
    with pytest.raises(InputError, match=r"'d.png' could be .*x/d.png or .*y/d.png"):
        read_coco(write(tmp_path / "val.json", json.dumps(coco_document("val"))))


def test_broken_and_oversized_files_are_refused(tmp_path, monkeypatch):
    path = write(tmp_path / "val.json", json.dumps(coco_document("val"))[:-20])
    with pytest.raises(InputError, match=r"not valid JSON.*line 1"):
        read_coco(path)
    monkeypatch.setattr(coco_tables, "MAX_JSON_BYTES", 100)
    with pytest.raises(InputError, match="over the limit"):
        read_coco(path)


def test_useless_boxes_are_dropped_and_counted(tmp_path):
    def ruin(document):
        for record, box in zip(document["annotations"], ([5, 5, 0, 9], [90, 5, 9, 9], None), strict=False):
            record["bbox"] = box

    audit = audit_annotations(read(tmp_path, ruin))
    assert (audit.counts["objects"], audit.counts["dropped labels"], len(audit.warnings)) == (1, 3, 3)


@pytest.mark.parametrize("obeyed", [True, False])
def test_a_rotated_photograph_is_turned_as_its_declared_size_says(tmp_path, obeyed):
    found = read(tmp_path, lambda _: None)
    labelled, exif = found.pixels(0), Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    Image.fromarray(np.rot90(labelled) if obeyed else labelled).save(found.files[0], exif=exif)
    np.testing.assert_array_equal(found.pixels(0), labelled)


def test_a_wrong_declared_size_is_refused_or_skipped(tmp_path):
    found = read(tmp_path, lambda d: d["images"][2].update(width=2 * WIDTH))
    with pytest.raises(InputError, match=rf"declares 160x64 for .*c.png, which is {WIDTH}x{HEIGHT}"):
        verified(found, skip_bad=False)
    assert list(listing(verified(found, skip_bad=True))) == ["a one", "b"]
    assert len(audit_annotations(found).errors) == 1


def test_keypoints_need_no_count_box_or_joint_names(tmp_path):
    document = coco_document("val")
    document["annotations"] = [
        {"image_id": 2, "category_id": 2, "keypoints": ["4", 6, 2, 0, 0, 0, 24, 16, 1]}
    ]
    document["categories"][1]["skeleton"] = [[1, 3]]
    found = read_coco(write(tmp_path / "k.json", json.dumps(document)), keypoints=True, find_images=False)
    assert found.keypoints.tolist() == [[[4, 6, 2], [0, 0, 0], [24, 16, 1]]]
    assert (found.boxes.tolist(), found.classes, found.skeleton) == ([[4, 6, 24, 16]], ("no",), ((0, 2),))


def per_image(found):
    return [
        Objects(
            found.labels[rows], found.boxes[rows], found.scores[rows], found.crowd[rows], found.areas[rows]
        )
        for rows in map(found.objects, range(len(found)))
    ]


def test_ap_in_closed_form_and_in_silence(capsys):
    box, far = np.array([[0.0, 0, 10, 10]]), np.array([[50.0, 50, 60, 60]])
    truth = [Objects(np.array([0]), box), Objects(np.array([1]), box)]
    # Class 0 is found after one false alarm. Class 1 is found at IoU 0.72, which passes 5 of 10 thresholds.
    found = [
        Objects(np.array([0, 0]), np.vstack([far, box]), np.array([0.9, 0.8])),
        Objects(np.array([1]), box * [1, 1, 1, 0.72]),
    ]
    table = coco_ap(truth, found, ["a", "b", "absent"]).per_class
    assert list(table) == ["a", "b"]
    assert table["a"] == pytest.approx({"objects": 1, "ap": 0.5, "ap50": 0.5})
    assert table["b"] == pytest.approx({"objects": 1, "ap": 0.5, "ap50": 1})
    assert coco_ap(truth, [Objects(np.zeros(0))] * 2, ["a", "b"]).overall["ap"] == 0
    assert capsys.readouterr().out == ""


def test_the_official_box_scores(data):
    truth = read_coco(data / "coco_eval/instances_val2014_100.json", find_images=False)
    found = read_results(data / "coco_eval/instances_val2014_fakebbox100_results.json", truth)
    scores = coco_ap(per_image(truth), per_image(found), truth.classes).overall
    assert [round(score, 3) for score in scores.values()] == [0.505, 0.697, 0.573, 0.586, 0.519, 0.501, 0.595]
