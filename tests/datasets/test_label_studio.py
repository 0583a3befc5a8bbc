"""Label Studio's JSON and JSON-MIN, as its projects and storages write them."""

import json

import pytest
from box_formats import write
from label_sets import contents, images, studio_result

from stepcell.datasets.pose.files import PoseSplits
from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import Source
from stepcell.trainers.detection.data import DetectionSplits

CAT = ("cat", 4, 8, 24, 16, {})


def box(label="cat", kind="rectanglelabels", **more):
    return studio_result(kind, label, x=4, y=8, width=20, height=8, **more)


def changed(result, **value):
    return result | {"value": result["value"] | value}


def task(*results, image="a.png", **more):
    return {"data": {"image": image}, "annotations": [{"result": results}], **more}


def read(root, tasks, names=("a",), kind=DetectionSplits):
    images(root / "images", names)
    write(root / "project-1-at-2025-01-02-10-30-1a2b3c4d.json", json.dumps(tasks))
    [found] = kind(Source(data=root)).everything().values()
    return found


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (changed(box(), rotation=0), (4, 8, 24, 16)),
        # About its corner at 12, 4, clockwise: the top edge then points down, and the left edge to the left.
        (changed(box(), x=30, y=12.5, rotation=90), (4, 4, 12, 24)),
        # The cosine is 0.8 and the sine 0.6: its corners are 12, 4; 28, 16; 7.2, 10.4; and 23.2, 22.4.
        (changed(box(), x=30, y=12.5, rotation=36.8699), (7.2, 4, 28, 22.4)),
        (
            changed(studio_result("polygonlabels", "cat"), points=[[10, 25], [60, 50], [30, 75]]),
            (4, 8, 24, 24),
        ),
        (
            changed(studio_result("ellipselabels", "cat", x=20, y=16, radiusX=10, radiusY=4), rotation=90),
            (16, 6, 24, 26),
        ),
        (
            studio_result("rectanglelabels", "cat", (400, 320), x=40, y=80, width=200, height=80),
            (4, 8, 24, 16),
        ),
        (box() | {"original_width": 1, "original_height": 1}, (4, 8, 24, 16)),
    ],
)
def test_a_region_gives_its_extent_in_the_full_and_the_short_form(tmp_path, result, expected):
    short = result["value"] | {key: result[key] for key in ("original_width", "original_height")}
    for tasks in ([task(result)], [{"img": "a.png", "id": 1, "segmentation": [short], "annotation_id": 5}]):
        assert contents(read(tmp_path, tasks)) == {"a": [("cat", *expected, {})]}


def test_an_image_of_another_shape_is_refused(tmp_path):
    with pytest.raises(InputError, match="declares 80x32"):
        read(tmp_path, [task(box(size=(80, 32)))])


def test_the_outline_the_class_and_the_choices_of_a_region_are_one_object(tmp_path, caplog):
    outline = {
        **box(),
        "value": {key: value for key, value in box()["value"].items() if key != "rectanglelabels"},
    }
    parts = [outline, box(kind="labels"), changed(outline, choices=["Difficult"])]
    whole_image = {"id": "z", "type": "choices", "value": {"choices": ["indoors"]}}
    found = read(tmp_path, [task(*(part | {"id": "x"} for part in parts), whole_image)])
    assert (contents(found), found.crowd.tolist()) == ({"a": [CAT]}, [True])
    short = {"image": "a.png", "box": [outline["value"]], "class": [parts[1]["value"]], "lead_time": 2}
    assert contents(read(tmp_path, [short])) == {"a": [CAT]}


def test_what_gives_no_object_is_counted(tmp_path):
    brush = changed(studio_result("brushlabels", "cat"), format="rle", rle=[0, 1])
    found = read(tmp_path, [task(box(), brush, changed(box(), x=50, rectanglelabels=[]))])
    assert contents(found) == {"a": [CAT]}
    assert list(found.dropped) == ["a brush mask or a vector, which is not read", "a region without a class"]


