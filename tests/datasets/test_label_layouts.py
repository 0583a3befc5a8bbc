"""Label sets with something beside them, missing from them, or spelled as another system does."""

import json
import unicodedata
from urllib.parse import quote, quote_plus

import label_sets
import numpy as np
import pytest
import scipy.io
from box_formats import (
    CLASSES,
    SCENES,
    coco_document,
    listing,
    write,
    write_coco,
    write_voc,
    write_yolo,
)

from stepcell.datasets.pose.files import PoseSplits
from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import Source
from stepcell.trainers.detection.data import DetectionSplits


def read(root, **flags):
    data = DetectionSplits(Source(data=root, **flags))
    return {"train": listing(data.train), "val": listing(data.val)}


def replace(root, pattern, old, new, encoding="utf-8"):
    for file in root.glob(pattern):
        file.write_bytes(file.read_text().replace(old, new).encode(encoding))


def test_a_coco_file_for_scoring_does_not_hide_the_yolo_set(tmp_path, caplog):
    write(write_yolo(tmp_path) / "annotations/instances_val.json", json.dumps(coco_document("val")))
    assert read(tmp_path) == SCENES
    assert "read as yolo, though it could be coco" in caplog.text


def test_a_few_labels_in_one_format_do_not_hide_many_in_another(tmp_path):
    data = label_sets.random_set(0)
    label_sets.yolo(tmp_path, data)
    label_sets.images(tmp_path / "images/train", ["x", "y"])
    for name in "xy":
        write(tmp_path / f"labels/train/{name}.txt", "")
    images = [{"id": i, "file_name": f"{name}.png"} for i, name in enumerate("xy")]
    for split, image in zip(("train", "val"), images, strict=True):
        document = {"images": [image], "annotations": [], "categories": []}
        write(tmp_path / f"sample_{split}.json", json.dumps(document))
    with pytest.raises(InputError, match=r"images with label files were left.*--data_format"):
        read(tmp_path)
    assert read(tmp_path, data_format="yolo")["val"].keys() == data["val"].keys()


@pytest.mark.parametrize("writer", ["yolo", "labelme", "voc"])
def test_label_files_without_their_images_are_named(tmp_path, writer, caplog):
    data = label_sets.random_set(0)
    data["train"] |= {"gone": data["train"]["t1"]}
    getattr(label_sets, writer)(tmp_path, data)
    next(tmp_path.rglob("gone.png")).unlink()
    del data["train"]["gone"]
    found = DetectionSplits(Source(data=tmp_path)).train
    assert label_sets.contents(found) == data["train"]
    assert "1 label file has no image" in caplog.text
    assert "gone." in caplog.text


def test_labels_whose_images_are_mostly_missing_are_refused(tmp_path):
    write_voc(tmp_path)
    for name in "bc":
        (tmp_path / f"JPEGImages/{name}.png").unlink()
    with pytest.raises(InputError, match="2 of its 3 images are not under"):
        read(tmp_path)


def test_a_copy_of_the_classes_among_the_labels_is_named_only_if_it_differs(tmp_path, caplog):
    copy = write(write_yolo(tmp_path) / "labels/train/classes.txt", "\n".join(CLASSES))
    assert (read(tmp_path), caplog.text) == (SCENES, "")
    write(copy, "\n".join(CLASSES[::-1]))
    assert read(tmp_path) == SCENES
    assert "1 .txt file was not read (labels/train/classes.txt)" in caplog.text


def test_yolo_without_names_or_settings_numbers_its_classes(tmp_path):
    replace(write_yolo(tmp_path / "a"), "data.yaml", "names: [cat, no, road sign]", "nc: 3")
    (write_yolo(tmp_path / "b", "", "") / "data.yaml").unlink()
    numbered = {
        name: [(str(CLASSES.index(label)), *box) for label, *box in own]
        for name, own in (SCENES["train"] | SCENES["val"]).items()
    }
    for found in (read(tmp_path / "a"), read(tmp_path / "b")):
        assert found["train"] | found["val"] == numbered


