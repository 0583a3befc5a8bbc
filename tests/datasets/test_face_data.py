"""Folders, records and packs; hold-outs, pairs and samplers."""

import pickle

import numpy as np
import pytest
from face_files import MAGIC, picture, record, splits_of, which, write_people, write_records
from hypothesis import given
from hypothesis import strategies as st

from stepcell.datasets.face.demo import DrawnFaces, demo_faces, demo_trial
from stepcell.datasets.face.index import Faces, make_pairs, read_folders
from stepcell.datasets.face.packs import read_pack
from stepcell.datasets.face.records import read_records
from stepcell.datasets.face.samples import Augmentation, Balanced, TrainingFaces, TrialFaces
from stepcell.runtime.errors import InputError

PEOPLE = ["Ann", "Bob", "Cem", "Dee", "Eve", "Fay"]
LABELS = [7, 7, 7, 2, 2, 40]
PICTURES = [picture(label, number) for number, label in enumerate(LABELS)]
COUNTS = st.lists(st.integers(1, 6), min_size=2, max_size=12)


def identities(images, rows):
    return {identity for identity, _ in which(images, rows)}


def test_folders_take_any_names_sizes_and_depths_and_skip_empty_ones(tmp_path):
    files = {"b/holiday 1.PNG": (1, 0), "b/clip/2.png": (1, 1), "d $x$/é.png": (2, 0)}
    for name, (identity, number) in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(picture(identity, number, (9 + number, 20)))
    (tmp_path / "a").mkdir()
    (tmp_path / "b" / "._holiday 1.PNG").write_text("a Mac's companion")
    faces = read_folders(tmp_path)
    assert faces.names.tolist() == ["b", "d $x$"]
    assert which(faces.images, faces.rows) == [(1, 1), (1, 0), (2, 0)]
    assert faces.labels.tolist() == [0, 0, 1]
    assert TrainingFaces(faces, (16, 12)).sample(0, np.random.default_rng(0))[0].shape == (3, 16, 12)


def test_a_flat_folder_is_explained(tmp_path):
    (tmp_path / "a.png").write_bytes(picture(0))
    with pytest.raises(InputError, match="folder of their own"):
        splits_of(tmp_path).training()


def test_the_hold_out_is_of_whole_identities_and_follows_the_seed(tmp_path):
    write_people(tmp_path, ["train", "test", *PEOPLE])  # These two hold images, so they are people.
    held = []
    for seed in (0, 0, 1):
        source = splits_of(tmp_path, seed=seed)
        faces, trial = source.training(), source.trial
        held.append(identities(trial.images, trial.rows))
        assert identities(faces.images, faces.rows) == set(range(8)) - held[-1]
        assert faces.counts().tolist() == [3] * 6
    assert held[0] == held[1] != held[2]


@pytest.mark.parametrize("folder", ["", "lfw"])
def test_identities_in_the_pairs_are_not_trained_on(tmp_path, folder):
    write_people(tmp_path / folder, PEOPLE)
    (tmp_path / "pairs.txt").write_text("Ann 1 2\nBob 1 2\nAnn 1 Bob 1\nBob 2 Cem 1\n")
    assert splits_of(tmp_path).training().names.tolist() == PEOPLE[3:]


def test_split_folders_and_a_warning_of_people_in_both(tmp_path, caplog):
    write_people(tmp_path / "train", PEOPLE[:4])
    write_people(tmp_path / "val", PEOPLE[3:], first=10)
    write_people(tmp_path / "test", ["Gil", "Hal"], first=6)
    source = splits_of(tmp_path)
    assert source.training().names.tolist() == PEOPLE[:4]
    assert source.trial.names == set(PEOPLE[3:])
    assert "'Dee'" in caplog.text
    assert splits_of(tmp_path, val_split="test").trial.names == {"Gil", "Hal"}
    assert splits_of(None, tmp_path / "test").trial.names == {"Gil", "Hal"}


def test_a_bad_file_stops_the_run_or_is_skipped_with_its_pairs(tmp_path):
    write_people(tmp_path / "train", PEOPLE[:2])
    write_people(tmp_path / "test", PEOPLE[2:], first=2)
    (tmp_path / "pairs.txt").write_text("Cem 1 2\nDee 1 2\nEve 1 2\nCem 1 Fay 1\nDee 1 Eve 3\nEve 2 Fay 2\n")
    for bad in ("train/Ann/Ann_0001.png", "test/Cem/Cem_0001.png"):
        (tmp_path / bad).write_text("not an image")
    with pytest.raises(InputError, match=r"Cem_0001\.png.*--skip_bad"):
        splits_of(tmp_path).training()
    source = splits_of(tmp_path, skip_bad=True)
    trial = source.trial
    assert len(source.training()) == 5
    assert which(trial.images, trial.rows[trial.pairs[2]]) == [(3, 1), (4, 3)]
    assert trial.same.tolist() == [True, True, False, False]


