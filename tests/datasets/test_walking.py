"""What the readers see of a folder with links, hidden folders and folders that cannot be listed."""

import os
from pathlib import Path

import pytest

from stepcell.datasets.accounting import Account
from stepcell.datasets.imaging.listing import list_images
from stepcell.datasets.labels.layouts import Search, locate_images
from stepcell.runtime.errors import InputError


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return [root / name for name in names]


def test_files_and_folders_share_one_natural_order(tmp_path):
    files = touch(tmp_path, "1.png", "2/9.png", "2/10/a.png", "2/11.png", "2.png", "10/a.png", "B.png")
    assert list_images(tmp_path) == files


def test_links_that_loop_give_no_file_twice(tmp_path):
    image, labels = touch(tmp_path, "set/a.png", "set/a.json")
    (tmp_path / "set/up").symlink_to(tmp_path)
    (tmp_path / "set/.itself").symlink_to(".itself")
    assert list_images(tmp_path) == [image]
    assert Search(tmp_path).files(".json") == [labels]
    assert locate_images(labels, ["C:/old/a.png"], [tmp_path], tmp_path) == [str(image)]
    assert sorted(Account().unused(tmp_path)) == [Path("set/a.json"), Path("set/a.png")]


def test_a_hidden_folder_is_searched_only_for_an_image_that_the_labels_name(tmp_path):
    image, labels = touch(tmp_path, ".local/upload/a.png", ".local/a.json")
    assert list_images(tmp_path) == Search(tmp_path).files(".json") == Account().unused(tmp_path) == []
    assert locate_images(labels, ["/data/a.png"], [tmp_path], tmp_path) == [str(image)]


def test_a_folder_that_cannot_be_listed_is_named(tmp_path, monkeypatch):
    labels, _ = touch(tmp_path, "a.json", "closed/a.png")
    real = os.scandir

    def scandir(folder):
        if Path(folder).name == "closed":
            raise PermissionError(13, "Permission denied")
        return real(folder)

    monkeypatch.setattr(os, "scandir", scandir)
    assert Search(tmp_path).files(".json") == [labels]
    assert Path("closed") in Account().unused(tmp_path)
    for read in (lambda: list_images(tmp_path), lambda: Search(tmp_path / "closed").files(".json")):
        with pytest.raises(InputError, match=r"closed: cannot be listed \(Permission denied\)"):
            read()