@pytest.mark.parametrize(
    ("row", "doubt"),
    [("0 0.1 0.1 0.6 0.7", "reach well beyond their image"), ("0 0.5 0.4 0.2 0.2 0.9 1", "a track")],
)
def test_yolo_rows_that_fit_another_meaning_are_doubted(tmp_path, row, doubt, caplog):
    for file in write_yolo(tmp_path).glob("labels/*/*"):
        write(file, row)
    read(tmp_path)
    assert doubt in caplog.text


def test_voc_tells_equal_names_apart_by_their_folders(tmp_path):
    write_voc(tmp_path, "Annotations/{}", "JPEGImages/{}", lists=False)
    for folder, suffix in (("Annotations", "xml"), ("JPEGImages", "png")):
        (tmp_path / f"{folder}/val/d.{suffix}").rename(tmp_path / f"{folder}/val/c.{suffix}")
    write(tmp_path / "ImageSets/Main/train.txt", "train/c")
    write(tmp_path / "ImageSets/Main/val.txt", "val/c")
    data = DetectionSplits(Source(data=tmp_path))
    assert listing(data.val) == {"c": SCENES["val"]["d"]}
    assert data.val.files.tolist() == [str(tmp_path / "JPEGImages/val/c.png")]


def test_voc_with_a_list_for_each_class(tmp_path):
    write_voc(tmp_path, lists=False)
    for split, scenes in SCENES.items():
        for label in CLASSES:
            flags = [f"{n} {1 if any(o[0] == label for o in own) else -1:2d}" for n, own in scenes.items()]
            write(tmp_path / f"ImageSets/Main/{label}_{split}.txt", "\n".join(flags))
    assert read(tmp_path) == SCENES


@pytest.mark.parametrize("encoding", ["GBK", "Shift_JIS", "Big5", "UTF-16"])
def test_voc_in_the_encoding_that_it_declares(tmp_path, encoding):
    replace(write_voc(tmp_path), "*/*.xml", "cat", "山")
    replace(
        tmp_path,
        "*/*.xml",
        "<annotation>",
        f'<?xml version="1.0" encoding="{encoding}"?><annotation>',
        encoding,
    )
    assert read(tmp_path)["val"]["e"] == [("山", 15, 16, 45, 32)]


def test_reversed_corners_are_turned_round_and_named(tmp_path, caplog):
    replace(write_voc(tmp_path), "*/e.xml", "<xmin>15", "<xmin>45")
    replace(tmp_path, "*/e.xml", "<xmax>45", "<xmax>15")
    assert read(tmp_path) == SCENES
    assert "1 of its 3 boxes have reversed corners" in caplog.text


@pytest.mark.parametrize("spell", [quote, quote_plus, str, str.upper, "https://host/{}?token=1".format])
def test_coco_finds_a_name_however_it_is_spelled(tmp_path, spell):
    stored = unicodedata.normalize("NFD", "é 1")
    (write_coco(tmp_path) / "val2017/e.png").rename(tmp_path / f"val2017/{stored}.png")
    replace(tmp_path, "*/*val*.json", "e.png", spell("é 1.png"))
    assert read(tmp_path)["val"][stored] == SCENES["val"]["e"]


def test_a_rotated_coco_box_is_called_so(tmp_path):
    replace(write_coco(tmp_path), "*/*.json", '], "area"', ', 30], "area"')
    with pytest.raises(InputError, match="angle of a rotated box"):
        read(tmp_path)


def cvat_boxes(root, body, images):
    label_sets.images(root / "images", images)
    write(root / "annotations.xml", f"<annotations><version>1.1</version>{body}</annotations>")
    [found] = DetectionSplits(Source(data=root)).everything().values()
    return {name: [row[1:5] for row in rows] for name, rows in label_sets.contents(found).items()}


