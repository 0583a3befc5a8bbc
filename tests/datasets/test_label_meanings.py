"""Groups, flags and masks mean what the labelling tools meant by them."""

import json
import re

import numpy as np
import pytest
from box_formats import write
from label_sets import images

from stepcell.datasets.labels.inspection import audit_annotations
from stepcell.datasets.labels.writing import write_labels
from stepcell.datasets.pose.files import PoseSplits
from stepcell.metrics.coco import Objects, coco_ap
from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import Source
from stepcell.trainers.detection.data import DetectionSplits

LEFT, RIGHT, BOTH = (2, 4, 10, 20), (24, 6, 36, 28), (2, 4, 36, 28)


def read(root, kind=DetectionSplits, **flags):
    [found] = kind(Source(data=root, **flags)).everything().values()
    return found


def objects(found):
    rows = zip(found.labels, found.boxes.tolist(), found.crowd.tolist(), strict=True)
    return [(found.classes[label], tuple(box), crowd) for label, box, crowd in rows]


def shape(label, box, **more):
    return {"label": label, "points": [box[:2], box[2:]], "shape_type": "rectangle", **more}


def point(label, x, y, **more):
    return {"label": label, "points": [[x, y]], "shape_type": "point", **more}


def labelme(root, *shapes, name="a", **more):
    images(root, [name])
    write(root / f"{name}.json", json.dumps({"imagePath": f"{name}.png", "shapes": shapes, **more}))
    return root


def cvat_box(label, box, more="", inner=""):
    return '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}" {}>{}</box>'.format(label, *box, more, inner)


def cvat(root, *shapes):
    images(root, ["a"])
    write(root / "labels.xml", f'<annotations><image name="a.png">{"".join(shapes)}</image></annotations>')
    return root


def coco(root, *records, files=("a",), classes=("cat", "dog")):
    """Each record is a class, a box and further fields."""
    images(root, set(files) - {"./a"})
    annotations = [
        {"image_id": 1, "category_id": classes.index(label), "bbox": [x1, y1, x2 - x1, y2 - y1], **more}
        for label, (x1, y1, x2, y2), more in records
    ]
    document = {
        "images": [{"id": i, "file_name": f"{name}.png"} for i, name in enumerate(files, 1)],
        "categories": [{"id": i, "name": name} for i, name in enumerate(classes)],
        "annotations": annotations,
    }
    write(root / "labels.json", json.dumps(document))
    return root


def voc(root, *items):
    images(root, ["a"])
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format
    text = "".join(
        f"<object><name>{n}</name>{more}<bndbox>{corners(*b)}</bndbox></object>" for n, b, more in items
    )
    write(root / "a.xml", f"<annotation>{text}</annotation>")
    return root


def table(root, text):
    images(root, ["a"])
    return write(root / "labels.csv", text).parent


def test_labelme_joins_the_parts_of_one_group_and_class(tmp_path):
    parts = [shape("sofa", box, group_id=0) for box in (LEFT, RIGHT)]
    others = [shape("cushion", LEFT, group_id=0), shape("sofa", LEFT, group_id=1)]
    loose = [shape("cat", box, group_id=None) for box in (LEFT, RIGHT)]
    found = objects(read(labelme(tmp_path, *parts, *others, *loose)))
    assert [row[:2] for row in found] == [
        ("sofa", BOTH),
        ("cushion", LEFT),
        ("sofa", LEFT),
        ("cat", LEFT),
        ("cat", RIGHT),
    ]


def test_cvat_joins_a_mask_and_a_box_of_one_group_but_not_of_group_0(tmp_path):
    mask = '<mask label="sofa" group_id="2" rle="0, 264" left="24" top="6" width="12" height="22"/>'
    loose = [cvat_box("cat", box, 'group_id="0"') for box in (LEFT, RIGHT)]
    found = objects(read(cvat(tmp_path, cvat_box("sofa", LEFT, 'group_id="2"'), mask, *loose)))
    assert found == [("sofa", BOTH, False), ("cat", LEFT, False), ("cat", RIGHT, False)]


def test_a_pose_gets_the_box_around_all_parts_of_its_group(tmp_path):
    parts = [shape("cat", box, group_id=4) for box in (LEFT, RIGHT)]
    found = read(labelme(tmp_path, *parts, point("nose", 5, 5, group_id=4), point("tail", 30, 9)), PoseSplits)
    assert objects(found) == [("cat", BOTH, False)]
    assert found.keypoints.tolist() == [[[5, 5, 2], [30, 9, 2]]]


def in_labelme(off, on):
    return lambda root: labelme(root, shape("cat", LEFT, **off), shape("cat", RIGHT, **on))


def in_coco(off, on):
    return lambda root: coco(root, ("cat", LEFT, off), ("cat", RIGHT, on))


def in_cvat(name):
    flag = f'<attribute name="{name}">{{}}</attribute>'.format
    return lambda root: cvat(
        root, cvat_box("cat", LEFT, 'occluded="1"', flag("false")), cvat_box("cat", RIGHT, "", flag("true"))
    )


