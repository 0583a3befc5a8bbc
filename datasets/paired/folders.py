"""The folder layouts in which restoration sets are downloaded: DIV2K, GoPro, Vimeo90K, REDS and the like.

They differ little. The words in a folder's name say whether it holds targets, inputs or masks, and for which
split and scale: `HR`, `blur`, `DIV2K_train_LR_bicubic`, `BIx4`.
"""

import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import attrs

from stepcell.datasets.accounting import choose_format, set_aside
from stepcell.datasets.imaging.images import list_folders, list_images, list_media
from stepcell.datasets.paired.matching import by_folder, match_folders
from stepcell.datasets.paired.names import Role, bare, likely_role, role, scale_of
from stepcell.runtime.errors import InputError

log = logging.getLogger(__name__)

Lister = Callable[[Path], list[Path]]

DIRECTIONS = ("a-to-b", "b-to-a")
_USUAL_INPUTS = re.compile(r"(lr )?bicubic|sharp bicubic|.* lr bicubic|bix.|blur")
_NAME_THEM = "Name the folders with --input_dir and --target_dir; `--target_dir .` takes all as targets."


@attrs.frozen
class Sides:
    targets: Path
    partners: Path | None = None  # inputs, or for inpainting masks
    loose: bool = False  # the targets lie around their partners' folder


