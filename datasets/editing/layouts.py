"""The folder layouts in which restoration sets are downloaded: DIV2K, GoPro, Vimeo90K, REDS and the like.

They differ little. The words in a folder's name say whether it holds targets, inputs or masks, and for which
split and scale: `HR`, `blur`, `DIV2K_train_LR_bicubic`, `BIx4`.
"""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs

from stepcell.datasets.editing import pairs
from stepcell.datasets.editing.pairs import Clip, words
from stepcell.datasets.imaging.images import image_size, list_folders, list_images
from stepcell.datasets.splits import TRAIN_NAMES, VAL_NAMES, WHOLE
from stepcell.datasets.text import read_lines
from stepcell.runtime.errors import InputError

log = logging.getLogger(__name__)

_SPLIT_WORDS = frozenset(TRAIN_NAMES + VAL_NAMES)
_SCALE_WORD = re.compile(r"(?:lr|bi|bd|bic|lrbic)?x([1-8])")
_USUAL_INPUTS = re.compile(r"(lr )?bicubic|sharp bicubic|.* lr bicubic|bix.|blur")
_NAME_THEM = "Name the folders with --input_dir and --target_dir; `--target_dir .` takes all as targets."


@attrs.frozen
class Part:
    """One split of a set: some of the folders in `root`, or the clips that a list names, or all of it."""

    root: Path
    folders: tuple[Path, ...] | None = None
    listing: Path | None = None


def find_parts(root: Path) -> dict[str, Part]:
    """The splits in `root` by name, from Vimeo90K's lists or the names of folders. May be empty."""
    if not root.is_dir():
        return {}
    lists = {name: root / f"sep_{name}list.txt" for name in ("train", "val", "test")}
    if listed := {name: Part(root, listing=file) for name, file in lists.items() if file.is_file()}:
        return listed
    folders: dict[str, tuple[Path, ...]] = {}
    for folder in list_folders(root):
        name = next((word for word in words(folder.name) if word in _SPLIT_WORDS), None)
        if name:
            folders[name] = (*folders.get(name, ()), folder)
    both = folders.keys() & set(TRAIN_NAMES) and folders.keys() & set(VAL_NAMES)
    parts = {
        name: Part(root, group)
        for name, group in folders.items()
        if both or _role(group[0].name) or not _bare(group[0].name)  # else "train station" would be a split
    }
    if parts and parts.keys().isdisjoint(TRAIN_NAMES):
        taken = {folder for name in parts for folder in folders[name]}
        if list_images(root, recursive=False) or set(list_folders(root)) - taken:
            parts[WHOLE] = Part(root)  # what lies beside `val` trains
    return parts


@attrs.frozen
class _Sides:
    targets: Path
    partners: Path | None = None  # inputs, or for inpainting masks