def in_voc(flag):
    return lambda root: voc(root, ("cat", LEFT, flag.format(0)), ("cat", RIGHT, flag.format(1)))


FLAGS = {
    "X-AnyLabeling's difficult": in_labelme({"difficult": False}, {"difficult": True}),
    "X-AnyLabeling's attributes": in_labelme({"attributes": {}}, {"attributes": {"ignore": "true"}}),
    "LabelMe's flags": in_labelme(
        {"flags": {"occluded": True, "ignore": False}}, {"flags": {"Ignore": True}}
    ),
    "COCO's ignore": in_coco({"ignore": 0}, {"ignore": 1, "iscrowd": 0}),
    "COCO's attributes": in_coco({"attributes": {"occluded": True}}, {"attributes": {"difficult": True}}),
    "CVAT's ignore": in_cvat("ignore"),
    "CVAT's is_crowd": in_cvat("is_crowd"),
    "VOC's ignore": in_voc("<ignore>{}</ignore>"),
    "VOC from CVAT": in_voc(
        "<attributes><attribute><name>ignore</name><value>{}</value></attribute></attributes>"
    ),
    "CSV": lambda root: table(
        root, "file,class,x1,y1,x2,y2,iscrowd,ignore\na.png,cat,2,4,10,20,0,0\na.png,cat,24,6,36,28,0,1\n"
    ),
}


@pytest.mark.parametrize("flag", FLAGS)
def test_a_flagged_object_is_a_crowd_region(tmp_path, flag):
    assert objects(read(FLAGS[flag](tmp_path))) == [("cat", LEFT, False), ("cat", RIGHT, True)]


def yolo(root, name):
    images(root / "images", ["a"])
    write(root / "labels/a.txt", "1 0.15 0.375 0.2 0.5\n0 0.75 0.53125 0.3 0.6875\n")
    return write(root / "data.yaml", f"train: images\nnames: [{name}, cat]").parent


IGNORED_CLASSES = {
    "labelme": lambda root, name: labelme(root, shape("cat", LEFT), shape(name, RIGHT)),
    "cvat": lambda root, name: cvat(root, cvat_box("cat", LEFT), cvat_box(name, RIGHT)),
    "coco": lambda root, name: coco(root, ("cat", LEFT, {}), (name, RIGHT, {}), classes=(name, "cat")),
    "voc": lambda root, name: voc(root, ("cat", LEFT, ""), (name, RIGHT, "")),
    "yolo": yolo,
}


@pytest.mark.parametrize("name", ["__ignore__", "ignore", "ignored regions"])
@pytest.mark.parametrize("form", IGNORED_CLASSES)
def test_the_class_to_ignore_is_no_class(tmp_path, caplog, form, name):
    found = read(IGNORED_CLASSES[form](tmp_path, name))
    assert (found.classes, found.labels.tolist(), found.crowd.tolist()) == (("cat",), [0, 0], [False, True])
    np.testing.assert_allclose(found.boxes, [LEFT, RIGHT])
    assert ("To train on it, rename it" in caplog.text) == (name != "__ignore__")


def test_no_class_is_blamed_for_a_detection_in_an_ignored_region(tmp_path):
    dog = (12, 4, 20, 20)
    found = read(labelme(tmp_path / "in", shape("cat", LEFT), shape("dog", dog), shape("__ignore__", RIGHT)))
    assert (found.class_ids, audit_annotations(found).counts["crowd regions"]) == ((1, 2), 1)
    write_labels({"train": found}, tmp_path / "out", "coco")
    guesses = Objects(
        np.array([0, 1, 0, 1]), np.array([RIGHT, RIGHT, LEFT, dog]), np.array([0.9, 0.9, 0.5, 0.5])
    )
    for labels in (found, read(tmp_path / "out")):
        truth = Objects(labels.labels, labels.boxes, crowd=labels.crowd)
        assert coco_ap([truth], [guesses], labels.classes).overall["ap"] == pytest.approx(1)


def test_ignored_regions_of_one_group_stay_apart(tmp_path):
    regions = [shape("__ignore__", box, group_id=1) for box in (LEFT, RIGHT)]
    found = read(labelme(tmp_path, *regions, shape("cat", (12, 4, 20, 20))))
    assert found.boxes[found.crowd].tolist() == [list(LEFT), list(RIGHT)]


def test_an_image_that_is_flagged_to_be_ignored_is_left_out(tmp_path, caplog):
    labelme(tmp_path, shape("cat", LEFT), flags={"__ignore__": False})
    found = read(labelme(tmp_path, shape("cat", RIGHT), name="b", flags={"__ignore__": True}))
    assert (len(found), objects(found)) == (1, [("cat", LEFT, False)])
    assert "1 of its images have the flag `ignore`, and are left out (b.json)" in caplog.text


