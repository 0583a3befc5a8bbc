"""`pairs.txt` and lists, as people save or type them, give what the clean file gives."""

import re

import pytest
from face_files import splits_of, which, write_people

from stepcell.datasets.face.lists import read_list
from stepcell.datasets.face.pair_lists import holds_pairs, read_pairs
from stepcell.runtime.errors import InputError

PAIRS = "2\t1\nAnn\t1\t3\nAnn\t2\tBob\t1\nBob\t2\t3\n0045\t1\tBob\t2\n"
MEANT = [((0, 1), (0, 3), True), ((0, 2), (1, 1), False), ((1, 2), (1, 3), True), ((2, 1), (1, 2), False)]
LIST = "Ann/Ann_0001.png\t7\nAnn/Ann_0002.png\t7\nBob/Bob_0001.png\t3\n"

SAVED = {
    "clean": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "no last line end": str.strip,
    "spaces": lambda text: text.replace("\t", " "),
    "aligned": lambda text: text.replace("\t", "    ").replace("\n", "  \n  "),
    "tabs and spaces": lambda text: re.sub(r"\t(\d+)$", r" \1", text, flags=re.MULTILINE),
    "commas": lambda text: text.replace("\t", ", "),
    "a spreadsheet": lambda text: "name;number;\n;;\n" + text.replace("\t", ";").replace("\n", ";\n"),
    "quoted": lambda text: re.sub(r"[^\t\n]+", r'"\g<0>"', text).replace("\t", ","),
    "a title and comments": lambda text: "Our faces, March 2024\n" + text.replace("\n", "\n# checked 1 2\n"),
    "backslashes": lambda text: text.replace("/", "\\"),
    "decimals": lambda text: re.sub(r"\t([37])$", r"\t\1.0", text, count=1, flags=re.MULTILINE),
}


@pytest.fixture
def root(tmp_path):
    return write_people(tmp_path, ["Ann", "Bob", "0045", "Mary Ann 2"])


def saved(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode())
    return path


def meaning(trial):
    pairs = zip(trial.rows[trial.pairs], trial.same.tolist(), strict=True)
    return [(*which(trial.images, pair), same) for pair, same in pairs]


@pytest.mark.parametrize("form", SAVED)
def test_pairs(root, form, caplog):
    by_file = "".join(
        "\t".join(
            [*(f"{(name := ['Ann', 'Bob', '0045'][i])}/{name}_000{n}.png" for i, n in sides), f"{same:d}\n"]
        )
        for *sides, same in MEANT
    )
    for text in (PAIRS, PAIRS.partition("\n")[2], PAIRS.replace("2\t1", "2", 1), by_file):
        path = saved(root / "pairs.txt", SAVED[form](text))
        assert holds_pairs(path)
        assert meaning(read_pairs(path)) == MEANT
    assert not caplog.text


@pytest.mark.parametrize("form", SAVED)
def test_lists(root, form):
    path = saved(root / "lists" / "train.txt", SAVED[form](LIST))
    faces = read_list(path)
    assert not holds_pairs(path)
    assert which(faces.images, faces.rows) == [(0, 1), (0, 2), (1, 1)]
    assert faces.names[faces.labels].tolist() == ["7", "7", "3"]


def test_spaces_in_names_and_paths(root):
    file = "Mary Ann 2/Mary Ann 2_0001.png"
    trial = read_pairs(saved(root / "pairs.txt", f"Mary Ann 2\t1\t3\n{file} {root}/Ann/Ann_0002.png 0\n"))
    assert meaning(trial) == [((3, 1), (3, 3), True), ((3, 1), (0, 2), False)]
    faces = read_list(saved(root / "train.txt", f"{file} Mary Ann 2\n"))
    assert (which(faces.images, faces.rows), faces.names.tolist()) == ([(3, 1)], ["Mary Ann 2"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PAIRS + "Ann\t1\t9\n", r"line 6: names the image .*Ann_0009\.jpg, which is missing"),
        (PAIRS + "Ann\t1\tZoe\t1\n", r"line 6: names the image .*Zoe_0001\.jpg, which is missing"),
        (PAIRS + "Ann\t1\n", r"line 6: 'Ann\\t1' is none of"),
        ("Ann 1\n" + PAIRS, "line 1: 'Ann 1' is none of"),
        (PAIRS + "Mary Ann Lee 1 2\n", "line 6: .* put tabs between"),
        ("Ann/Ann_0001.png Bob/Bob_0001.png 2\n", "line 1"),
        ("10\t300\n", "lists no pairs"),
    ],
)
def test_faulty_pairs(root, text, message):
    with pytest.raises(InputError, match=rf"pairs\.txt.*{message}"):
        read_pairs(saved(root / "pairs.txt", text))


def test_fewer_pairs_than_declared_get_a_warning(root, caplog):
    read_pairs(saved(root / "pairs.txt", PAIRS.replace("2\t1", "10\t300", 1)))
    assert "declares 6000 pairs, and it holds 4" in caplog.text


@pytest.mark.parametrize("line", ["Bob/Bob_0002.png", "Bob/Bob_0002.png 3 0.5", "Bob/Bob_0002 3"])
def test_faulty_lists(root, line):
    with pytest.raises(InputError, match=r"train\.txt, line 4"):
        read_list(saved(root / "train.txt", LIST + line))


@pytest.mark.parametrize("form", ["clean", "crlf", "backslashes", "a spreadsheet"])
def test_identification_lists(tmp_path, form):
    write_people(tmp_path / "test_dataset", ["Ann", "Bob"])
    write_people(tmp_path / "dis_dataset", ["Ann"], first=9)
    lists = {
        "zj": "Ann/Ann_0003.png\t007\nBob/Bob_0002.png\t5\n",
        "jk": LIST,
        "dis": "Ann/Ann_0001.png\nAnn/Ann_0002.png\n",
    }
    for name, text in lists.items():
        saved(tmp_path / "lists" / f"{name}_list.txt", SAVED[form](text))
    trial = splits_of(None, tmp_path).trial
    assert meaning(trial) == [((0, 3), (0, 1), True), ((0, 3), (0, 2), True)]
    assert which(trial.images, trial.rows[-trial.distractors :]) == [(9, 1), (9, 2)]


def test_splits_that_share_file_names_are_told_apart_or_refused(tmp_path):
    write_people(tmp_path / "train", ["Ann", "Bob", "0045"], first=5)
    write_people(tmp_path / "test", ["Ann", "Bob", "0045"])
    assert meaning(read_pairs(saved(tmp_path / "pairs.txt", PAIRS), [tmp_path / "train"])) == MEANT
    assert which(read_list(saved(tmp_path / "train.txt", LIST)).images, [0]) == [(5, 1)]
    with pytest.raises(InputError, match=r"all\.txt: its images could be those in .*test or in .*train"):
        read_list(saved(tmp_path / "all.txt", LIST))


def test_an_empty_column_of_identities_is_not_replaced_by_the_folders(root):
    table = saved(root / "faces.csv", "file,identity\nAnn/Ann_0001.png,\nBob/Bob_0001.png,\n")
    with pytest.raises(InputError, match=r"line 2: .* is not an image's path and one identity"):
        read_list(table)
