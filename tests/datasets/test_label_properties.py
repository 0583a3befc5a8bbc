"""What holds for every label format: it reads back, survives strays, and fails clearly when damaged."""

import json
import logging
import re
import tempfile
from contextlib import suppress
from pathlib import Path

import attrs
import label_sets
import numpy as np
import pytest
from box_formats import write
from hypothesis import given, settings
from hypothesis import strategies as st
from label_sets import JOINTS, SIZE, contents, images, random_set

from stepcell.datasets.labels.annotations import collect
from stepcell.datasets.labels.reading import FORMATS
from stepcell.datasets.labels.writing import write_labels
from stepcell.datasets.pose.files import PoseSplits
from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import Source
from stepcell.trainers.detection.data import DetectionSplits

LIMBS = [
    f"{side}_{part}"
    for side, part in zip(
        ["right"] * 3 + ["left"] * 3, ["ankle", "knee", "hip", "hip", "knee", "ankle"], strict=True
    )
]
ARMS = [name.replace("ankle", "wrist").replace("knee", "elbow").replace("hip", "shoulder") for name in LIMBS]
# format, and its joints if it is read for pose
KINDS = {
    **{name: (name, ()) for name, row in FORMATS.items() if row.boxes},
    **{
        f"{name} pose": (name, JOINTS)
        for name in ("coco", "yolo", "labelme", "cvat", "labelstudio", "deeplabcut")
    },
    "mpii": ("mpii", [*LIMBS, "pelvis", "thorax", "upper_neck", "head_top", *ARMS]),
    "lsp": ("lsp", [*LIMBS, *ARMS, "neck", "head_top"]),
}
quick = settings(max_examples=4, deadline=None, derandomize=True, database=None)


def save(root, kind, seed):
    name, joints = KINDS[kind]
    writer = getattr(label_sets, {"list": "text_list", "csv": "box_csv"}.get(name, name))
    data = random_set(seed, joints)
    writer(root, data, joints) if joints else writer(root, data)
    return data


def splits(root, kind):
    return (PoseSplits if KINDS[kind][1] else DetectionSplits)(Source(data=root))


def read(root, kind):
    data = splits(root, kind)
    return {"train": contents(data.train), "val": contents(data.val)}


def poses(data):
    found = (item[5] for scenes in data.values() for own in scenes.values() for item in own)
    return sorted(sorted(pose.items()) for pose in found)


@pytest.mark.parametrize("kind", KINDS)
@quick
@given(seed=st.integers(0, 2**32))
def test_a_random_set_reads_back(kind, seed):
    with tempfile.TemporaryDirectory() as folder:
        data, found = save(Path(folder), kind, seed), read(Path(folder), kind)
    for scenes in data.values():
        for own in scenes.values():
            own[:] = (
                [("face", *item[1:]) for item in own]
                if kind == "wider"
                else own[: 1 if kind == "lsp" else None]
            )
            if kind == "visdrone":
                own[:] = [(label_sets.VISDRONE[item[0]], *item[1:]) for item in own]
    if kind in ("deeplabcut pose", "mpii", "lsp"):  # they have no boxes, classes or splits
        assert poses(found) == poses(data)
    else:
        assert found == data


@pytest.mark.parametrize(
    ("kind", "form"),
    [("cvat", "coco"), ("coco", "yolo"), ("csv", "voc"), ("yolo pose", "coco"), ("cvat pose", "yolo")],
)
@quick
@given(seed=st.integers(0, 2**32))
def test_what_is_written_reads_back(kind, form, seed):
    with tempfile.TemporaryDirectory() as folder:
        data = save(source := Path(folder, "source"), kind, seed)
        write_labels(splits(source, kind).everything(), Path(folder, "out"), form)
        assert read(Path(folder, "out"), kind) == data