def test_a_flagged_joint_is_hidden_and_an_ignored_region_owns_no_joint(tmp_path):
    flags = [{}, {"difficult": True}, {"flags": {"occluded": True}}, {"flags": {"ignore": False}}]
    points = [point(name, 5, 5 + i, **flag) for i, (name, flag) in enumerate(zip("abcd", flags, strict=True))]
    found = read(labelme(tmp_path, shape("__ignore__", BOTH), shape("cat", LEFT), *points), PoseSplits)
    assert objects(found) == [("cat", BOTH, True), ("cat", LEFT, False)]
    assert found.keypoints[1, :, 2].tolist() == [2, 1, 1, 2]


def test_cvat_hides_a_flagged_joint_and_does_not_count_a_flagged_skeleton(tmp_path):
    flag = '<attribute name="difficult">true</attribute>'
    joints = f'<points label="a" points="5,5"/><points label="b" points="9,9">{flag}</points>'
    skeletons = (f'<skeleton label="cat">{own}{joints}</skeleton>' for own in ("", flag))
    found = read(cvat(tmp_path, *skeletons), PoseSplits)
    assert (found.keypoints[0, :, 2].tolist(), found.crowd.tolist()) == ([2, 1], [False, True])


MASK = {"iscrowd": 1, "segmentation": {"counts": [68, 16, 1196], "size": [32, 40]}}


def test_cvats_masks_are_objects_and_other_masks_stay_crowds(tmp_path, caplog):
    painted, ignored = ({**MASK, "attributes": {"occluded": False, "ignore": flag}} for flag in (False, True))
    box = {"iscrowd": 1, "segmentation": [], "attributes": {"occluded": False}}
    found = read(coco(tmp_path, *(("cat", LEFT, more) for more in (painted, ignored, MASK, box))))
    assert found.crowd.tolist() == [False, True, True, True]
    assert "1 masks were read as objects" in caplog.text
    assert "every 'cat'" not in caplog.text


def test_a_class_that_has_only_crowds_is_named(tmp_path, caplog):
    assert read(coco(tmp_path, ("cat", LEFT, {}), ("dog", RIGHT, MASK))).crowd.tolist() == [False, True]
    assert "every 'dog' is a mask with iscrowd 1" in caplog.text
    read(coco(tmp_path, ("cat", LEFT, {"iscrowd": 1})))
    assert "all its labels are marked iscrowd" in caplog.text


@pytest.mark.parametrize("again", ["a", "./a"])
def test_two_ids_for_one_file_are_refused_if_their_labels_differ(tmp_path, again):
    records = [("cat", box, {"image_id": i}) for i, box in enumerate((LEFT, BOTH, RIGHT), 1)]
    coco(tmp_path, *records, files=("a", "b", again))
    with pytest.raises(
        InputError, match=re.escape("the images 1 and 3 both name a.png, and their labels differ")
    ):
        read(tmp_path)
    assert objects(read(tmp_path, skip_bad=True)) == [("cat", BOTH, False)]


def test_a_file_that_is_listed_twice_alike_or_once_for_each_pose_is_only_named(tmp_path, caplog):
    records = [("cat", LEFT, {"image_id": i, "keypoints": [5, 5 + i, 2]}) for i in (1, 2)]
    assert len(read(coco(tmp_path, *records, files="aa"))) == 2
    records[1] = ("cat", RIGHT, records[1][2])
    assert len(read(coco(tmp_path, *records, files="aa"), PoseSplits)) == 2
    assert caplog.text.count("the images 1 and 2 both name a.png") == 2


def test_two_frames_of_one_name_in_a_cvat_project_are_refused(tmp_path):
    cvat(tmp_path, cvat_box("cat", LEFT), '</image><image name="a.png">', cvat_box("cat", RIGHT))
    with pytest.raises(InputError, match=r"both name a\.png"):
        read(tmp_path)


def visdrone(root, rows):
    images(root / "images", ["a"])
    return write(root / "annotations/a.txt", rows).parents[1]


def test_visdrone_does_not_count_its_regions_its_others_or_a_score_of_0(tmp_path):
    rows = "2,4,8,16,1,4,0,0,\n24,6,12,22,0,0,0,0\n2,4,34,24,0,11,0,1\n2,4,8,16,0,10,1,2\n"
    found = read(visdrone(tmp_path, rows))
    assert objects(found) == [
        ("car", LEFT, False),
        ("car", RIGHT, True),
        ("car", BOTH, True),
        ("motor", LEFT, True),
    ]
    assert (len(found.classes), found.class_ids[found.labels[0]]) == (10, 4)


def test_rows_in_pixels_are_not_taken_for_yolos(tmp_path):
    write(visdrone(tmp_path, "2,4,8,16,1,4,0,0\n") / "data.yaml", "train: images\nnames: [a, b, c]")
    with pytest.raises(InputError, match="Pass --data_format visdrone"):
        read(tmp_path)
    assert objects(read(tmp_path, data_format="visdrone")) == [("car", LEFT, False)]
    with pytest.raises(InputError, match="no YOLO rows"):
        read(visdrone(tmp_path, "1,1,2,4,8,16,1,4,0\n"))
