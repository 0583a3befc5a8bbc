"""The loop that writes predictions: names, the user's own files, resuming, and progress."""

import copy
import json
import subprocess
import sys

import attrs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from stored_models import STORED, altered_model, stored_model

import stepcell
from stepcell.datasets.imaging.outputs import distinct_names, without_suffix
from stepcell.trainers.prediction import delivery


def model(task, **settings):
    predictor = copy.copy(stored_model(task))
    predictor.config = attrs.evolve(predictor.config, **settings)
    predictor.batch_size = predictor.config.batch_size
    return predictor


def save(folder, *names, seed=0):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(seed + number).integers(0, 256, (12, 16, 3), np.uint8)
        Image.fromarray(pixels).save(folder / name)


def contents(folder):
    files = [file for file in folder.rglob("*") if file.is_file() and not file.name.startswith(".stepcell")]
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.from_regex(r"(a\.png/)?[aA](-2)?(\.(png|PNG|jpg)){1,3}", fullmatch=True), unique=True))
def test_no_two_inputs_share_an_output(names):
    found = distinct_names(names, [without_suffix(name) for name in names], [".png"] * len(names))
    folders = {name.rpartition("/")[0] for name in names}
    assert len({name.lower() for name in found} - folders) == len(names)


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("denoising", ["a.jpg-2.png", "a.jpg.png", "a.png", "b.png", "sub/c.png"]),
        ("pose", ["a.jpg", "a.jpg.png.jpg", "a.png.jpg", "b.jpg", "sub/c.jpg"]),
        ("detection", ["a.jpg", "a.jpg.png.jpg", "a.png.jpg", "b.jpg", "sub/c.jpg"]),
    ],
)
def test_pictures_are_named_after_their_inputs(task, expected, tmp_path):
    save(tmp_path / "in", "a.jpg", "a.jpg.png", "a.png", "b.jpg", "sub/c.bmp")
    predictor = model(task)
    written = predictor.predict(tmp_path / "in", tmp_path / "out")[-len(expected) :]
    assert [
        file.relative_to(tmp_path / "out" / ("" if task == "denoising" else "pictures")).as_posix()
        for file in written
    ] == expected


@pytest.mark.parametrize(
    ("task", "name"),
    [
        ("denoising", "a.png"),
        ("editing", "a.png"),
        ("pose", "pictures/a.jpg"),
        ("face", "faces.json"),
        ("detection", "detections.json"),
    ],
)
def test_only_its_own_files_are_replaced(task, name, tmp_path):
    save(tmp_path, "a.png", "best/mine.png")
    predictor, out = model(task), tmp_path / "best"
    first = predictor.predict(tmp_path, out)
    before = contents(tmp_path)
    assert predictor.predict(tmp_path, out) == first
    assert contents(tmp_path) == before

    (out / name).write_bytes(before["a.png"])
    before = contents(tmp_path)
    with pytest.raises(stepcell.InputError, match=f"{name}: would be overwritten"):
        predictor.predict(tmp_path, out)
    assert contents(tmp_path) == before


def test_an_input_is_not_replaced_even_if_it_was_an_output(tmp_path):
    save(tmp_path / "in", "a.png")
    [first] = model("denoising").predict(tmp_path / "in", tmp_path / "out")
    with pytest.raises(stepcell.InputError, match="would be overwritten"):
        model("denoising").predict(first, tmp_path / "out")


@pytest.mark.parametrize("task", ["editing", "detection"])
def test_a_job_that_failed_resumes_to_the_same_files(task, tmp_path, monkeypatch):
    source, out, events = tmp_path / "in", tmp_path / "out", []
    save(source, *(f"{name}.png" for name in "abcde"))
    model(task, batch_size=1).predict(source, tmp_path / "whole")
    write = delivery.write_picture

    def failing(path, *more):
        write(path, *more)
        if not any(stem in path.name for stem in ("a.", "b.")):
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(stepcell.RunError, match="No space"):
        patch.setattr(delivery, "write_picture", failing)
        model(task, batch_size=1).predict(source, out)
    assert len(contents(out)) == 2

    def run_again(**settings):
        events.clear()
        predictor = model(task, batch_size=1, resume=True, **settings)
        predictor.listener = events.append
        predictor.predict(source, out)
        return [(event.done, event.total) for event in events]

    assert run_again() == [(1, 3), (2, 3), (3, 3)]
    assert contents(out) == contents(tmp_path / "whole")
    assert run_again() == []
    save(source, "b.png", seed=9)
    next(out.rglob("c.*g")).unlink()
    assert len(run_again()) == 2
    assert len(run_again(**{"tile": 64} if task == "editing" else {"nms_iou": 0.1})) == 5


