"""Where a set for denoising keeps its clean images and, if it has them, their real noisy shots."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

import attrs

from stepcell.datasets.accounting import choose_format, used
from stepcell.datasets.imaging.images import (
    Frame,
    file_of,
    image_size,
    list_folders,
    list_media,
    pages,
    readable_images,
    require_images,
)
from stepcell.datasets.imaging.photos import held_out_photos, train_photos
from stepcell.datasets.paired import names
from stepcell.datasets.paired.folders import DIRECTIONS, namesakes
from stepcell.datasets.paired.layouts import Layout
from stepcell.datasets.paired.matching import match_inputs, match_within
from stepcell.datasets.paired.parts import Part, find_parts
from stepcell.datasets.paired.photographs import photographs, warn_of_lookalike_pairs
from stepcell.datasets.split_names import TRAIN_NAMES, VAL_NAMES, WHOLE, role
from stepcell.datasets.splits import Indices, Splits
from stepcell.datasets.text import read_lines
from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import Source, Split

log = logging.getLogger(__name__)

FORMATS = ("pairs", "clean", "noisy", "repeats", *DIRECTIONS)
# Inputs that are worse than their targets in other ways than noise.
_OTHER_DEGRADATIONS = frozenset(
    (
        "lr",
        "bicubic",
        "blur",
        "blurry",
        "blurred",
        "rain",
        "rainy",
        "hazy",
        "haze",
        "foggy",
        "fog",
        "snow",
        "lowres",
    )
)
_INPUT_FOLDERS = frozenset(("input", "inputs", "lq", "lr", "degraded"))


@attrs.frozen
class RealPair:
    """A noisy shot, and the same scene without the noise."""

    clean: Frame
    noisy: Frame

    @property
    def name(self) -> str:
        return self.noisy.name


@attrs.frozen
class Repeat(RealPair):
    """Two noisy shots of one scene. Either stands in for the clean image (Noise2Noise)."""


Item = Frame | RealPair
Files = list[Path]


def clean_of(item: Item) -> Frame:
    return item.clean if isinstance(item, RealPair) else item


class CleanImages(Splits[Files | Part, list[Item]]):
    """A denoising set: a folder, a folder of splits, one image, a `.txt` list of images, or any layout of pairs."""

    most_held_out = 24  # whole images are slow to score, and each has thousands of pixels to average over
    demo_origin = "bundled photographs"
    accounted = True

    def __init__(self, source: Source, input_dir: str | None = None, target_dir: str | None = None) -> None:
        super().__init__(source)
        if source.data_format not in (None, *FORMATS):
            raise InputError(f"--data_format {source.data_format}: is not one of {', '.join(FORMATS)}.")
        self.layout = Layout(
            input_dir=input_dir,
            target_dir=target_dir,
            skip_bad=source.skip_bad,
            direction=source.data_format if source.data_format in DIRECTIONS else None,
            bit_depth=source.bit_depth,
        )

    def find(self, path: Path, flag: str) -> dict[str, Files | Part]:
        if path.suffix.lower() == ".txt":
            return {WHOLE: _read_list(path, flag)}
        if self._takes_all(flag):
            files = [path] if path.is_file() else list_media(path)
            if self.source.data_format == "repeats" or not _input_words(files, path):
                return {WHOLE: files or require_images(path, flag)}
        files = require_images(path, flag)
        named = self.layout.input_dir or self.layout.target_dir or self.source.data_format == "pairs"
        if named or _input_words(files, path):
            return {**find_parts(path)} or {WHOLE: Part(path)}
        asked = filter(None, (self.source.train_split, self.source.val_split))
        roles = {*TRAIN_NAMES, *VAL_NAMES, *map(role, asked)}
        splits: dict[str, Files] = {}
        for file in files:
            folders = file.parts[len(path.parts) : -1]
            splits.setdefault(folders[0] if folders and role(folders[0]) in roles else WHOLE, []).append(file)
        if len(splits) == 1 and (both := namesakes(list_folders(path) if path.is_dir() else [])):
            log.warning("%s Both are taken as clean. For pairs, give --input_dir and --target_dir.", both)
        else:
            warn_of_lookalike_pairs(files)
        return {
            name: Part(path / name)
            if name != WHOLE and _input_words(group, path)
            else photographs(group, path)
            for name, group in splits.items()
        }

    def read(self, part: Files | Part, split: Split) -> list[Item]:
        source = self.source
        if isinstance(part, Part):
            return self._read_pairs(part, split)
        used(part)
        files = readable_images(part, source.skip_bad, bit_depth=source.bit_depth, stacks=True)
        if source.data_format == "repeats" and split == "train":
            return _repeats(files)
        return [page for file in files for page in pages(file)]

    def files_of(self, part: Files | Part) -> Files:
        return self.layout.files_of(part) if isinstance(part, Part) else part

    def subset(self, items: list[Item], indices: Indices) -> list[Item]:
        return [items[index] for index in indices]

    def files(self, items: list[Item]) -> Files:
        return [file_of(clean_of(item)) for item in items]

    def demo(self, split: Split) -> list[Item]:
        return [*(train_photos() if split == "train" else held_out_photos())]

    @cached_property
    def shots(self) -> tuple[list[Frame], list[RealPair]]:
        """For `--data_format noisy`: all noisy shots of the training split, and the pairs that can score a result."""
        source = self.source
        own = (
            self._training_part if source.data else self._given_val if source.val_data else self.demo("train")
        )
        if source.data:
            self._report(source.data, "--data")
        shots = [item.noisy if isinstance(item, RealPair) else item for item in own]
        if not source.data or self._given_name is None:
            return shots, [item for item in own if isinstance(item, RealPair)][: self.most_held_out]
        by_name = {_scene(shot): shot for shot in shots}
        pairs = []
        for item in self._given_val:
            if not isinstance(item, RealPair) and by_name.get(_scene(item), item) == item:
                raise InputError(
                    f"{item}: has no noisy shot of its name in --data. For PSNR, give clean images of those shots, "
                    "or a folder of pairs. Or leave --val_data out: a part of each shot is held out."
                )
            pairs.append(item if isinstance(item, RealPair) else _paired(item, by_name[_scene(item)]))
        return shots, pairs

    def _takes_all(self, flag: str) -> bool:
        """Whether videos count, and no subfolder is a split."""
        named = self.layout.input_dir or self.layout.target_dir
        is_main = flag == "--data" or not self.source.data
        return self.source.data_format in ("noisy", "repeats") and is_main and not named

    def _read_pairs(self, part: Part, split: Split) -> list[Item]:
        wanted = self.source.data_format
        words = _input_words(self.layout.files_of(part), part.root)
        more_than_noise = not (wanted or self.layout.input_dir) and not words.isdisjoint(_OTHER_DEGRADATIONS)
        if more_than_noise:
            log.info("%s: its inputs are more than noisy, so only its targets are used.", part.root)
        layout = attrs.evolve(self.layout, targets_only=more_than_noise or wanted == "clean")
        clips = layout.read(part, strict=split == "train")
        if not clips[0].inputs and wanted == "pairs" and split == "train":
            choose_format(part.root, ["clean"], wanted)
        if clips[0].inputs and not wanted and split == "train":
            log.info(
                "Using the real noise of these pairs. `--data_format clean` adds Gaussian noise instead."
            )
        return [RealPair(clip.targets[0], *clip.inputs) if clip.inputs else clip.targets[0] for clip in clips]


def _scene(frame: Frame) -> tuple[object, ...]:
    """What a shot and its clean image have in common: the name without words such as `noisy`, and the page."""
    words = tuple(word for word in names.tokens(file_of(frame).stem) if word not in names.MARKS)
    return words, getattr(frame, "index", 0)


def _paired(clean: Frame, noisy: Frame, kind: type[RealPair] = RealPair) -> RealPair:
    if image_size(clean) != image_size(noisy):
        raise InputError(
            f"{noisy}: differs in size from {clean}, which has its name. Give shots of one scene."
        )
    return kind(clean, noisy)


def _repeats(files: Files) -> list[Item]:
    """Pictures of one name in several folders, and each two neighbours in a stack or a video."""
    scenes: dict[str, list[Frame]] = defaultdict(list)
    pairs: list[Item] = []
    for file in files:
        if len(frames := pages(file)) == 1:
            scenes[file.stem].append(file)
        pairs += [
            _paired(first, second, Repeat) for first, second in zip(frames[::2], frames[1::2], strict=False)
        ]
    for first, *others in scenes.values():
        if not others:
            raise InputError(
                f"{first}: no other folder has a shot of this name. For --data_format repeats, give a folder for "
                "each take, or a stack or video of a still scene. Single shots need --preset noisy_only."
            )
        pairs += [_paired(first, other, Repeat) for other in others]
    return pairs


def _input_words(files: Sequence[Path], root: Path) -> set[str]:
    """The words that name the inputs of a set of pairs. Empty for plain photographs, whatever their folders' names."""
    sides: dict[str | None, list[Path]] = defaultdict(list)
    role_of, input_folders = cache(_role_of_folders), set()
    for file in files:
        side, name = role_of(file.parts[len(root.parts) : -1])
        sides[side].append(file)
        if side == "input":
            input_folders.add(name)
    words = {word for name in input_folders for word in _name_words(name)}
    if sides["target"] and not _INPUT_FOLDERS.isdisjoint(map(names.bare, input_folders)):
        return words
    if 4 * len(sides["input"]) < len(files):  # then only the files' own names can tell
        pairs, _ = match_within(files, "input") or ([], [])
        words = {word for clean, noisy in pairs for word in _name_words(noisy.stem) - _name_words(clean.stem)}
        return words or ({"input"} if pairs else set())
    if not sides["target"] and names.NOISE_WORDS.isdisjoint(words):
        return set()
    targets, inputs = (
        [*{f.stem: f for f in side}.values()] for side in (sides["target"] or sides[None], sides["input"])
    )
    return words if 2 * len(match_inputs(targets, inputs)) > min(len(targets), len(inputs)) else set()


def _name_words(name: str) -> set[str]:
    return {*names.tokens(name), *(["lr"] if names.scale_of(name) else [])}


def _role_of_folders(folders: Sequence[str]) -> tuple[str | None, str]:
    return next(((side, name) for name in reversed(folders) if (side := names.likely_role(name))), (None, ""))


def _read_list(source: Path, flag: str) -> list[Path]:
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
