"""What to train on and what to validate on, given `--data` and `--val_data`."""

import logging
from functools import cached_property
from pathlib import Path

import numpy as np

from stepcell.datasets.face.demo import demo_faces, demo_trial
from stepcell.datasets.face.index import Faces, ImageFiles, Trial, make_pairs, read_folders
from stepcell.datasets.face.lists import (
    IDENTIFICATION_LISTS,
    holds_pairs,
    read_identification,
    read_list,
    read_pairs,
)
from stepcell.datasets.face.packs import read_pack
from stepcell.datasets.face.records import read_records
from stepcell.datasets.imaging.images import list_folders
from stepcell.datasets.splits import TRAIN_NAMES, VAL_NAMES, describe_split, hold_out, pick_split
from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import Source

log = logging.getLogger(__name__)

_LISTS = (".txt", ".csv", ".tsv", ".lst")
_TRIAL_NAMES = ("pairs", "lfw", *VAL_NAMES, "lists")


class FaceSplits:
    """The faces to train on and the trial to score. No identity with an image in the trial is trained on.

    It is no `Splits`, because the two halves are of different kinds, and whole identities are held out.
    """

    def __init__(self, source: Source) -> None:
        self.source = source

    def training(self) -> Faces:
        if self.source.data is None:
            return demo_faces()
        trial = self.trial
        faces = _without(self._faces, trial) if self._trial_path else self._held_out[0]
        if len(faces.names) < 2:
            raise InputError(
                f"{self.source.data}: {len(faces.names)} identities are left to train on, and it takes two. "
                "Give each person a folder of their own, apart from the validation images."
            )
        return faces

    @cached_property
    def trial(self) -> Trial:
        source = self.source
        if path := self._trial_path:
            return self._read_trial(path).readable(source.skip_bad)
        if source.data is None:
            return demo_trial()
        held = self._held_out[1]
        origin = f"pairs drawn from {len(held.names):,} held-out identities (seed {source.seed})"
        return make_pairs(held, source.seed, origin).readable(source.skip_bad)

    @cached_property
    def _trial_path(self) -> Path | None:
        """`--val_data`, or the validation data that a layout brings along."""
        source = self.source
        if (path := source.val_data or source.data) is None or _is_trial(path):
            return path
        # The neighbours of a list may belong to anything, but InsightFace's packs lie beside their records.
        splits = _splits(path.parent if path.suffix.lower() == ".rec" else path)
        name = pick_split(splits, source.val_split, _TRIAL_NAMES, "--val_split", path)
        packs = (file for file in splits.values() if file.suffix.lower() == ".bin")
        return splits[name] if name else next(packs, source.val_data)

    def _read_trial(self, path: Path) -> Trial:
        source = self.source
        if not _is_trial(path):
            origin = f"pairs drawn with seed {source.seed} from {describe_split(path.name)}"
            return make_pairs(_read_faces(path).readable(source.skip_bad), source.seed, origin)
        if path.is_dir():
            return read_identification(path)
        if path.suffix.lower() == ".bin":
            return read_pack(path)
        return read_pairs(path, [source.data] if source.data else [])

    @cached_property
    def _faces(self) -> Faces:
        return _read_faces(self._training_path()).readable(self.source.skip_bad)

    def _training_path(self) -> Path:
        data = self.source.data
        if data is None or _is_trial(data):
            raise InputError(
                f"--data {data}: holds nothing to train on. Give identity folders, a .rec file or a list of "
                "labelled images; pairs and packs go to --val_data."
            )
        splits = _splits(data)
        if name := pick_split(splits, self.source.train_split, TRAIN_NAMES, "--train_split", data):
            return splits[name]
        records = [file for file in splits.values() if file.suffix.lower() == ".rec"]
        # LFW comes as one folder of identities, with pairs.txt beside it.
        folders = [folder for folder in list_folders(data) if folder != self._trial_path] if splits else []
        return next((found[0] for found in (records, folders) if len(found) == 1), data)

    @cached_property
    def _held_out(self) -> tuple[Faces, Faces]:
        """Whole identities, since verification is about people whom the model has not seen."""
        faces = self._faces
        several = np.flatnonzero(faces.counts() > 1)
        if len(several) < 3 or len(faces.names) < 4:
            raise InputError(
                f"{self.source.data}: has {len(faces.names)} identities, {len(several)} of them with two or "
                "more images: too few to hold two out for validation. Add more, or give --val_data."
            )
        what = "identities with two or more images"
        _, held = hold_out(len(several), self.source.seed, what=what, share=max(0.1, 2 / len(several)))
        mask = np.isin(faces.labels, several[held])
        return faces.keep(~mask), faces.keep(mask)


def _splits(root: Path) -> dict[str, Path]:
    """What may be a split in a folder, by name. A folder wins over a file of the same stem."""
    if not root.is_dir():
        return {}
    suffixes = (*_LISTS, ".bin", ".rec")
    files = [file for file in root.iterdir() if file.suffix.lower() in suffixes and file.name[0] != "."]
    # A split's folder holds folders. One that holds only images is a person, even if called "test".
    folders = [
        folder
        for folder in list_folders(root)
        if (folder.name.lower().startswith((*TRAIN_NAMES, *VAL_NAMES)) and list_folders(folder))
        or (folder.name == "lists" and _is_trial(folder))
    ]
    files.sort(key=lambda file: (suffixes.index(file.suffix.lower()), file.name))
    return {file.stem: file for file in files} | {folder.name: folder for folder in folders}


def _is_trial(path: Path) -> bool:
    """Whether this names its own pairs: a pairs file, a pack, or the folder of identification lists."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder. Check the path.")
    if path.is_dir():
        return any((path / name).exists() for name in IDENTIFICATION_LISTS)
    return path.suffix.lower() == ".bin" or (path.suffix.lower() in _LISTS and holds_pairs(path))


def _read_faces(path: Path) -> Faces:
    if path.is_dir():
        return read_folders(path)
    if path.suffix.lower() in (".rec", ".idx"):
        return read_records(path.with_suffix(".rec") if path.suffix.lower() == ".idx" else path)
    if path.suffix.lower() in _LISTS:
        return read_list(path)
    raise InputError(
        f"{path}: is no folder of identities, .rec file, .bin pack or text list. Check the path."
    )


def _without(faces: Faces, trial: Trial) -> Faces:
    """The identities that have no image in the trial."""
    if isinstance(faces.images, ImageFiles):
        used = faces.images.also_in(trial.images.files(trial.rows))[faces.rows]
        if len(tested := np.unique(faces.labels[used])):
            log.info("Not training on %d identities, whose images are in %s.", len(tested), trial.origin)
            faces = faces.keep(~np.isin(faces.labels, tested))
    # Numbers are left alone: many sets count their identities from 0 in each split.
    if shared := [name for name in faces.names if name in trial.names and not str(name).isdecimal()]:
        log.warning(
            "%d identities, such as %r, are in both training and validation. "
            "The score does not tell how well new people are recognised.",
            len(shared),
            shared[0],
        )
    return faces