@attrs.frozen(kw_only=True)
class Layout:
    """What to look for in a set."""

    scale: int = 1
    video: bool = False  # a folder's images are the frames of a clip
    masks: bool = False  # a target's partner is a mask, not an input
    input_dir: str | None = None
    target_dir: str | None = None
    skip_bad: bool = False

    def read(self, part: Part, *, stills: bool = False, strict: bool = False) -> list[Clip]:
        """The sound clips of a split.

        Args:
            part: Where they are.
            stills: Take each image alone, even for video.
            strict: It is an error if `input_dir` or `target_dir` is not there.
        """
        searched = part.root.is_dir() and not self._takes_all
        found = list(self._search(part.root, part.folders)) if searched else []
        if strict:
            self._require_named(part.root, found)
        clips = [clip for sides in found for clip in self._pair(sides)] if found else self._plain(part)
        if part.listing:
            clips = self._listed(clips, part.listing)
        if stills or not self.video:
            clips = [frame for clip in clips for frame in clip.frames()]
        clips = pairs.readable_clips(clips, self.skip_bad)
        if len(clips) == 1 and not found and len({image_size(file) for file in clips[0].targets}) > 1:
            clips = clips[0].frames()  # images of several sizes are no clip
        if not (clips := pairs.sound_clips(clips, self.scale, self.skip_bad)):
            raise InputError(f"{part.root}: holds no usable images. Check the path and the folders' names.")
        if found:
            partners = f", paired with {found[0].partners}" if found[0].partners else ""
            more = f" (and {len(found) - 1} more like it)" if len(found) > 1 else ""
            log.info("Targets: %s%s%s.", found[0].targets, partners, more)
        return clips

    @property
    def _takes_all(self) -> bool:
        return self.target_dir is not None and not Path(self.target_dir).parts

    def _search(self, parent: Path, folders: Sequence[Path] | None = None) -> Iterator[_Sides]:
        """The folders of targets, each with its partners' folder, at whatever depth they are."""
        folders = list_folders(parent) if folders is None else folders
        targets = self._named(self.target_dir, parent, folders) or self._with_role("target", folders)
        partners = self._with_role("mask", folders) if self.masks else self._inputs(parent, folders)
        if not targets and (partners or self._with_role("input", folders)):
            targets = [folder for folder in folders if folder.name.casefold() in ("images", "image")]
            if not targets:
                raise InputError(f"{parent}: holds inputs or masks, but no folder of targets. {_NAME_THEM}")
        if not targets:
            for folder in folders:
                if not parent.resolve().is_relative_to(folder.resolve()):  # else a link back to a parent
                    yield from self._search(folder)
        elif len(targets) > 1 or len(partners) > 1:
            names = ", ".join(str(f.relative_to(parent)) for f in (targets if len(targets) > 1 else partners))
            raise InputError(f"{parent}: any of {names} could be meant. {_NAME_THEM}")
        else:
            if not partners and not self.masks:
                _doubt_neighbours(targets[0], parent, folders)
            yield _Sides(targets[0], *partners)

    def _inputs(self, parent: Path, folders: Sequence[Path]) -> list[Path]:
        """The folders that may hold the inputs at this scale."""
        by_scale: dict[int | None, list[tuple[Path, Path]]] = {}
        named = self._named(self.input_dir, parent, folders)
        for folder in named or self._with_role("input", folders):
            scaled = [inner for inner in list_folders(folder) if _scale(inner.name)]
            for option in scaled or [folder]:
                by_scale.setdefault(_scale(option.name), []).append((folder, option))
        options = by_scale.get(self.scale) or by_scale.get(None, [])
        if named and not options:
            raise InputError(f"--input_dir {self.input_dir}: {named[0]} has no inputs at scale {self.scale}.")
        usual = [option for folder, option in options if _USUAL_INPUTS.fullmatch(_bare(folder.name))]
        return usual or [option for _, option in options]

    def _with_role(self, role: str, folders: Sequence[Path]) -> list[Path]:
        named = {_bare(name) for name in (self.input_dir, self.target_dir) if name}
        return [
            folder for folder in folders if _role(folder.name) == role and _bare(folder.name) not in named
        ]

    @staticmethod
    def _named(name: str | None, parent: Path, folders: Sequence[Path]) -> list[Path]:
        """The folder that the user named. `train_blur` finds `val_blur` too, so that one name serves all."""
        if name is None or not Path(name).parts:
            return []
        first, *rest = Path(name).parts
        alike = [folder for folder in folders if folder.name == first]
        alike = alike or [folder for folder in folders if _bare(folder.name) == _bare(first) != ""]
        return [path for folder in alike if (path := folder.joinpath(*rest)).is_dir()]

    def _require_named(self, root: Path, found: Sequence[_Sides]) -> None:
        for flag, name, used in (
            ("--input_dir", self.input_dir, [sides.partners for sides in found if sides.partners]),
            ("--target_dir", self.target_dir, [sides.targets for sides in found]),
        ):
            wanted = {_bare(part) for part in Path(name or "").parts}
            if wanted and not any(wanted <= set(map(_bare, path.relative_to(root).parts)) for path in used):
                raise InputError(
                    f"{flag} {name}: no such folder inside {root}. Give a folder's name in --data."
                )

    def _pair(self, sides: _Sides) -> list[Clip]:
        targets = pairs.by_folder(list_images(sides.targets), sides.targets)
        if sides.partners is None:
            return [Clip(tuple(files)) for files in targets.values()]
        others = pairs.by_folder(list_images(sides.partners), sides.partners)
        return self._clips([(targets.get(name, []), others.get(name, [])) for name in targets | others])

    def _clips(self, groups: Sequence[tuple[Sequence[Path], Sequence[Path]]]) -> list[Clip]:
        clips, faults = [], []
        for targets, others in groups:
            partners, unpaired = pairs.match(targets, others, in_order=self.video)
            faults += unpaired
            kept = tuple(file for file in targets if file in partners)
            if kept:
                given = tuple(partners[file] for file in kept)
                clips.append(Clip(kept, masks=given) if self.masks else Clip(kept, given))
        pairs.refuse(faults, self.skip_bad)
        return clips

    def _plain(self, part: Part) -> list[Clip]:
        """No folder says what it holds: all images are targets, unless their own names pair them."""
        if part.root.is_file():
            return [Clip((part.root,))]
        if not self.video and not self._takes_all:
            for root in part.folders or [part.root]:
                _refuse_namesakes(list_folders(root))
        files = [file for folder in part.folders or [part.root] for file in list_images(folder)]
        folders = pairs.by_folder(files, part.root).values()
        roles = {file: _role(file.stem) for file in files}
        partner = "mask" if self.masks else "input"
        if self._takes_all or set(roles.values()) != {"target", partner}:
            return [Clip(tuple(group)) for group in folders]
        return self._clips(
            [
                ([f for f in group if roles[f] == "target"], [f for f in group if roles[f] == partner])
                for group in folders
            ]
        )

    def _listed(self, clips: Sequence[Clip], listing: Path) -> list[Clip]:
        """The clips that a Vimeo90K list names, one `00001/0001` a line."""
        known = {clip.targets[0].parts[-3:-1]: clip for clip in clips}
        lines = [(number, line, Path(line.replace("\\", "/")).parts) for number, line in read_lines(listing)]
        faults = [
            f"{listing}, line {n}: there is no clip {line}." for n, line, key in lines if key not in known
        ]
        pairs.refuse(faults, self.skip_bad)
        return [known[key] for *_, key in lines if key in known]


