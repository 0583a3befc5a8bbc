"""A gallery's people are found where `--data` would find them."""

import pytest
from box_formats import write
from label_sets import images

from stepcell.datasets.face.known import known_people

LAYOUTS = {
    "folders and named images": {"Ann/1": "Ann", "Ann/old/2": "Ann", "Zoe": "Zoe"},
    "one person": {"Ann/1": "Ann", "Ann/2": "Ann"},
    "one person with a folder": {"Ann/1": "Ann", "Ann/old/2": "Ann"},
    "a wrapper": {
        "staff/Ann/1": "Ann",
        "staff/Bob/old/1": "Bob",
        "staff/Zoe": "Zoe",
        "__MACOSX/staff/1": None,
    },
    "two wrappers around one person": {"staff/staff/Ann/1": "Ann"},
    "splits": {"train/Ann/1": "Ann", "train/Bob/1": "Bob", "val/Eve/1": None},
    "splits in a wrapper": {"set/train/Ann/1": "Ann", "set/test/Eve/1": None},
    "people who are called like splits": {"Val/old/1": "Val", "Trainor/old/1": "Trainor"},
}


def people(root, source=None):
    found = known_people(source or root)
    return {file.relative_to(root).with_suffix("").as_posix(): name for file, name in found.items()}


@pytest.mark.parametrize("notes", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_image_gets_its_person(tmp_path, caplog, layout, notes):
    for file in map(tmp_path.joinpath, LAYOUTS[layout]):
        images(file.parent, [file.name])
    if notes:
        write(tmp_path / "notes.txt", "Taken in March.\n")
    assert people(tmp_path) == {file: name for file, name in LAYOUTS[layout].items() if name}
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_a_list_names_the_people(tmp_path):
    images(tmp_path / "photos", "12")
    listed = write(tmp_path / "staff.csv", "file,identity\nphotos/1.png,Ann\nphotos/2.png,Bob\n")
    assert people(tmp_path) == people(tmp_path, listed) == {"photos/1": "Ann", "photos/2": "Bob"}


def test_a_faulty_list_beside_the_photographs_is_named(tmp_path, caplog):
    images(tmp_path, ["Ann", "Bob"])
    write(tmp_path / "staff.txt", "Ann.png 1\nBob.png\n")
    assert people(tmp_path) == {"Ann": "Ann", "Bob": "Bob"}
    assert "a list is not used" in caplog.text


def test_a_lone_folder_of_named_images_is_doubted(tmp_path, caplog):
    images(tmp_path / "staff", ["Ann", "Bob"])
    assert set(people(tmp_path).values()) == {"staff"}
    assert f"taken to show 'staff'. If they are named after people, give {tmp_path}/staff" in caplog.text
