"""The lists that public face sets and tools write, and what is said of the files beside them."""

import contextlib
import logging

import numpy as np
import pytest
from distinct import distinct
from face_files import splits_of, which, write_people
from PIL import Image

from stepcell.datasets.face.lists import read_list
from stepcell.datasets.face.pair_lists import holds_pairs, read_pairs
from stepcell.runtime.errors import InputError

NAMES = ["Ann Lee", "Bob", "Cy", "Di"]
PAIRS = [((k, 1), (k, 2), True) for k in range(4)] + [((k, 3), ((k + 1) % 4, 1), False) for k in range(4)]
FACES = [(k, n) for k in range(4) for n in (1, 2, 3)]
PAIR_FORMS = {
    "CPLFW": ("", "{a} {flag}\n{b} {flag}"),
    "CALFW": ("", "{a} {fold}\n{b} {fold}"),
    "flag first": ("", "{flag} {a} {b}"),
    "flag first, with commas": ("label,x,y\n", "{flag},{a},{b}"),
    "pandas": (",file_x,file_y,same\n", "{row},{a},{b},{same}"),
    "pandas, flag first": (",same,x,y\n", "{row},{flag},{a},{b}"),
    "the index last": ("same,x,y,\n", "{flag},{a},{b},{row}"),
    "rows in one cell": ("", '"{flag} {a} {b}"'),
    "more columns": ("x;y;is_same;fold\n", "{a};{b};{flag};1"),
    "words": ("", "{a} {b} {word}"),
    "Kaggle's LFW, through pandas": (",name,imagenum1,imagenum2,Unnamed: 3\n", "{row},{lfw}"),
}
LIST_FORMS = {
    "InsightFace": ("a.lst", "", "1\t{file}\t{k}"),
    "InsightFace with boxes": ("a.lst", "", "0\t{file}\t{k}\t0\t0\t8\t8"),
    "im2rec": ("a.lst", "", "{row}\t{k}.000000\t{file}"),
    "identity first": ("a.txt", "", "{k} {file}"),
    "name first": ("a.csv", "person,image\n", "{name},{file}"),
    "pandas": ("a.csv", ",path,label\n", "{row},{file},{k}"),
    "more columns": ("a.csv", "id,name,age,identity\n", "{row},{file},30,{name}"),
    "VGGFace2": ("a.txt", "", "{file}"),
}


@pytest.fixture
def root(tmp_path):
    write_people(tmp_path / "images", NAMES)
    return tmp_path


def file(face):
    return f"{NAMES[face[0]]}/{NAMES[face[0]]}_000{face[1]}.png"


def pair_text(form):
    header, line = PAIR_FORMS[form]
    for row, (a, b, same) in enumerate(PAIRS):
        lfw = f"{NAMES[a[0]]},{a[1]}," + (f"{b[1]}," if same else f"{NAMES[b[0]]},{b[1]}")
        flags = {
            "flag": int(same),
            "same": same,
            "fold": same * (row + 1),
            "word": ["nontarget", "target"][same],
        }
        header += line.format(a=file(a), b=file(b), row=row, lfw=lfw, **flags) + "\n"
    return header


def list_text(form):
    _, header, line = LIST_FORMS[form]
    rows = (line.format(file=file(f), k=f[0], name=NAMES[f[0]], row=row) for row, f in enumerate(FACES))
    return header + "\n".join(rows)


def saved(path, text):
    path.write_text(text)
    return path


def meaning(trial):
    pairs = zip(trial.rows[trial.pairs], trial.same.tolist(), strict=True)
    return [(*which(trial.images, pair), same) for pair, same in pairs]


def warned(caplog):
    return " ".join(record.getMessage() for record in caplog.records if record.levelno > logging.INFO)


@pytest.mark.parametrize("form", PAIR_FORMS)
def test_pairs(root, form, caplog):
    assert meaning(splits_of(None, saved(root / "pairs.txt", pair_text(form))).trial) == PAIRS
    assert not warned(caplog)


@pytest.mark.parametrize("form", LIST_FORMS)
def test_lists(root, form):
    path = saved(root / LIST_FORMS[form][0], list_text(form))
    faces = read_list(path)
    assert not holds_pairs(path)
    assert (which(faces.images, faces.rows), faces.labels.tolist()) == (FACES, [k for k, _ in FACES])