def _doubt_neighbours(targets: Path, parent: Path, folders: Sequence[Path]) -> None:
    """Targets without inputs: the images beside them may be the inputs, or targets too."""
    others = [folder for folder in folders if not _role(folder.name) and not targets.is_relative_to(folder)]
    _refuse_namesakes([targets, *others])
    if unused := list_images(parent, recursive=False) + [f for folder in others for f in list_images(folder)]:
        log.warning(
            "Only %s is used, not %d more such as %s. %s", targets, len(unused), unused[0], _NAME_THEM
        )


def _refuse_namesakes(folders: Sequence[Path]) -> None:
    """Two folders with the same file names are a pair whose names say nothing. Both must not be targets."""
    if len(folders) == 2:
        first, second = ({f.relative_to(top).with_suffix("") for f in list_images(top)} for top in folders)
        if first and first == second:
            raise InputError(f"{folders[0]} and {folders[1]} hold files of the same names. {_NAME_THEM}")


def _role(name: str) -> str | None:
    found = set(words(name))
    if found & pairs.MASK_WORDS:
        return "mask"
    if found & pairs.INPUT_WORDS or (_scale(name) or 1) > 1:
        return "input"
    return "target" if found & pairs.TARGET_WORDS or found == {"x1"} else None


def _scale(name: str) -> int | None:
    return next((int(found[1]) for word in words(name) if (found := _SCALE_WORD.fullmatch(word))), None)


def _bare(name: str) -> str:
    """A folder's name without its split."""
    return " ".join(word for word in words(name) if word not in _SPLIT_WORDS)
