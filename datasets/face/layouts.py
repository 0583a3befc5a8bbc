"""What to train on and what to validate on, given `--data` and `--val_data`."""

import logging
import re
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TypeVar

import attrs
import numpy as np

from stepcell.datasets.accounting import Account, used
from stepcell.datasets.face.demo import demo_faces, demo_trial
from stepcell.datasets.face.index import Faces, ImageFiles, Trial, make_pairs, read_folders
from stepcell.datasets.face.lists import IDENTIFICATION_LISTS, read_identification, read_list
from stepcell.datasets.face.packs import read_pack
from stepcell.datasets.face.pair_lists import READINGS, holds_pairs, read_pairs
from stepcell.datasets.face.records import read_records
from stepcell.datasets.face.rows import unwrapped
from stepcell.datasets.imaging.images import list_folders
from stepcell.datasets.split_names import TRAIN_NAMES, VAL_NAMES, describe_split, pick_split, role
from stepcell.datasets.splits import hold_out, overlap
from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import Source

log = logging.getLogger(__name__)

LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst")
_TRIAL_NAMES = ("pairs", "lfw", *VAL_NAMES, "lists")
# What InsightFace's and LFW's downloads bring along: other trials, and lists of their people.
_COMPANIONS = re.compile(r".*\.bin|property|(.*pairs|people|lfw.*names).*\.(txt|csv)", re.IGNORECASE)

Read = TypeVar("Read", Faces, Trial)


class FaceSplits:
    """The faces to train on and the trial to score. No identity with an image in the trial is trained on.

    It is no `Splits`, because the two halves are of different kinds, and whole identities are held out.
    """

    def __init__(self, source: Source) -> None:
        if source.data_format not in (None, *READINGS):
            raise InputError(f"--data_format {source.data_format}: is not one of {', '.join(READINGS)}.")
        self.source = source
        self._account = Account()
        self._is_trial = cache(partial(_is_trial, wanted=source.data_format))

    def training(self) -> Faces:
        if self.source.data is None:
            return demo_faces()
        trial = self.trial
        faces = _without(self._faces if self._trial_path else self._held_out[0], trial)
        self._report(self.source.data, "--data")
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
            with self._account.recording():
                trial = self._read_trial(path)
            if source.val_data and not overlap(source.val_data, source.data):
                self._report(source.val_data, "--val_data")
            return trial
        if source.data is None:
            return demo_trial()
        held = self._held_out[1]
        origin = f"pairs drawn from {len(held.names):,} held-out identities (seed {source.seed})"
        return make_pairs(held, source.seed, origin).readable(source.skip_bad)

    @cached_property
    def _trial_path(self) -> Path | None:
        """`--val_data`, or the validation data that a layout brings along."""
        source = self.source
        if (path := source.val_data or source.data) is None or self._is_trial(path):
            return path
        # The neighbours of a list may belong to anything, but InsightFace's packs lie beside their records.
        splits = _splits(path.parent if path.suffix.lower() == ".rec" else path)
        name = pick_split(splits, source.val_split, _TRIAL_NAMES, "--val_split", path)
        packs = (file for file in splits.values() if file.suffix.lower() == ".bin")
        return splits[name] if name else next(packs, source.val_data)

    def _read_trial(self, path: Path) -> Trial:
        source = self.source
        if not self._is_trial(path):
            origin = f"pairs drawn with seed {source.seed} from {describe_split(path.name)}"
            trial = make_pairs(self._ready(_read_faces(path), path), source.seed, origin)
            return trial.readable(source.skip_bad)
        if path.is_dir():
            used(path / name for name in IDENTIFICATION_LISTS)
            return self._ready(read_identification(path), path)
        if path.suffix.lower() == ".bin":
            return self._ready(read_pack(path), path)
        return self._ready(read_pairs(path, [source.data] if source.data else []), path)

    @cached_property
    def _faces(self) -> Faces:
        with self._account.recording():
            path = self.training_path()
            return self._ready(_read_faces(path), path)

    def _ready(self, found: Read, path: Path) -> Read:
        """What was read from `path`, accounted for and verified."""
        used([path])
        if isinstance(found.images, ImageFiles):
            used(found.images)
        else:  # a pack's index, and the list that it was made from
            used(map(path.with_suffix, (".rec", ".idx", ".lst")))
        images = found.images.at_depth(self.source.bit_depth)
        return attrs.evolve(found, images=images).readable(self.source.skip_bad)

    def _report(self, root: Path, flag: str) -> None:
        """Name the files below `root` that belong to no split. A trial need not use all of its split."""
        source = self.source
        spare = {"val", "test"} if self._trial_path else set()
        if flag == "--val_data":
            spare = {"train", "test", "val"} - {role(self._trial_path.stem if self._trial_path else "")}
        splits = _splits(root)

        def expected(file: Path) -> bool:
            top = Path(file.parts[0])
            is_split = top.name in splits or (top == file and top.stem in splits)
            return (is_split and role(top.stem) in spare) or bool(_COMPANIONS.fullmatch(str(file)))

        chose = source.skip_bad or source.data_format or source.train_split
        self._account.report(root, flag, expected=expected, strict=flag == "--data" and not chose)

    def training_path(self) -> Path:
        """The folder of identities, the list or the records that `--data` leads to."""
        data = self.source.data
        if data is None or self._is_trial(data):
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
        lists = []
        if len(folders) <= 1 and not any(map(list_folders, folders)):  # Only a list can name the identities.
            lists = [
                file
                for file in splits.values()
                if file.suffix.lower() in LIST_SUFFIXES and not self._is_trial(file)
            ]
        return next((found[0] for found in (records, lists, folders) if len(found) == 1), data)

    @cached_property
    def _held_out(self) -> tuple[Faces, Faces]:
        """The training and the held-out faces, parted by identity: verification is about unseen people."""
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
    suffixes = (*LIST_SUFFIXES, ".bin", ".rec")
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


def _is_trial(path: Path, wanted: str | None = None) -> bool:
    """Whether the path names its own pairs: a pairs file, a pack, or the folder of identification lists."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder. Check the path.")
    if path.is_dir():
        return any((path / name).exists() for name in IDENTIFICATION_LISTS)
    return path.suffix.lower() == ".bin" or (
        path.suffix.lower() in LIST_SUFFIXES and holds_pairs(path, wanted)
    )


def _read_faces(path: Path) -> Faces:
    if path.is_dir():
        return read_folders(unwrapped(path))
    if path.suffix.lower() in (".rec", ".idx"):
        return read_records(path.with_suffix(".rec") if path.suffix.lower() == ".idx" else path)
    if path.suffix.lower() in LIST_SUFFIXES:
        return read_list(path)
    raise InputError(
        f"{path}: is no folder of identities, .rec file, .bin pack or text list. Check the path."
    )


def _without(faces: Faces, trial: Trial) -> Faces:
    """The identities that have no image, nor a copy of one, in the trial."""
    if isinstance(faces.images, ImageFiles):
        tried = faces.images.also_in(trial.images.files(trial.rows))[faces.rows]
        if len(tested := np.unique(faces.labels[tried])):
            log.info("Not training on %d identities, whose pictures are in %s.", len(tested), trial.origin)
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
