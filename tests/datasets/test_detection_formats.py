"""The first five label formats, in the layouts and spellings that people give them."""

import os
import pickle
import re
import threading

import numpy as np
import pytest
from box_formats import (
    CLASSES,
    SCENES,
    listing,
    write,
    write_coco,
    write_lists,
    write_voc,
    write_yolo,
    write_zoo_records,
)

from stepcell.runtime.errors import InputError, RunError
from stepcell.runtime.io.mindrecord import Records, pack_once
from stepcell.runtime.samples import Source
from stepcell.trainers.detection.data import DetectionSplits
from stepcell.trainers.detection.records import pack


def read(root, val_data=None):
    data = DetectionSplits(Source(data=root, val_data=val_data))
    return {"train": listing(data.train), "val": listing(data.val)}


def find_splits(root):
    return DetectionSplits(Source(data=root)).find(root, "--data")


def edit(root, pattern, old, new):
    """Rewrite the files that match `pattern`, at least one of which must change."""
    texts = {file: file.read_text() for file in root.glob(pattern)}
    assert any(re.search(old, text) for text in texts.values())
    for file, text in texts.items():
        write(file, re.sub(old, new, text))


LAYOUTS = {
    "coco": write_coco,
    "voc": write_voc,
    "voc in its devkit": lambda root: write_voc(root / "VOCdevkit/VOC2012"),
    "voc beside its images": lambda root: write_voc(root, "{}", "{}", lists=False),
    "voc by split": lambda root: write_voc(root, "{}/annotations", "{}/images", lists=False),
    "voc by kind": lambda root: write_voc(root, "labels/{}", "images/{}", lists=False),
    "yolo": write_yolo,
    "yolo by split": lambda root: write_yolo(root, "{}/labels", "{}/images"),
    "yolo beside its images": lambda root: write_yolo(root, "{}", "{}"),
    "text lists": write_lists,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_format_reads_back_the_same(tmp_path, layout):
    LAYOUTS[layout](tmp_path)
    assert read(tmp_path) == SCENES


@pytest.mark.parametrize("layout", ["coco", "voc", "yolo"])
def test_classes_that_labels_with_names_cannot_take_are_not_dropped_in_silence(tmp_path, layout, caplog):
    LAYOUTS[layout](tmp_path)
    own = list(DetectionSplits(Source(data=tmp_path)).train.classes)
    assert list(DetectionSplits(Source(data=tmp_path), own).train.classes) == own
    assert "--classes" not in caplog.text
    assert list(DetectionSplits(Source(data=tmp_path), own[:1]).train.classes) == own
    assert f"names its {len(own)} classes itself" in caplog.text


def test_the_zoos_mindrecord_files_read_back_the_same(tmp_path):
    for split, reader in find_splits(write_zoo_records(tmp_path)).items():
        found = pickle.loads(pickle.dumps(reader()))  # as a worker gets it
        rows = list(listing(found).values())
        assert sorted(rows) == sorted(SCENES[split].values())
        for image, objects in enumerate(rows):
            for label, x, y, *_ in objects:
                assert found.pixels(image)[int(y), int(x), CLASSES.index(label)] == 255


SPELLINGS = {
    "voc: CRLF and blank lines": (write_voc, "**/*.[xt][mx][lt]", r"\n", "\r\n\r\n"),
    "voc: a byte-order mark": (write_voc, "**/*.[xt][mx][lt]", r"\A", "\ufeff"),
    "voc: a blank line before the declaration": (write_voc, "*/*.xml", r"\A", '\n<?xml version="1.0"?>'),
    "voc: tabs around values": (write_voc, "*/*.xml", r">([^<\n]+)<", r">\n\t\1\t<"),
    "voc: decimals": (write_voc, "*/*.xml", r">(\d+)</([xywh])", r">\1.0</\2"),
    "voc: exponents": (write_voc, "*/*.xml", r">(\d+)</([xy])", r">\g<1>0000e-4</\2"),
    "voc: no size": (write_voc, "*/*.xml", r"<size>.*</size>", ""),
    "voc: a stale file name": (write_voc, "*/*.xml", r"<filename>.*</f", "<filename>b.png</f"),
    "voc: parts": (write_voc, "*/*.xml", "<object>", "<object><part><name>head</name><bndbox/></part>"),
    "voc: paths in the lists": (write_voc, "*/Main/*", r"(.+)", r"JPEGImages\\\1.png"),
    "yolo: CRLF and blank lines": (write_yolo, "**/*.[ty]*", r"\n", "\r\n\r\n"),
    "yolo: a byte-order mark": (write_yolo, "**/*.[ty]*", r"\A", "\ufeff"),
    "yolo: tabs": (write_yolo, "labels/*/*", " ", "\t "),
    "yolo: exponents": (write_yolo, "labels/*/*", r"\S+", lambda match: f"{float(match[0]):.8e}"),
    "yolo: decimal commas": (write_yolo, "labels/*/*", r"\.", ","),
    "yolo: commas": (write_yolo, "labels/*/*", " ", ","),
    "yolo: commas and spaces": (write_yolo, "labels/*/*", " ", ", "),
    "yolo: semicolons": (write_yolo, "labels/*/*", " ", ";"),
    "yolo: confidences": (write_yolo, "labels/*/*", r"\n", " 0.87\n"),
    "yolo: keypoints without their shape": (write_yolo, "labels/*/*", r"\n", " 0.5 0.5 2 0 0 0\n"),
    "yolo: repeated rows": (write_yolo, "labels/*/*", r"(.+\n)", r"\1\1"),
    "yolo: other words for the splits": (write_yolo, "data.yaml", "val:", "Validation:"),
    "yolo: eval for val": (write_yolo, "data.yaml", "val:", "eval:"),
    "yolo: classes for names": (write_yolo, "data.yaml", "names:", "classes:"),
    "yolo: comments": (write_yolo, "labels/*/*", r"\A", "# checked\n"),
    "yolo: backslashes in quotes": (write_yolo, "data.yaml", r"images/(\w+)", r'"images\\\1"'),
    "yolo: a polygon": (write_yolo, "labels/val/e.txt", r" .*", " 0.1875 0.25 0.5625 0.25 0.3 0.5"),
    "yolo: numbered names": (write_yolo, "data.yaml", r" \[.*", "\n\t1: no\n\t0: cat\n\t2: road sign\nnc: 3"),
    "yolo: Roboflow's paths": (write_yolo, "data.yaml", "images/", "../images/"),
    "yolo: a stale root": (write_yolo, "data.yaml", r"\A", "path: /content/gone\ntest:\n"),
    "yolo: Windows paths": (write_yolo, "data.yaml", r"images/", r"D:\\my data\\images\\"),
    "lists: CRLF and blank lines": (write_lists, "*.txt", r"\n", "\r\n\r\n"),
    "lists: a byte-order mark": (write_lists, "*.txt", r"\A", "\ufeff"),
    "lists: tabs": (write_lists, "*.txt", r" (\d)", r"\t \1"),
    "lists: five fields": (write_lists, "*.txt", r",0(\s)", r"\1"),
    "lists: spaces after commas": (write_lists, "*.txt", ",", ", "),
    "lists: decimals and exponents": (write_lists, "*.txt", r"(\d+),", r"\g<1>0000.0e-4,"),
    "lists: quoted Windows paths": (write_lists, "*.txt", r"images/(.*png)", r'"C:\\images\\\1"'),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_spelling_reads_as_the_clean_files(tmp_path, spelling):
    writer, *change = SPELLINGS[spelling]
    edit(writer(tmp_path / "my data"), *change)
    assert read(tmp_path / "my data") == SCENES


@pytest.mark.parametrize(
    ("writer", "pattern", "old", "new", "message"),
    [
        (write_voc, "*/c.xml", "<xmax>60", "<xmax>60,5", "c.xml: <bndbox/xmax> of object 2 is '60,5'"),
        (write_voc, "*/c.xml", "</annotation>", "", "c.xml: cannot be read as XML"),
        (write_voc, "*/c.xml", r"\A", '<!DOCTYPE a [<!ENTITY e "cat">]>', "c.xml: .*DOCTYPE"),
        (write_voc, "*/c.xml", "<name>no</name>", "", "c.xml: object 1 has no <name>"),
        (write_voc, "*/Main/val.txt", "e", "gone", "val.txt, line 2: there is no gone.xml"),
        (write_yolo, "labels/val/e.txt", r"\.", ":", "e.txt, line 1: .* should be: class"),
        (write_yolo, "labels/val/e.txt", r"\A0", "3", "e.txt, line 1: class 3 is not from 0 to 2"),
        (write_yolo, "labels/val/e.txt", r" .*", " 30 24 30 16", "e.txt, line 1: 30 looks like pixels"),
        (write_yolo, "data.yaml", r"\Z", "nc: 4", "`nc` is 4, but `names` has 3"),
        (write_yolo, "data.yaml", "images/val", "gone", "data.yaml: there is no gone"),
        (write_yolo, "data.yaml", r"images/(\w+)", r"\1/images", "there is no train/images"),
        (write_yolo, "data.yaml", "images/val", "valid/images", "there is no valid/images"),
        (write_yolo, "data.yaml", r"images/(\w)\w+", r"\1/images", "there is no t/images"),
        (write_yolo, "data.yaml", "images/val", r'"D:\\data"', "backslash in double quotes"),
        (write_yolo, "labels/val/e.txt", r"\n", " 30\n", "30, is no confidence. If it is an angle"),
        (write_lists, "val.txt", "15,16,", "15;16;", "val.txt, line 2: .* should be x1,y1"),
        (write_lists, "val.txt", "32,1,0", "32,4,0", "val.txt: has class 4. They run from 1 to 3"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, writer, pattern, old, new, message):
    edit(writer(tmp_path), pattern, old, new)
    with pytest.raises(InputError, match=message):
        read(tmp_path)


def test_yolo_with_lists_of_images_or_with_bare_class_names(tmp_path):
    write(write_yolo(tmp_path) / "held.txt", "./images/val/d.png\n./images/val/e.png\n")
    edit(tmp_path, "data.yaml", "images/val", "held.txt")
    assert read(tmp_path / "data.yaml") == SCENES
    (tmp_path / "data.yaml").unlink()
    write(tmp_path / "classes.txt", "\n".join(CLASSES))
    assert read(tmp_path) == SCENES


def test_without_a_validation_split_images_are_held_out(tmp_path):
    found = read(write_voc(tmp_path, "annotations", "images", lists=False))
    assert (len(found["train"]), len(found["val"])) == (4, 1)
    assert found["train"] | found["val"] == SCENES["train"] | SCENES["val"]


def test_the_splits_may_come_in_two_formats(tmp_path):
    assert read(write_voc(tmp_path / "a") / "ImageSets/Main/train.txt", write_coco(tmp_path / "b")) == SCENES


def test_a_folder_without_labels_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no box labels"):
        read(tmp_path)


def test_a_pack_is_made_once_and_again_when_its_source_changes(tmp_path):
    edit(write_voc(tmp_path / "voc"), "*/c.xml", "<xmax>60", "<xmax>60.25")
    found, folder = find_splits(tmp_path / "voc")["train"](), tmp_path / "packs"
    np.testing.assert_array_equal(pack(found, folder, "train", 0).pixels(2), found.pixels(2))
    [file] = folder.glob("*/*.mindrecord")
    written = file.stat().st_mtime_ns
    pack(found, folder, "train", 0)
    assert file.stat().st_mtime_ns == written
    assert listing(find_splits(folder)["train"]()) == listing(found)

    os.utime(found.files[0], (0, 0))
    pack(found, folder, "train", 0)
    [second] = folder.iterdir()
    pack(found.keep(found.labels > 0), folder, "train", 0)
    [third] = folder.iterdir()
    assert len({file.parent, second, third}) == 3


def test_other_ranks_wait_for_rank_0_but_not_for_ever(tmp_path):
    def packed(rank, rows=(), **options):
        return pack_once(tmp_path, "train", "0" * 16, {"image": {"type": "bytes"}}, rows, rank, **options)

    def failing():
        yield {"image": b"x"}
        raise OSError("No space left on device")

    with pytest.raises(RunError, match="No space left"):
        packed(0, failing())
    assert not list(tmp_path.iterdir())
    with pytest.raises(RunError, match="rank 0 has packed nothing"):
        packed(1, patience=0.1)
    first = threading.Timer(0.2, packed, (0, [{"image": b"\0x\0"}]))
    first.start()
    assert Records(packed(1)).read(0, "image") == b"\0x\0"
    first.join()


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (write_coco, "annotations/instances_train2017.json"),
        (write_coco, "annotations/instances_val2017.json"),
        (lambda root: write_coco(root, "{}/_annotations.coco.json", "{}"), "train/_annotations.coco.json"),
        (write_lists, "train.txt"),
        (write_lists, "classes.txt"),
    ],
)
@pytest.mark.parametrize("content", [b"", b"\xff\xfe{\0"])
def test_an_emptied_or_garbled_label_file_is_named_and_not_passed_over(tmp_path, make, name, content):
    (make(tmp_path) / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        read(tmp_path)


def test_damaged_mindrecord_files_are_named(tmp_path):
    (write_zoo_records(tmp_path) / "FasterRcnn.mindrecord1").unlink()
    (tmp_path / "FasterRcnn_eval.mindrecord.db").unlink()
    for split, message in (("train", "lacks a shard"), ("val", "its index")):
        with pytest.raises(InputError, match=message):
            find_splits(tmp_path)[split]()


def test_bccd_has_its_published_counts_less_two_boxes_of_no_area(data):
    splits = {name: reader() for name, reader in find_splits(data / "BCCD").items()}
    assert {name: len(found) for name, found in splits.items()} == {
        "train": 205,
        "val": 87,
        "trainval": 292,
        "test": 72,
    }
    halves = (splits["trainval"], splits["test"])
    assert sum(len(found.boxes) for found in halves) == 4888 - 2
    dropped = [file[-9:-4] for found in halves for files in found.dropped.values() for file in files]
    assert sorted(dropped) == ["00338", "00343"]