def test_a_number_that_begins_a_name_is_no_column(tmp_path):
    write_people(tmp_path, ["1 Ann", "0 Bob"])
    ann, bob = "1 Ann/1 Ann_0001.png", "0 Bob/0 Bob_0001.png"
    assert read_list(saved(tmp_path / "a.txt", f"{ann} 5\n{bob} 6")).names.tolist() == ["5", "6"]
    assert meaning(read_pairs(saved(tmp_path / "b.txt", f"{ann} {bob} 0"))) == [((0, 1), (1, 1), False)]


@pytest.mark.parametrize(
    ("form", "old", "new", "message"),
    [
        ("words", "_0002.png target", "_0002.png", "line 1: "),
        ("flag first", "1 Ann", "Ann", "line 1: "),
        ("CPLFW", "Bob/Bob_0002.png 1\n", "", "line 7: .*lost line"),
        ("CPLFW", "Bob/Bob_0002.png 1", "Bob/Bob_0002.png l", "line 3: "),
        ("flag first", "1 Bob", "#N/A Bob", "line 2: "),
        ("more columns", "is_same", "z", "line 2: "),
    ],
)
def test_a_damaged_row_is_neither_a_title_nor_guessed(root, form, old, new, message):
    with pytest.raises(InputError, match=message):
        _ = splits_of(None, saved(root / "pairs.txt", pair_text(form).replace(old, new, 1))).trial


def test_two_people_numbered_0_and_1_are_no_pairs_unless_names_cannot_tell(root, caplog):
    assert not holds_pairs(
        saved(root / "a.txt", "".join(f"{file((k, n))} {k}\n" for k in (0, 1) for n in (1, 2)))
    )
    bare = saved(root / "b.txt", "1.png 1\n2.png 1\n3.png 0\n4.png 0\n")
    assert not holds_pairs(bare, "list")
    assert not warned(caplog)
    assert holds_pairs(bare)
    assert "--data_format" in warned(caplog)


def test_lfw_as_kaggle_wraps_it(tmp_path, caplog):
    write_people(tmp_path / "lfw/lfw", [*NAMES, "Ed", "Flo"])
    saved(tmp_path / "pairs.csv", pair_text("Kaggle's LFW, through pandas"))
    saved(tmp_path / "people.csv", "name,images\nBob,3\n")
    found = splits_of(tmp_path)
    assert (meaning(found.trial), found.training().names.tolist()) == (PAIRS, ["Ed", "Flo"])
    assert not warned(caplog)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("stray", ["a.png", "notes.txt", "extra/a.png", "images/a.png", "images/Bob/a.cr2"])
def test_a_stray_is_named(root, listed, stray, caplog):
    if listed:
        saved(root / "train.txt", list_text("identity first"))
    else:
        (root / "images").rename(root / "train")
    before = splits_of(root).training().names.tolist()
    assert not warned(caplog)
    stray = root / (stray if listed else stray.replace("images", "train"))
    stray.parent.mkdir(exist_ok=True)
    stray.write_text("stray")
    assert splits_of(root).training().names.tolist() == before
    assert stray.name in warned(caplog)


def test_the_bit_depth_sets_white(tmp_path):
    for path in write_people(tmp_path, NAMES).glob("*/*"):
        Image.fromarray(np.full((8, 8), 4095, np.uint16)).save(path)
        distinct(path)
    found = splits_of(tmp_path, bit_depth=12)
    assert (found.training().images.read(0).min(), found.trial.images.read(0).min()) == (255, 255)


def test_garbled_lists_are_read_or_refused_in_a_sentence(root, rounds=12):
    rng, scraps = (
        np.random.default_rng(0),
        [*'\n\t ,;|"#\\/\0²-.01', ".png", "x" * 300, "9" * 5000, "\n\n", ""],
    )
    for text in (*map(pair_text, PAIR_FORMS), *map(list_text, LIST_FORMS)):
        for _ in range(rounds):
            garbled = text
            for at in rng.integers(rng.choice([60, len(text)]), size=3):
                garbled = garbled[:at] + scraps[rng.integers(len(scraps))] + garbled[at + rng.integers(9) :]
            with contextlib.suppress(InputError):
                assert len(splits_of(None, saved(root / "a.lst", garbled)).trial.pairs)