def insightface_records(labels=lambda label: label, ranges=((1, 4), (4, 6), (6, 7))):
    images = [record(labels(label), image) for label, image in zip(LABELS, PICTURES, strict=True)]
    return [record([7, 7 + len(ranges)]), *images, *map(record, ranges)]


RECORD_FORMS = {
    "identity ranges": insightface_records(),
    "several labels": insightface_records(lambda label: [label, 1, 5]),
    "ranges with a gap": insightface_records(ranges=[(1, 3), (4, 7)]),
    "no description": insightface_records()[1:7],
    "no description and several labels": insightface_records(lambda label: [label, 1])[1:7],
    "in parts": [
        record(x, image, MAGIC + bytes(8) + MAGIC) for x, image in zip(LABELS, PICTURES, strict=True)
    ],
}


@pytest.mark.parametrize("form", RECORD_FORMS)
def test_records(tmp_path, form):
    faces = read_records(write_records(tmp_path / "train.rec", RECORD_FORMS[form]))
    assert faces.names[faces.labels].tolist() == LABELS
    assert which(faces.images, faces.rows) == [(label, number) for number, label in enumerate(LABELS)]


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (".rec", lambda data: data[:-3], "train.rec: is truncated"),
        (".rec", lambda data: data[: len(data) // 2], "train.rec: is truncated"),
        (".rec", lambda data: b"", "train.rec: is truncated"),
        (".rec", lambda data: bytes(4) + data, "belongs to another"),
        (".idx", lambda data: b"".join(data.splitlines(True)[:4]), "train.idx: lists 3 records"),
        (".idx", lambda data: data + b"10", "train.idx: is not an index"),
        (".idx", lambda data: b"", "train.idx: is not an index"),
    ],
)
def test_damaged_records(tmp_path, suffix, damage, message):
    path = write_records(tmp_path / "train.rec", insightface_records())
    path.with_suffix(suffix).write_bytes(damage(path.with_suffix(suffix).read_bytes()))
    with pytest.raises(InputError, match=message):
        read_records(path)


PACKED, FLAGS = [picture(0, number) for number in range(8)], [True, False, False, True]


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
@pytest.mark.parametrize("flags", [FLAGS, np.array(FLAGS), np.int64(FLAGS), list(np.array(FLAGS))])
@pytest.mark.parametrize("images", [PACKED, [np.frombuffer(image, np.uint8)[:, None] for image in PACKED]])
def test_packs_as_python_and_numpy_write_them(tmp_path, images, flags, protocol):
    (tmp_path / "lfw.bin").write_bytes(pickle.dumps((images, flags), protocol))
    trial = read_pack(tmp_path / "lfw.bin")
    assert trial.same.tolist() == FLAGS
    assert which(trial.images, trial.rows[trial.pairs[1]]) == [(0, 2), (0, 3)]


def test_an_insightface_folder_with_a_pack_from_python_2(tmp_path):
    strings = b"".join(pickle.BINSTRING + len(image).to_bytes(4, "little") + image for image in PACKED)
    (tmp_path / "lfw.bin").write_bytes(b"\x80\x02](" + strings + b"e](\x88\x89\x89\x88e\x86.")
    (tmp_path / "agedb_30.bin").write_bytes(pickle.dumps((PACKED, FLAGS[::-1])))
    path = write_records(tmp_path / "train.rec", insightface_records())
    for data in (tmp_path, path):
        source = splits_of(data)
        assert (len(source.training()), source.trial.origin) == (6, "lfw.bin")
        assert source.trial.same.tolist() == FLAGS
    assert splits_of(tmp_path, val_split="agedb_30").trial.origin == "agedb_30.bin"


def test_a_pack_in_the_text_protocol_of_python_2(tmp_path):
    strings = "".join(f"S{repr(image)[1:]}\np{place}\na" for place, image in enumerate(PACKED, 1))
    (tmp_path / "lfw.bin").write_text(f"((lp0\n{strings}(lI01\naI00\naI00\naI01\nat.")
    trial = read_pack(tmp_path / "lfw.bin")
    assert (trial.images.encoded, trial.same.tolist()) == (PACKED, FLAGS)


def test_a_pack_runs_no_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "lfw.bin").write_bytes(pickle.dumps(([Touch()], [True])))
    with pytest.raises(InputError, match=r"lfw\.bin: asks to run '_?io\.open'"):
        read_pack(tmp_path / "lfw.bin")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "content",
    [
        b"",
        pickle.dumps((PACKED, FLAGS))[:-30],
        pickle.dumps((PACKED, FLAGS[:3])),
        pickle.dumps(([9, 9], [1])),
    ],
    ids=["empty", "truncated", "too few flags", "no images"],
)
def test_damaged_packs(tmp_path, content):
    (tmp_path / "lfw.bin").write_bytes(content)
    with pytest.raises(InputError, match=r"lfw\.bin: (is damaged|has 8 images for 3 pairs)"):
        read_pack(tmp_path / "lfw.bin")


