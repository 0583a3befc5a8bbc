"""`convert`, from the command line."""

import json
import shutil
from contextlib import suppress

import label_sets
import pytest
import yaml
from box_formats import SCENES, listing, write, write_voc
from pycocotools.coco import COCO

from stepcell.cli import main
from stepcell.datasets.labels.writing import write_labels
from stepcell.runtime.errors import InputError
from stepcell.runtime.io import files
from stepcell.runtime.samples import Source
from stepcell.trainers.detection.data import DetectionSplits


def convert(task, data, form, out):
    return main([task, "convert", "--data", str(data), "--format", form, "--out", str(out)])


def test_boxes_survive_every_format(tmp_path, caplog):
    data = write_voc(tmp_path / "source")
    write(data / "ImageSets/Main/trainval.txt", "\n".join(SCENES["train"] | SCENES["val"]))
    for form in ("yolo", "voc", "coco"):
        assert convert("detection", data, form, tmp_path / form) == 0
        data = tmp_path / form
        found = DetectionSplits(Source(data=data))
        assert {name: listing(split) for name, split in found.everything().items()} == SCENES
    assert "WARNING" not in caplog.text
    official = COCO(data / "annotations/instances_val.json")
    assert [item["bbox"] for item in official.anns.values()] == [
        [20, 8, 40, 40],
        [5, 40, 20, 20],
        [15, 16, 30, 16],
    ]


def test_a_converted_set_is_accounted_for_like_any_other(tmp_path, caplog):
    convert("detection", write_voc(tmp_path / "source"), "yolo", tmp_path / "out")
    (tmp_path / "out/images/train/c.png").unlink()
    assert len(DetectionSplits(Source(data=tmp_path / "out")).train) == 2
    assert "1 label file has no image (labels/train/c.txt)" in caplog.text


def cut_off(source, form, out, monkeypatch):
    """`convert`, up to its last file."""
    replacing = files.replacing

    def until_the_last(path):
        if path.name == last.name:
            raise KeyboardInterrupt
        return replacing(path)

    [last, *_] = write_labels(DetectionSplits(Source(data=source)).everything(), out.with_name("whole"), form)
    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(files, "replacing", until_the_last)
        convert("detection", source, form, out)


@pytest.mark.parametrize("form", ["coco", "yolo", "voc"])
def test_a_set_that_was_cut_off_is_refused_until_it_is_converted_again(form, tmp_path, monkeypatch):
    out = tmp_path / "out"
    source = write_voc(tmp_path / "source")
    cut_off(source, form, out, monkeypatch)
    for data in (out, *(path for path in out.iterdir() if path.is_dir())):
        with pytest.raises(InputError, match="incomplete"):
            DetectionSplits(Source(data=data)).everything()
    assert convert("detection", write_voc(out / "unrelated"), form, tmp_path / "other") == 0
    shutil.rmtree(out / "unrelated")
    assert convert("detection", source, form, out) == 0
    assert {
        name: listing(split) for name, split in DetectionSplits(Source(data=out)).everything().items()
    } == SCENES


def test_labels_that_were_fixed_in_the_output_are_kept(tmp_path, capsys):
    source, out = write_voc(tmp_path / "source"), tmp_path / "out"
    assert convert("detection", source, "yolo", out) == convert("detection", source, "yolo", out) == 0
    fixed = write(out / "labels/val/e.txt", "1 0.5 0.5 1 1")
    assert convert("detection", source, "yolo", out) == 2
    assert "e.txt" in capsys.readouterr().err
    assert fixed.read_text() == "1 0.5 0.5 1 1"


def test_joints_keep_their_names_and_sides(tmp_path):
    label_sets.deeplabcut(tmp_path / "source", label_sets.random_set(0, label_sets.JOINTS), label_sets.JOINTS)
    assert convert("pose", tmp_path / "source", "yolo", tmp_path / "yolo") == 0
    assert yaml.safe_load((tmp_path / "yolo/data.yaml").read_text())["flip_idx"] == [0, 2, 1, 3]
    assert convert("pose", tmp_path / "yolo", "coco", tmp_path / "coco") == 0
    document = json.loads((tmp_path / "coco/annotations/person_keypoints_train.json").read_text())
    assert document["categories"][0]["keypoints"] == label_sets.JOINTS


@pytest.mark.parametrize(
    ("task", "message"), [("pose", "give coco or yolo"), ("face", "only detection and pose")]
)
def test_what_cannot_be_converted_is_refused(tmp_path, task, message, capsys):
    assert convert(task, tmp_path, "voc", tmp_path / "out") == 2
    assert message in capsys.readouterr().err
