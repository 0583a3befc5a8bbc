"""Which clips of a restoration set train, and which validate."""

import logging
from functools import cached_property
from pathlib import Path

import attrs

from stepcell.datasets.imaging.images import file_of, require_images
from stepcell.datasets.imaging.photos import held_out_photos, train_photos
from stepcell.datasets.imaging.picture import VideoPage
from stepcell.datasets.paired.clips import Clip, clips_that_fit
from stepcell.datasets.paired.folders import DIRECTIONS
from stepcell.datasets.paired.layouts import Layout
from stepcell.datasets.paired.parts import Part, find_parts
from stepcell.datasets.split_names import WHOLE
from stepcell.datasets.splits import Indices, Splits
from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import Source, Split

log = logging.getLogger(__name__)


class PairSplits(Splits[Part, list[Clip]]):
    """The splits of an editing set. With `stills`, each training image stands alone, even for video."""

    most_held_out = 24  # whole images are slow to score
    demo_origin = "bundled photographs"
    accounted = True

    def __init__(self, source: Source, layout: Layout, stills: bool = False) -> None:
        super().__init__(source)
        if source.data_format not in (None, *DIRECTIONS):
            raise InputError(f"--data_format {source.data_format}: is not one of {', '.join(DIRECTIONS)}.")
        self.layout = attrs.evolve(layout, direction=source.data_format, bit_depth=source.bit_depth)
        self.stills = stills
        self.what = "clips" if layout.video else "images"

    def find(self, path: Path, flag: str) -> dict[str, Part]:
        if parts := find_parts(path):
            return parts
        if not (self.layout.video and path.exists() and self.layout.listed(path)):
            require_images(path, flag)
        return {WHOLE: Part(path)}

    def read(self, part: Part, split: Split) -> list[Clip]:
        # A benchmark that validates has its own folder names, whatever those of the training set are.
        return self.layout.read(part, stills=self.stills and split == "train", strict=split == "train")

    @cached_property
    def val(self) -> list[Clip]:
        """The validation clips. A hold-out takes whole videos, however long, so only an even spread is scored."""
        clips = super().val
        if (
            self.val_name is None
            and isinstance(clips[0].targets[0], VideoPage)
            and len(clips) > self.most_held_out
        ):
            log.info("Scoring %d of the %d clips that are held out.", self.most_held_out, len(clips))
            return [clips[len(clips) * i // self.most_held_out] for i in range(self.most_held_out)]
        return clips

    def files_of(self, part: Part) -> list[Path]:
        return [part.listing] if part.listing else self.layout.files_of(part)

    def subset(self, items: list[Clip], indices: Indices) -> list[Clip]:
        return [items[index] for index in indices]

    def files(self, items: list[Clip]) -> list[Path]:
        return [file_of(clip.targets[0]) for clip in items]

    def scored_files(self, items: list[Clip]) -> list[Path]:
        return [*dict.fromkeys(file_of(frame) for clip in items for frame in clip.targets)]

    def demo(self, split: Split) -> list[Clip]:
        files = train_photos() if split == "train" else held_out_photos()
        return clips_that_fit([Clip((file,)) for file in files], self.layout.scale, skip_bad=False)

    @property
    def centre_only(self) -> bool:
        """Whether only a clip's middle frame is scored, as in Vimeo90K, which is known by its lists."""
        return (
            self.layout.video and self.val_name is not None and bool(self._val_parts[self.val_name].listing)
        )