def test_a_cvat_track_has_no_box_while_it_is_outside(tmp_path):
    boxes = "".join(
        f'<box frame="{frame}" outside="{outside}" xtl="{frame}" ytl="2" xbr="20" ybr="12"/>'
        for frame, outside in enumerate([0, 1, 0])
    )
    names = [f"frame_00000{frame}" for frame in range(3)]
    found = cvat_boxes(tmp_path, f'<track id="0" label="cat">{boxes}</track>', names)
    assert [found[name] for name in names] == [[(0, 2, 20, 12)], [], [(2, 2, 20, 12)]]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ('box xtl="10" ytl="12" xbr="30" ybr="20" rotation="90"', (16, 6, 24, 26)),
        # Its cosine is 0.8 and its sine 0.6, so it is 16 + 4.8 wide and 12 + 6.4 high.
        ('box xtl="10" ytl="12" xbr="30" ybr="20" rotation="36.8699"', (9.6, 6.8, 30.4, 25.2)),
        ('ellipse cx="20" cy="16" rx="10" ry="4" rotation="270"', (16, 6, 24, 26)),
    ],
)
def test_a_rotated_cvat_shape_gives_its_extent(tmp_path, shape, expected):
    image = f'<image name="a.png" width="40" height="32"><{shape} label="cat"/></image>'
    assert cvat_boxes(tmp_path, image, ["a"]) == {"a": [expected]}


def test_a_labelme_circle_is_its_centre_and_a_point_of_its_rim(tmp_path):
    label_sets.images(tmp_path, ["a"])
    circle = {"label": "ball", "shape_type": "circle", "points": [[20, 16], [23, 12]]}
    write(tmp_path / "a.json", json.dumps({"imagePath": "a.png", "shapes": [circle]}))
    [found] = DetectionSplits(Source(data=tmp_path)).everything().values()
    assert found.boxes.tolist() == [[15, 11, 25, 21]]


def test_mpii_marks_a_hidden_joint_by_a_number_or_a_character(tmp_path):
    label_sets.images(tmp_path / "images", ["a"])
    flags = [1, 0, "1", "0", False, np.zeros((0, 0))]  # The head and the neck have none.
    points = [{"id": i, "x": 5 + i, "y": 9 + i, "is_visible": flag} for i, flag in enumerate(flags)]
    person = {"annopoints": {"point": label_sets.structs(points)}}
    entry = {"image": {"name": "a.png"}, "annorect": label_sets.structs([person])}
    scipy.io.savemat(tmp_path / "mpii.mat", {"RELEASE": {"annolist": label_sets.structs([entry])}})
    [found] = PoseSplits(Source(data=tmp_path)).everything().values()
    assert found.keypoints[0, :, 2].tolist() == [2, 1, 2, 1, 1, 2, *[0] * 10]


def test_yolos_flip_idx_is_kept(tmp_path):
    label_sets.yolo(tmp_path, label_sets.random_set(0, "abc"), list("abc"))
    replace(tmp_path, "data.yaml", "kpt_shape", "flip_idx: [2, 1, 0]\nkpt_shape")
    assert PoseSplits(Source(data=tmp_path)).train.mirror == (2, 1, 0)


def test_a_lone_label_file_that_is_empty_is_called_so(tmp_path):
    write(tmp_path / "labels.json", "")
    with pytest.raises(InputError, match=r"Empty: labels\.json"):
        read(tmp_path)


def test_a_class_without_a_name_is_named_and_a_size_that_is_none_is_measured(tmp_path, caplog):
    replace(write_coco(tmp_path), "*/*.json", '"cat"', '""')
    replace(tmp_path, "*/*.json", '"width": 80', '"width": Infinity')
    assert DetectionSplits(Source(data=tmp_path)).val.size(0) == (80, 64)
    assert "the class '' has no name" in caplog.text


def test_lsp_as_published_has_the_joints_of_its_coco_copy(data):
    published, copy = (
        PoseSplits(Source(data=data / "LSP", data_format=form)).val for form in ("lsp", "coco")
    )
    assert published.files.tolist() == copy.files.tolist()
    labelled = copy.keypoints[..., 2] > 0
    np.testing.assert_array_equal(published.keypoints[..., 2], copy.keypoints[..., 2])
    np.testing.assert_allclose(published.keypoints[labelled], copy.keypoints[labelled], atol=0.01)
