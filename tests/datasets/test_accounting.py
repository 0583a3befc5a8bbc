import logging
from pathlib import Path

import numpy as np
import pytest
from distinct import distinct
from PIL import Image

from stepcell.datasets.accounting import Account, choose_format, set_aside, used
from stepcell.datasets.denoising.clean_images import CleanImages
from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import Source


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".png"):
            Image.fromarray(np.zeros((8, 8), np.uint8)).save(root / name)
            distinct(root / name)
        else:
            (root / name).write_text("x")
    return [root / name for name in names]


def account_of(files, aside=()):
    account = Account()
    with account.recording():
        used(files)
        set_aside(aside)
    return account


def warnings_in(caplog):
    return [
        record.getMessage().partition(": ")[2] for record in caplog.records if record.levelno > logging.INFO
    ]


def test_what_is_left_is_named_by_kind(tmp_path, caplog):
    read = touch(tmp_path, "images/1.png", "images/2.png", "labels/1.txt", "train.txt")
    touch(tmp_path, "labels/7.txt", "labels/8.txt", "valid.txt", "images/3.png", "images/4.cr2")
    account_of(read).report(tmp_path, "--data", strict=True)
    assert warnings_in(caplog) == [
        "2 label files have no image (labels/7.txt, labels/8.txt).",
        "1 image was not used (images/3.png).",
        "1 .cr2 file was not read (images/4.cr2).",
        "1 .txt file was not read (valid.txt).",
    ]


def test_litter_links_and_what_is_set_aside_make_no_noise(tmp_path, monkeypatch):
    touch(
        tmp_path, "set/a/1.png", "set/README.roboflow.txt", "set/a/Thumbs.db", "set/a/._1.png", "set/LICENSE"
    )
    touch(
        tmp_path, "set/__MACOSX/2.png", "set/other/3.png", "set/other.json", "set/train.cache", "set/all.zip"
    )
    (tmp_path / "set/a/back").symlink_to(tmp_path / "set")
    (tmp_path / "link").symlink_to(tmp_path / "set/a")
    monkeypatch.chdir(tmp_path)
    assert account_of(["link/1.png"], ["set/other", tmp_path / "set/other.json"]).unused(Path("set")) == []
    assert len(account_of([]).unused(Path("set"))) == 3


@pytest.mark.parametrize(
    ("left", "doubt"),
    [
        (["b/1.png", "b/1.xml", "b/2.png", "b/2.xml"], "2 images with label files"),
        (["train/1.png", "train/2.png"], "nothing in train"),
    ],
)
def test_it_stops_where_the_rest_looks_more_like_the_data(tmp_path, left, doubt):
    account = account_of(touch(tmp_path, "a/0.png"))
    touch(tmp_path, "a/5.png", "a/6.png", "a/7.png")
    account.report(tmp_path, "--data", strict=True)  # a set that is part labelled
    touch(tmp_path, *left)
    account.report(tmp_path, "--data")
    with pytest.raises(InputError, match=doubt):
        account.report(tmp_path, "--data", strict=True)


def test_a_spare_split_is_quiet_and_a_stray_is_not(tmp_path, caplog):
    touch(tmp_path, "set/train/1.png", "set/val/2.png", "set/test/3.png", "set/test/3.txt", "other/4.png")
    assert len(CleanImages(Source(data=tmp_path / "set")).train) == 1
    assert not warnings_in(caplog)
    touch(tmp_path, "set/loose.png", "set/train/5.dcm", "other/6.dcm")
    assert len(CleanImages(Source(data=tmp_path / "set", val_data=tmp_path / "other")).train) == 1
    assert warnings_in(caplog) == [
        "1 .dcm file was not read (6.dcm).",
        "1 image was not used (loose.png).",
        "1 .dcm file was not read (train/5.dcm).",
    ]


def test_a_choice_of_formats_is_said_or_obeyed(caplog):
    assert choose_format(Path("d"), ["yolo"], None) == "yolo"
    assert choose_format(Path("d"), ["yolo", "coco"], "COCO") == "coco"
    assert not caplog.records
    assert choose_format(Path("d"), ["yolo", "coco"], None) == "yolo"
    assert "--data_format" in caplog.text
    with pytest.raises(InputError, match="yolo or coco"):
        choose_format(Path("d"), ["yolo", "coco"], "voc")