@attrs.frozen(kw_only=True)
class FolderSearch:
    """A search for the folders of targets, and of the inputs or masks that a job needs."""

    scale: int = 1
    video: bool = False  # a folder's images are the frames of a clip
    masks: bool = False  # a target's partner is a mask, not an input
    input_dir: str | None = None
    target_dir: str | None = None
    mask_pool: Path | None = None  # masks for any image, and so neither targets nor partners
    direction: str | None = None  # one of DIRECTIONS, for folders that are called A and B
    targets_only: bool = False  # any inputs are left aside

    def listed(self, folder: Path, *, recursive: bool = True) -> list[Path]:
        """The files that the job can read."""
        return (list_media if self.video else list_images)(folder, recursive=recursive)

    def search(self, parent: Path, folders: Sequence[Path] | None = None) -> Iterator[Sides]:
        """The folders of targets, each with its partners' folder, at whatever depth they are."""
        whole = folders is None
        pool = self.mask_pool and self.mask_pool.resolve()
        folders = [f for f in (list_folders(parent) if folders is None else folders) if f.resolve() != pool]
        targets = self._named(self.target_dir, parent, folders) or self._with_role("target", folders)
        partners = self._with_role("mask", folders) if self.masks else self._inputs(parent, folders)
        if not self.masks and not (targets and partners):
            targets, partners = self._likely(parent, folders, targets, partners)
        if not targets and (partners or self._with_role("input", folders)):
            targets = [folder for folder in folders if folder.name.casefold() in ("images", "image")]
            if (
                not targets
                and whole
                and len(partners) == 1
                and self._pair_up(parent, partners[0], loose=True)
            ):
                yield Sides(parent, partners[0], loose=True)
                return
            if not targets:
                raise InputError(f"{parent}: holds inputs or masks, but no folder of targets. {_NAME_THEM}")
        if not targets:
            for folder in folders:
                if not parent.resolve().is_relative_to(folder.resolve()):  # else a link back to a parent
                    yield from self.search(folder)
        elif len(targets) > 1 or len(partners) > 1:
            names = ", ".join(str(f.relative_to(parent)) for f in (targets if len(targets) > 1 else partners))
            raise InputError(f"{parent}: any of {names} could be meant. {_NAME_THEM}")
        else:
            if not partners and not self.masks:
                self._warn_of_neighbours(targets[0], parent, folders)
            self._set_others_aside(folders, targets[0], partners)
            yield Sides(targets[0], next(iter(partners), None))

    def _likely(
        self, parent: Path, folders: Sequence[Path], targets: list[Path], inputs: list[Path]
    ) -> tuple[list[Path], list[Path]]:
        """The missing side, or both, from ordinary words such as `normal` and `real`, if the files pair up."""
        spare = [folder for folder in folders if not role(folder.name) and folder not in targets + inputs]
        left = targets or [folder for folder in spare if likely_role(folder.name) == "target"]
        right = inputs or [folder for folder in spare if likely_role(folder.name) == "input"]
        if len(left) != 1 or not right or (len(set(spare) - {*left, *right}) > 1 and not targets + inputs):
            return targets, inputs
        lettered = bare(left[0].name) == "b" or bare(right[0].name) == "a"
        if lettered and (len(spare) != 2 or targets + inputs or (self.video and len(right[0].name) == 1)):
            return targets, inputs  # scenes or clips
        nested = any(role(inner.name) == "target" for folder in spare for inner in list_folders(folder))
        if nested or not self._pair_up(left[0], right[0]):
            return targets, inputs
        turned = lettered and choose_format(parent, DIRECTIONS, self.direction) == "b-to-a"
        return (right, left) if turned else (left, right)

    def _set_others_aside(self, folders: Sequence[Path], targets: Path, partners: Sequence[Path]) -> None:
        """Set aside the inputs for other scales and jobs, and say so if no inputs are taken at all."""
        others = self._with_role("input", folders)
        others += [inner for folder in others for inner in list_folders(folder) if scale_of(inner.name)]
        taken = (targets, *partners)
        others = [folder for folder in others if not any(path.is_relative_to(folder) for path in taken)]
        if others and not partners and not self.targets_only:
            log.info("%s is not used: it holds no inputs for this job and scale.", others[0])
        set_aside(others)

    def _inputs(self, parent: Path, folders: Sequence[Path]) -> list[Path]:
        """The folders that may hold the inputs at this scale."""
        by_scale: dict[int | None, list[tuple[Path, Path]]] = {}
        named = self._named(self.input_dir, parent, folders)
        for folder in named or self._with_role("input", folders):
            scaled = [inner for inner in list_folders(folder) if scale_of(inner.name)]
            for option in scaled or [folder]:
                by_scale.setdefault(scale_of(option.name), []).append((folder, option))
        options = by_scale.get(self.scale) or by_scale.get(None, [])
        if named and not options:
            raise InputError(f"--input_dir {self.input_dir}: {named[0]} has no inputs at scale {self.scale}.")
        usual = [option for folder, option in options if _USUAL_INPUTS.fullmatch(bare(folder.name))]
        return usual or [option for _, option in options]

    def _with_role(self, wanted: Role, folders: Sequence[Path]) -> list[Path]:
        named = {bare(name) for name in (self.input_dir, self.target_dir) if name}
        return [
            folder for folder in folders if role(folder.name) == wanted and bare(folder.name) not in named
        ]

    @staticmethod
    def _named(name: str | None, parent: Path, folders: Sequence[Path]) -> list[Path]:
        """The folder that the user named. `train_blur` finds `val_blur` too, so that one name serves all."""
        if name is None or not Path(name).parts:
            return []
        first, *rest = Path(name).parts
        alike = [folder for folder in folders if folder.name == first]
        alike = alike or [folder for folder in folders if bare(folder.name) == bare(first) != ""]
        return [path for folder in alike if (path := folder.joinpath(*rest)).is_dir()]

    def require_named(self, root: Path, found: Sequence[Sides]) -> None:
        for flag, name, taken in (
            ("--input_dir", self.input_dir, [sides.partners for sides in found if sides.partners]),
            ("--target_dir", self.target_dir, [sides.targets for sides in found]),
        ):
            wanted = {bare(part) for part in Path(name or "").parts}
            if wanted and not any(wanted <= set(map(bare, path.relative_to(root).parts)) for path in taken):
                raise InputError(
                    f"{flag} {name}: no such folder inside {root}. Give a folder's name in --data."
                )

    def _pair_up(self, folder: Path, partners: Path, loose: bool = False) -> bool:
        """Whether most of the targets in `folder` have a partner."""
        if not (targets := self.listed(folder, recursive=not loose)):
            return False
        root = Path(os.path.commonpath([file.parent for file in targets]))
        others = self.listed(partners)
        inner = Path(os.path.commonpath([file.parent for file in others] or [partners]))
        pairs = match_folders(by_folder(targets, root), by_folder(others, inner))
        return 2 * len({target for target, _ in pairs}) > len(targets)

    def _warn_of_neighbours(self, targets: Path, parent: Path, folders: Sequence[Path]) -> None:
        """Warn of the images beside targets that have no inputs: they may be the inputs, or targets too."""
        others = [
            folder for folder in folders if not role(folder.name) and not targets.is_relative_to(folder)
        ]
        refuse_namesakes([targets, *others], self.listed)
        if unused := self.listed(parent, recursive=False) + [
            f for other in others for f in self.listed(other)
        ]:
            set_aside(unused)
            log.warning(
                "Only %s is used, not %d more such as %s. %s", targets, len(unused), unused[0], _NAME_THEM
            )


def refuse_namesakes(folders: Sequence[Path], listed: Lister = list_images) -> None:
    if both := namesakes(folders, listed):
        raise InputError(f"{both} {_NAME_THEM}")


def namesakes(folders: Sequence[Path], listed: Lister = list_images) -> str | None:
    """A sentence if these are two folders with the same file names, and so probably inputs and targets."""
    if len(folders) != 2:
        return None
    first, second = ({f.relative_to(top).with_suffix("") for f in listed(top)} for top in folders)
    return (
        f"{folders[0]} and {folders[1]} hold files of the same names." if first and first == second else None
    )
