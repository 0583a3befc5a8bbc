"""Which clips of a restoration set train, and which validate."""

from pathlib import Path

import attrs

from stepcell.datasets.images import require_images
from stepcell.datasets.pair_layouts import Layout, Part, find_parts
from stepcell.datasets.pairs import Clip, sound_clips
from stepcell.datasets.photos import held_out_photos, train_photos
from stepcell.datasets.splits import TRAIN_NAMES, VAL_NAMES, hold_out, pick_split
from stepcell.runtime.errors import InputError


@attrs.frozen
class Selection:
    clips: list[Clip]
    note: str = ""  # for the protocol
    centre_only: bool = False  # Vimeo90K scores the middle frame


@attrs.frozen(kw_only=True)
class PairSource:
    """The user's data flags. Without any data, the bundled photographs serve."""

    layout: Layout
    data: Path | None = None
    val_data: Path | None = None
    train_split: str | None = None
    val_split: str | None = None
    stills: bool = False
    seed: int = 0

    def train(self) -> Selection:
        if self.data is None:
            return self._photographs(train_photos())
        parts = _parts(self.data, "--data")
        name = pick_split(parts, self.train_split, TRAIN_NAMES, "--train_split", self.data)
        if parts and name is None:
            raise InputError(f"--data {self.data}: has only {', '.join(parts)}. Choose with --train_split.")
        clips = self._read_training(parts[name] if name else Part(self.data))
        if self.val_data is None and self._val_name(self.data, parts, name) is None:
            clips = self._hold_out(clips, 0)
        return Selection(clips)

    def val(self) -> Selection:
        root = self.val_data or self.data
        if root is None:
            return self._photographs(held_out_photos())
        parts = _parts(root, "--val_data" if self.val_data else "--data")
        trained = None
        if root == self.data:
            trained = pick_split(parts, self.train_split, TRAIN_NAMES, "--train_split", root)
        if name := self._val_name(root, parts, trained):
            part = parts[name]
            centre_only = self.layout.video and part.listing is not None
            return Selection(self.layout.read(part), f"split {name}", centre_only)
        if self.val_data:
            return Selection(self.layout.read(Part(root)))
        clips = self._read_training(parts[trained] if trained else Part(root))
        return Selection(self._hold_out(clips, 1), f"held out with seed {self.seed}")

    def _read_training(self, part: Part) -> list[Clip]:
        return self.layout.read(part, stills=self.stills, strict=True)

    def _val_name(self, root: Path, parts: dict[str, Part], trained: str | None) -> str | None:
        names = set(parts) if self.val_split else set(parts) - {trained or ""}
        return pick_split(names, self.val_split, VAL_NAMES, "--val_split", root)

    def _hold_out(self, clips: list[Clip], side: int) -> list[Clip]:
        what = "clips" if len(clips[0].targets) > 1 else "images"
        indices = hold_out(len(clips), self.seed, what=what, most=100, announce=side == 1)[side]
        return [clips[index] for index in indices]

    def _photographs(self, files: list[Path]) -> Selection:
        clips = sound_clips([Clip((file,)) for file in files], self.layout.scale, skip_bad=False)
        return Selection(clips, "bundled photographs")


def _parts(root: Path, flag: str) -> dict[str, Part]:
    if not (parts := find_parts(root)):
        require_images(root, flag)
    return parts