def shuffled_labels(counts):
    return np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts)), counts))


@given(COUNTS.filter(lambda counts: max(counts) > 1), st.integers(0, 99))
def test_drawn_pairs_are_true_distinct_and_even(counts, seed):
    labels = shuffled_labels(counts)
    faces = Faces(DrawnFaces(), np.arange(len(labels)), labels, np.arange(len(counts)))
    trial = make_pairs(faces, seed, "", most=50)
    pairs = trial.rows[trial.pairs]
    assert ((labels[pairs[:, 0]] == labels[pairs[:, 1]]) == trial.same).all()
    assert (
        len({frozenset(pair) for pair in pairs if pair[0] != pair[1]}) == len(pairs) == 2 * trial.same.sum()
    )


@given(COUNTS, st.integers(1, 4))
def test_the_balanced_sampler_draws_identities_equally_often(counts, each):
    labels = shuffled_labels(counts)
    sampler = Balanced(labels, each)
    drawn = labels[sampler.order(np.random.default_rng(1))]
    assert len(drawn) == len(sampler) == len(labels)
    assert np.ptp(np.bincount(drawn, minlength=len(counts))) <= each
    assert (drawn == np.repeat(drawn[::each], each)[: len(drawn)]).all()


def test_training_faces_are_validation_faces_or_their_mirrors_until_augmented():
    trial, faces = demo_trial(), demo_faces(range(300, 301))
    [plain] = TrialFaces(trial, (24, 20)).sample(0, np.random.default_rng(0))
    index = int(trial.rows[0] - faces.rows[0])
    forms = {plain.tobytes(): "plain", plain[..., ::-1].tobytes(): "mirrored"}

    def form(augment, seed):
        image = TrainingFaces(faces, (24, 20), augment).sample(index, np.random.default_rng(seed))[0]
        assert image.dtype == np.float32 and np.abs(image).max() <= 1
        return forms.get(image.tobytes(), "changed")

    assert {form(Augmentation(), seed) for seed in range(8)} == {"plain", "mirrored"}
    for change in ({"shift": 0.1}, {"zoom": 0.2}, {"rotation": 10}, {"light": 0.5}, {"erase": 1}):
        assert form(Augmentation(**change), 0) == "changed"


@given(st.integers(0, 1000))
def test_light_changes_saturation_then_contrast_then_brightness(seed):
    image = np.random.default_rng(seed).integers(256, size=(6, 5, 3), dtype=np.uint8)
    found = Augmentation(mirror=False, light=0.5)(image, (6, 5), np.random.default_rng(seed))
    brightness, contrast, saturation = 1 + np.random.default_rng(seed).uniform(-0.5, 0.5, 3)
    grey, mean = image.mean(2, keepdims=True), image.mean()
    expected = brightness * (mean + contrast * (grey + saturation * (image - grey) - mean))
    np.testing.assert_allclose(found, expected.clip(0, 255), atol=1e-3)


def test_a_face_that_is_kept_decoded_stays_as_it_was():
    samples = TrainingFaces(
        demo_faces(range(1)), demo_faces().images.read(0).shape[:2], Augmentation(erase=1)
    )
    first, other, again = (samples.sample(0, np.random.default_rng(seed))[0] for seed in (0, 1, 0))
    assert (first == again).all() and (first != other).any()


def test_the_demo_validates_on_other_people():
    assert not demo_trial().names & set(demo_faces().names)


def test_the_audit_counts_and_names_what_is_wrong(tmp_path):
    write_people(tmp_path, PEOPLE[:2])
    (tmp_path / "Bob" / "wide.png").write_bytes(picture(1, 9, (8, 30)))
    (tmp_path / "Bob" / "zero.png").touch()
    audit = TrainingFaces(read_folders(tmp_path), (16, 16)).audit()
    assert (audit.counts["most images"], audit.counts["sizes"]) == ("5 (Bob)", "8x8 (6), 30x8 (1)")
    assert [len(audit.files), len(audit.warnings), len(audit.errors)] == [8, 1, 1]
    assert "zero.png" in audit.errors[0]


def test_lfw_subset(data):
    source = splits_of(data / "lfwcrop_subset")
    faces, trial = source.training(), source.trial
    assert (len(faces), len(faces.names), len(trial.rows)) == (2541, 158, 1902)
    assert trial.same.tolist() == ([True] * 50 + [False] * 50) * 10
