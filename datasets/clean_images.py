"""Which files of a set of clean images train, and which validate."""

import logging
from pathlib import Path

import attrs

from stepcell.datasets.images import readable_images, require_images
from stepcell.datasets.photos import held_out_photos, train_photos
from stepcell.datasets.splits import hold_out, split_folders
from stepcell.datasets.text import read_lines
from stepcell.runtime.errors import InputError

log = logging.getLogger(__name__)

MOST_HELD_OUT = 24  # whole images are slow to score, and each has thousands of pixels to average over


@attrs.frozen(kw_only=True)
class CleanImages:
    """The user's data flags. Each names a folder, a folder of splits, one image, or a `.txt` list."""

    data: Path | None = None
    val_data: Path | None = None
    train_split: str | None = None
    val_split: str | None = None
    skip_bad: bool = False
    seed: int = 0

    def train(self) -> list[Path]:
        if self.data is None:
            return train_photos()
        files, val_folder = self._layout(self.data)
        if self.val_data is None and val_folder is None:
            files = self._hold_out(files, 0)
        elif self.val_data:
            files = _without(files, self._given_validation(self.val_data)[0])
        if not files:
            raise InputError(f"--data {self.data}: has only validation images. Choose with --train_split.")
        return readable_images(files, self.skip_bad)

    def val(self) -> tuple[list[Path], str]:
        """The files, and what the protocol says of their origin."""
        if self.val_data:
            files, folder = self._given_validation(self.val_data)
        elif self.data is None:
            return held_out_photos(), "bundled photographs"
        else:
            files, folder = self._layout(self.data)
            if folder is None:
                return readable_images(
                    self._hold_out(files, 1), self.skip_bad
                ), f"held out with seed {self.seed}"
            files = _listed(folder, "--data")
        return readable_images(files, self.skip_bad), _origin(folder)

    def _given_validation(self, root: Path) -> tuple[list[Path], Path | None]:
        folder = split_folders(root, None, self.val_split)[1]
        return _listed(folder or root, "--val_data"), folder

    def _layout(self, root: Path) -> tuple[list[Path], Path | None]:
        """The files that may train, and the validation folder if there is one."""
        train, val = split_folders(root, self.train_split, None if self.val_data else self.val_split)
        files = _listed(train or root, "--data")
        return ([file for file in files if not file.is_relative_to(val)] if val and not train else files), val

    def _hold_out(self, files: list[Path], side: int) -> list[Path]:
        indices = hold_out(len(files), self.seed, most=MOST_HELD_OUT, announce=side == 1)[side]
        return [files[index] for index in indices]


def _origin(folder: Path | None) -> str:
    if folder is None:
        return ""
    caveat = " (training also picks its best model on it)" if folder.name.lower().startswith("test") else ""
    return f"split {folder.name}{caveat}"


def _without(files: list[Path], val: list[Path]) -> list[Path]:
    """`--val_data` may lie inside `--data`. Giving the same images for both is taken as meant."""
    taken = {file.resolve() for file in val}
    if kept := [file for file in files if file.resolve() not in taken]:
        return kept
    log.warning("--val_data holds all the training images: the score says nothing about new ones.")
    return files


def _listed(source: Path, flag: str) -> list[Path]:
    if source.suffix.lower() != ".txt":
        return require_images(source, flag)
    files = []
    for number, line in read_lines(source):
        files.append(source.parent / line.strip('"').replace("\\", "/"))
        if not files[-1].is_file():
            raise InputError(
                f"{source}, line {number}: no file {files[-1]}. Paths start from the list's folder."
            )
    if not files:
        raise InputError(f"{flag} {source}: lists no images.")
    return files