def written_pose(root, form, keypoints, skeleton=()):
    """The label files of one object with three joints, in a picture of 40x32."""
    images(root, ["a"])
    labels = {
        "owners": [0],
        "boxes": [[10, 8, 30, 24]],
        "labels": [0],
        "keypoints": np.array([keypoints], float),
    }
    found = collect(root, files=[str(root / "a.png")], sizes=[SIZE], classes=["cat"], **labels)
    found = attrs.evolve(found, joints=tuple(JOINTS[:3]), skeleton=skeleton)
    return write_labels({"train": found}, root / "out", form)


def test_a_coco_skeleton_counts_its_joints_from_1(tmp_path):
    [file] = written_pose(tmp_path, "coco", [[12, 10, 2]] * 3, skeleton=((0, 1), (0, 2)))
    [category] = json.loads(file.read_text())["categories"]
    assert (category["keypoints"], category["skeleton"]) == (JOINTS[:3], [[1, 2], [1, 3]])


def test_yolo_gets_no_joint_outside_the_image(tmp_path):
    _, file = written_pose(tmp_path, "yolo", [[10, 16, 1], [-2, 16, 2], [10, 33, 2]])
    assert file.read_text() == "0 0.5 0.5 0.5 0.5 0.25 0.5 1 0 0 0 0 0 0\n"


STRAYS = {
    "notes.txt": "to do: label the rest\n",
    "stray.txt": "0 0.5 0.5 0.2 0.2\n",
    "stray.json": '{"accuracy": 0.5}',
    "stray.xml": "<project><name>a</name></project>",
    "stray.csv": "epoch,loss\n1,0.5\n",
    "stray.yaml": "nc: 3\nbackbone: []\n",
    "stray.mat": "",
    "stray.png": None,
    "old/stray.png": None,
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_stray_changes_nothing_and_is_named(tmp_path, caplog, kind):
    save(tmp_path, kind, 0)
    caplog.set_level(logging.WARNING)
    clean = read(tmp_path, kind)
    assert not caplog.text
    folders, rng = [tmp_path, *sorted(p for p in tmp_path.rglob("*") if p.is_dir())], np.random.default_rng(0)
    for name, text in STRAYS.items():
        for place in rng.permutation(len(folders))[:2]:
            file = folders[place] / name
            images(file.parent, ["stray"]) if text is None else write(file, text)
            caplog.clear()
            found = read(tmp_path, kind)
            if KINDS[kind][0] == "yolo" and found != clean:  # an image without labels is a background
                assert [scenes.pop("stray") for scenes in found.values() if "stray" in scenes] == [[]]
            else:
                assert file.name in caplog.text, file
            assert found == clean, file
            file.unlink()


JUNK = [
    b"",
    b"-1",
    b"1e999",
    b"nan",
    b"null",
    b"[]",
    b"{}",
    b'"',
    b"\0",
    b"\xff",
    b"\n",
    b",",
    b"<",
    b"9" * 400,
    b"..",
    b"[[1]]",
]


def damaged(content, rng):
    tokens = re.findall(rb'"[^"\n]*"|[\w.-]+|.', content, re.S)
    for _ in range(rng.integers(1, 3)):
        place, other = rng.integers(len(tokens), size=2)
        tokens[place] = tokens[other] if rng.random() < 0.3 else JUNK[rng.integers(len(JUNK))]
    return b"".join(tokens[: None if rng.random() < 0.9 else place])


def fuzz(root, kind, rounds):
    """How many damaged copies are refused."""
    save(root, kind, 1)
    files = sorted(f for f in root.rglob("*.*") if f.is_file() and f.suffix != ".png" and f.stat().st_size)
    rng, passed = np.random.default_rng(0), 0
    for _ in range(rounds):
        file = files[rng.integers(len(files))]
        whole = file.read_bytes()
        file.write_bytes(damaged(whole, rng))
        with suppress(InputError):
            for reader in splits(root, kind).find(root, "--data").values():
                found = reader()
                assert np.isfinite(found.boxes).all() and np.isfinite(found.keypoints).all()
            passed += 1
        file.write_bytes(whole)
    return rounds - passed


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_is_read_or_refused_in_a_sentence(tmp_path, kind):
    assert fuzz(tmp_path, kind, 40) > 5