def retrained(task):
    def write(path, version):
        def shifted(weights):
            return {name: array + 0.02 * version * name.endswith("bias") for name, array in weights.items()}

        altered_model(task, path, shifted)

    return write


def write_boxes(path, version):
    box = {"file_name": "a.png", "image_id": 1, "bbox": [1, 1, 8 + version, 8], "score": 0.9}
    path.write_text(json.dumps([box | {"category_id": stored_model("pose").facts["class_ids"][0]}]))


@pytest.mark.parametrize(
    ("task", "setting", "name", "write"),
    [
        ("editing", "weights", "best.safetensors", retrained("editing")),
        ("face", "gallery", "known", lambda path, version: save(path, "Ann/1.png", seed=5 * version)),
        ("pose", "boxes", "boxes.json", write_boxes),
        ("pose", "detector", "best.safetensors", retrained("detection")),
    ],
    ids=["weights", "gallery", "boxes", "detector"],
)
def test_resuming_starts_anew_when_a_named_file_has_changed(task, setting, name, write, tmp_path):
    save(tmp_path / "in", "a.png")
    settings = {"weights": STORED / task / "model.safetensors", setting: str(tmp_path / name)}
    if setting == "detector":
        settings |= {"detector_classes": list(stored_model("detection").classes), "box_threshold": 1e-3}
    weights = settings.pop("weights")

    def run(out):
        predictor, events = stepcell.load(weights, resume=True, **settings), []
        predictor.listener = events.append
        predictor.predict(tmp_path / "in", tmp_path / out)
        return len(events), contents(tmp_path / out)

    write(tmp_path / name, 0)
    _, earlier = run("out")
    assert run("out") == (0, earlier)
    write(tmp_path / name, 1)
    assert run("out") == run("afresh") != (1, earlier)


@pytest.mark.parametrize(
    ("names", "ids"), [(["000139.png", "000285.png"], [139, 285]), (["a/7.png", "b/7.png"], [1, 2])]
)
def test_images_are_numbered_as_in_coco_where_their_names_allow(names, ids, tmp_path):
    save(tmp_path / "in", *names)
    keypoints, *_ = model("pose").predict(tmp_path / "in", tmp_path / "out")
    rows = json.loads(keypoints.read_text())
    assert {row["file_name"]: row["image_id"] for row in rows} == dict(zip(names, ids, strict=True))


def test_a_gallerys_top_folders_name_the_people(tmp_path):
    names = ["Ann/2019/summer/1.png", "Bob/1.png", "Cem.png"]
    save(tmp_path, *names)
    predictor = stepcell.load(STORED / "face/model.safetensors", gallery=str(tmp_path), threshold=0.5)
    found = [faces.records()[0]["identity"] for faces in predictor([tmp_path / name for name in names])]
    assert found == ["Ann", "Bob", "Cem"]


def test_a_signal_leaves_no_part_of_a_file(tmp_path):
    program = """
from stepcell.runtime.process import signals
signals.watch()
import os, pathlib, time
from stepcell.runtime.io.written import OutputFolder
with OutputFolder(pathlib.Path("out")).writing("a.mp4") as partial:
    partial.write_text("half")
    os.kill(os.getpid(), 15)
    time.sleep(60)
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 128 + 15
    assert list((tmp_path / "out").iterdir()) == []


def test_each_embedding_belongs_to_its_record(tmp_path):
    save(tmp_path / "in", *(f"{number}.png" for number in range(7)))
    predictor = model("face")
    embeddings, records = predictor.predict(tmp_path / "in", tmp_path / "out")
    files = [tmp_path / "in" / record["file"] for record in json.loads(records.read_text())]
    np.testing.assert_allclose(
        np.load(embeddings), [predictor(file).embeddings[0] for file in files], atol=1e-5
    )


def test_a_stack_of_12_bit_pages_stays_one(tmp_path):
    stack = np.random.default_rng(0).integers(0, 4096, (5, 8, 10), np.uint16)
    tifffile.imwrite(tmp_path / "cells.tif", stack)
    predictor = model("denoising", bit_depth=12)
    [written] = predictor.predict(tmp_path / "cells.tif", tmp_path / "out")
    expected = np.clip(predictor(list(stack / 4095)), 0, 1) * 4095
    np.testing.assert_allclose(tifffile.imread(written), expected, atol=0.51)
