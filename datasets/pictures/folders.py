"""Which pictures of a folder train and which validate, and the class or the mask of each."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import attrs
import numpy as np

from stepcell.datasets.accounting import used
from stepcell.datasets.augmentation import LabelledPicture
from stepcell.datasets.imaging.images import (
    image_size,
    is_image_name,
    list_files,
    natural_key,
    read_image,
    readable_images,
    require_images,
)
from stepcell.datasets.paired.matching import match
from stepcell.datasets.paired.names import words
from stepcell.datasets.pictures import demo
from stepcell.datasets.pictures.masks import classes_in, read_mask
from stepcell.datasets.split_names import WHOLE, split_in
from stepcell.datasets.splits import Indices, Splits
from stepcell.runtime.errors import InputError, listed
from stepcell.runtime.samples import Source, Split

_MASK_WORDS = {"mask", "masks", "label", "labels", "annotations", "gt", "truth", "segmentation", "trimaps"}
_PICTURE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "photos", "pictures"}


@attrs.frozen
class Entry:
    picture: Path
    label: Path | str | None
    """The picture's mask, or the name of its class."""


@attrs.frozen(slots=False)
class PictureSet:
    entries: Sequence[Entry]
    has_masks: bool
    bit_depth: int | None = None

    def __len__(self) -> int:
        return len(self.entries)

    @cached_property
    def classes(self) -> list[str]:
        labels = [entry.label for entry in self.entries]
        if self.has_masks:
            return classes_in(label for label in labels if isinstance(label, Path))
        return sorted({label for label in labels if isinstance(label, str)}, key=natural_key)

    def read(self, index: int, classes: Sequence[str]) -> LabelledPicture:
        """With its label or its mask as places in `classes`."""
        file, label = attrs.astuple(self.entries[index])
        picture = read_image(file, bit_depth=self.bit_depth)
        if isinstance(label, Path):
            return LabelledPicture(picture, mask=read_mask(label, classes))
        if label is not None and label not in classes:
            raise InputError(
                f"{file}: is of the class {label!r}, and the model has {listed(classes)}. Rename its folder."
            )
        return LabelledPicture(picture, labels=None if label is None else np.array([classes.index(label)]))


class PictureFolders(Splits[list[Entry], PictureSet]):
    """A folder for each class, or pictures with `masks`; either under `train/` and `val/`, or with a hold-out."""

    accounted = True
    demo_origin = "drawn shapes"

    def __init__(self, source: Source, masks: bool) -> None:
        super().__init__(source)
        self._masks = masks

    def find(self, path: Path, flag: str) -> Mapping[str, list[Entry]]:
        require_images(path, flag)
        files = list_files(path, lambda name: is_image_name(name) or name.lower().endswith(".gif"))
        parts: dict[str, list[Entry]] = defaultdict(list)
        for split, entry in (
            self._with_masks(files, path, flag) if self._masks else _with_classes(files, path)
        ):
            parts[split].append(entry)
        return parts

    def read(self, part: list[Entry], split: Split) -> PictureSet:
        source = self.source
        kept = set(
            readable_images([entry.picture for entry in part], source.skip_bad, bit_depth=source.bit_depth)
        )
        used(file for entry in part for file in attrs.astuple(entry) if isinstance(file, Path))
        entries = [entry for entry in part if entry.picture in kept]
        for picture, mask in (attrs.astuple(entry) for entry in entries if self._masks):
            if (size := image_size(mask)) != (wanted := image_size(picture)):
                sizes = "{1}x{0}".format(*size), "{1}x{0}".format(*wanted)
                raise InputError(f"{mask} is {sizes[0]}, but {picture} is {sizes[1]}. Save both at one size.")
        return PictureSet(entries, self._masks, source.bit_depth)

    def subset(self, items: PictureSet, indices: Indices) -> PictureSet:
        return attrs.evolve(items, entries=[items.entries[index] for index in indices])

    def files(self, items: PictureSet) -> list[Path]:
        return [entry.picture for entry in items.entries]

    def demo(self, split: Split) -> PictureSet:
        drawn = demo.drawn_shapes(split)
        return PictureSet(
            [Entry(picture, mask if self._masks else name) for picture, mask, name in drawn], self._masks
        )

    def _with_masks(self, files: Sequence[Path], root: Path, flag: str) -> Iterable[tuple[str, Entry]]:
        """A mask lies at its picture's place in a folder such as `masks`, or beside it as `a_mask.png`."""
        sides: dict[tuple[str, ...], tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
        for file in files:
            folders = [set(words(name)) for name in file.relative_to(root).parts[:-1]]
            is_mask = any(names & _MASK_WORDS for names in [*folders, set(words(file.stem)[-1:])])
            bare = (
                " ".join(sorted(names - _MASK_WORDS - _PICTURE_WORDS - {"class", "ground"}))
                for names in folders
            )
            sides[tuple(filter(None, bare))][is_mask].append(file)
        found, lone = [], []
        for place, (pictures, masks) in sides.items():
            partners = match(pictures, masks)[0] if pictures and masks else {}
            found += [(split_in("/".join(place)) or WHOLE, Entry(*pair)) for pair in partners.items()]
            lone += [picture for picture in pictures if masks and picture not in partners]
        if not found:
            raise InputError(
                f"{flag} {root}: holds no pictures with masks. Put them into images/ and masks/, named alike."
            )
        if lone and not self.source.skip_bad:
            raise InputError(
                f"{listed(list(map(str, lone)), 1)}: has no mask. Add it, or pass --skip_bad true."
            )
        return sorted(found, key=lambda pair: natural_key(pair[1].picture))


def _with_classes(files: Sequence[Path], root: Path) -> Iterable[tuple[str, Entry]]:
    """Pictures that lie beside the classes' folders have no class, and are left for the accounting to name."""
    found = []
    for file in files:
        folders = file.relative_to(root).parts[:-1]
        is_split = bool(folders) and split_in(folders[0]) == folders[0]
        split, inner = (folders[0], folders[1:]) if is_split else (WHOLE, folders)
        found.append((split, Entry(file, inner[0] if inner else None)))
    return [pair for pair in found if pair[1].label] or found