def test_only_submitted_annotations_count_and_of_several_one(tmp_path, caplog):
    def by(label, day, **more):
        return {"result": [box(label)], "updated_at": f"2025-01-0{day}T10:00:00Z", **more}

    annotations = {
        "latest": [by("cat", 2), by("dog", 1), by("dog", 3, was_cancelled=True)],
        "truth": [by("cat", 1, ground_truth=True), by("dog", 2)],
        "empty": [{"result": []}],
        "skipped": [{"result": [], "was_cancelled": True}],
        "untouched": [],
    }
    tasks = [
        task(image=f"{name}.png", annotations=own, predictions=[by("dog", 4)])
        for name, own in annotations.items()
    ]
    assert contents(read(tmp_path, tasks, annotations)) == {"latest": [CAT], "truth": [CAT], "empty": []}
    assert (
        "2 of its tasks were skipped or not labelled, and are left out (skipped.png, untouched.png)"
        in caplog.text
    )
    assert "2 of its tasks have several annotations" in caplog.text
    with pytest.raises(InputError, match="predictions are no labels"):
        read(tmp_path, tasks[3:])


def test_the_short_form_has_a_record_for_each_annotation(tmp_path):
    records = [
        {"id": 1, "image": "a.png", "label": [box()["value"]], "annotation_id": 2, "updated_at": "2025-02"},
        {
            "id": 1,
            "image": "a.png",
            "label": [box("dog")["value"]],
            "annotation_id": 1,
            "updated_at": "2025-01",
        },
        {"id": 2, "image": "b.png", "annotation_id": 3},
        {"id": 3, "image": "c.png", "annotation_id": None},
    ]
    assert contents(read(tmp_path, records, "abc")) == {"a": [CAT], "b": []}


@pytest.mark.parametrize(
    ("image", "stored"),
    [
        ("/data/upload/7/5f3a09bc-my_photo_1.png", "my photo (1)"),
        ("/data/upload/7/5f3a09bc-a.png", "5f3a09bc-a"),
        ("/data/local-files/?d=shots%5Cimages%5Cmy%20photo.png", "my photo"),
        ("http://localhost:8080/data/local-files/?d=images/a.png", "5f3a09bc__a"),
        ("s3://bucket/images/a.png", "a"),
        ("https://host/a.png?token=b.png", "a"),
    ],
)
def test_an_image_is_found_by_its_address(tmp_path, image, stored):
    assert contents(read(tmp_path, [task(box(), image=image)], [stored, "b"])) == {stored: [CAT]}


@pytest.mark.parametrize(("image", "stored"), [("5f3a09bc-a.png", "77aa09bc-a"), ("20240131-a.png", "a")])
def test_another_upload_does_not_stand_in_for_a_missing_one(tmp_path, image, stored):
    with pytest.raises(InputError, match="1 of its 1 images are not under"):
        read(tmp_path, [task(box(), image=image)], [stored])


def test_the_export_itself_or_a_file_for_each_annotation_may_be_given(tmp_path):
    images(tmp_path, "ab")
    for i, name in enumerate("ab"):
        stored = {"id": 9 + i, "result": [box()], "task": {"id": i, "data": {"photo": f"{name}.png"}}}
        write(tmp_path / f"labels/{i}.json", json.dumps(stored))
    export = write(
        tmp_path / "labels/export/all.json", json.dumps([task(box(), image=str(tmp_path / "a.png"))])
    )
    assert contents(DetectionSplits(Source(data=export)).everything()["all"]) == {"a": [CAT]}
    export.unlink()
    assert contents(DetectionSplits(Source(data=tmp_path)).everything()["all"]) == {"a": [CAT], "b": [CAT]}


def test_a_keypoint_goes_to_its_parent_its_relation_or_the_box_around_it(tmp_path):
    def joint(name, x, **more):
        return studio_result("keypointlabels", name, x=x, y=12, width=1) | more

    dog = changed(box("dog"), x=50, width=40)
    link = {"type": "relation", "from_id": "dog", "to_id": "ear"}
    joints = [
        joint("nose", 22, parentID="cat"),
        joint("ear", 22, id="ear"),
        changed(joint("nose", 30), choices=["occluded"]),
    ]
    found = read(tmp_path, [task(box() | {"id": "cat"}, dog | {"id": "dog"}, *joints, link)], kind=PoseSplits)
    assert contents(found)["a"] == [
        ("cat", 4, 8, 24, 16, {"nose": (22, 12)}),
        ("dog", 20, 8, 36, 16, {"ear": (22, 12), "nose": (30, 12)}),
    ]
    assert found.keypoints[..., 2].tolist() == [[0, 2], [2, 1]]
