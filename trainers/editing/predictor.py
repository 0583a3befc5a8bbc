"""Restoring whole images and clips, in tiles of space and time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.datasets.editing import degradations
from stepcell.datasets.editing.degradations import Floats
from stepcell.datasets.editing.samples import shown
from stepcell.datasets.imaging.bicubic import resize
from stepcell.datasets.imaging.images import Picture, read_picture, require_images
from stepcell.datasets.imaging.inputs import CHANNELS, ImageLike, require_unit_range
from stepcell.datasets.imaging.tiling import Cut
from stepcell.datasets.paired import clips, matching
from stepcell.metrics.fidelity import Fidelity
from stepcell.runtime.errors import InputError
from stepcell.runtime.pictures import Panel, Row
from stepcell.runtime.predictor import Outputs
from stepcell.runtime.samples import Sample
from stepcell.trainers.configs.editing import EditingConfig
from stepcell.trainers.prediction.items import Input, Item
from stepcell.trainers.prediction.restoring import RestoringPredictor, finished, middle, planes_of

SHOWN_SIDE = 160  # of the middle that `samples.png` shows; in a whole image the differences would vanish


def plain_answer(config: EditingConfig) -> tuple[str, Callable[[Floats], Floats]]:
    """The baseline's name, and how it comes from one input (C, H, W)."""
    if config.job == "inpaint":
        return "mean fill", degradations.mean_fill
    if config.zoom == 1:
        return "unprocessed input", lambda image: image
    return "bicubic", lambda image: resize(image, config.zoom)


def protocol(config: EditingConfig) -> Fidelity:
    """The papers' protocol for the job, unless the settings ask for another."""
    enlarges = config.zoom > 1
    y_only = config.score_on == "y" if config.score_on else enlarges or config.colours == 1
    border = config.zoom * enlarges if config.border is None else config.border
    return Fidelity(rounded=True, y_only=y_only, border=border)


class EditingPredictor(RestoringPredictor):
    """Besides pictures it takes the network's own floats, (C, H, W) or (T, C, H, W), and gives the same kind.

    For inpainting a picture may be `given` the file of its mask.
    """

    config: EditingConfig
    side_inputs = ("holes",)

    def __init__(self, network: nn.Cell, config: EditingConfig) -> None:
        # The margin covers all that FSRCNN sees. The blend is for networks that see further.
        overlap = max(8, config.tile // 16)
        super().__init__(network, Cut(-1, config.tile, overlap, config.zoom, overlap))
        self.config = config

    def run(self, *batch: NDArray[Any]) -> Outputs:
        return (np.stack([self._restore(given) for given in batch[0]]),)

    def draw(self, sample: Sample, prediction: Any) -> Row:
        given, target, output = (x[len(x) // 2] if x.ndim == 4 else x for x in (*sample[:2], prediction))
        name, plain = plain_answer(self.config)
        return [
            Panel(title, shown(middle(image, SHOWN_SIDE)))
            for title, image in ((name, plain(given)), ("model", output), ("target", target))
        ]

    def example(self, sample: Sample) -> Sample:
        return (self.one_tile(sample[0], *[self.config.tile_frames] * (sample[0].ndim - 3)),)

    def describe(self) -> dict[str, Any]:
        config = self.config
        luma = "Y = (16 + 65.481 R + 128.553 G + 24.966 B) / 255 or a grey image, all from 0 to 1"
        holes = "; then a channel that is 1 in a hole and 0 elsewhere" * (config.job == "inpaint")
        return {
            "job": config.job,
            "scale": config.zoom,
            "layout": "NTCHW" if config.job == "video" else "NCHW",
            "preprocessing": (luma if config.colours == 1 else "RGB from 0 to 1") + holes,
            "output": "the restored image, `scale` times larger, in the input's range but not clipped",
        }

    def __call__(self, image: ImageLike | Sequence[ImageLike]) -> Any:
        """For video, a list of pictures is one clip."""
        if isinstance(image, list | tuple) and image and all(map(self._is_planes, image)):
            is_frame = self.config.job == "video" and np.ndim(image[0]) == 3
            return self(np.stack(image)) if is_frame else [self(planes) for planes in image]
        if not self._is_planes(image):
            return super().__call__(image)
        [(_, prediction)] = self.infer([self.prepare(self._checked(np.asarray(image)))])
        return prediction

    def item(self, image: ImageLike) -> Item:
        holes = self.config.holes and Path(self.config.holes)
        return attrs.evolve(super().item(image), given=holes if holes and holes.is_file() else None)

    def returned(self, image: ImageLike, item: Item, answer: Picture) -> Any:
        """Floats that came in between black and white stay there, as bytes do."""
        given = item.picture.pixels
        if given.dtype.kind == "f" and given.min() >= 0 and given.max() <= 1:
            answer = attrs.evolve(answer, pixels=answer.pixels.clip(0, 1))
        return super().returned(image, item, answer)

    def inputs(self, source: Path) -> list[Input]:
        inputs = super().inputs(source)
        masks = self._masks([given.path for given in inputs], source if source.is_dir() else source.parent)
        return [attrs.evolve(given, given=masks.get(given.path)) for given in inputs]

    def sequences(self, images: list[Input]) -> list[list[Input]]:
        """For video, each folder is a clip."""
        folders: dict[Path, list[Input]] = {}
        for image in images if self.config.job == "video" else ():
            folders.setdefault(image.path.parent, []).append(image)
        found = list(folders.values())
        clips.sound_clips([clips.Clip(tuple(frame.path for frame in clip)) for clip in found], 1, False)
        return found

    def answers(self, items: Iterable[Item]) -> Iterator[tuple[Item, Picture]]:
        return self._clip_answers(items) if self.config.job == "video" else super().answers(items)

    def network_input(self, item: Item) -> Floats:
        if min(item.picture.pixels.shape[:2]) < 2:
            raise InputError(f"{item.name}: must have at least 2 pixels a side.")
        values = degradations.to_channels(planes_of(item.picture), self.config.colours)
        return (degradations.with_holes(values, _holes(item)) if self.config.job == "inpaint" else values)[
            None
        ]

    def restored(self, item: Item, output: Floats) -> Picture:
        """A luma network's chroma is that of the plain answer."""
        picture, [planes] = item.picture, output
        if picture.pixels.shape[2] > len(planes):
            colour = planes_of(picture)
            if self.config.job == "inpaint":
                colour = degradations.with_holes(colour, _holes(item))
            planes = degradations.with_luma(plain_answer(self.config)[1](colour), planes)
        filled = self.config.job == "inpaint" and item.given is None
        return finished(attrs.evolve(picture, alpha=None) if filled else picture, planes)

    def _is_planes(self, image: Any) -> bool:
        """Whether this is an array with the channels first."""
        shape: Sequence[int] = getattr(image, "shape", ())
        if len(shape) != 3:
            return len(shape) == 4 and self.config.job == "video" and shape[1] in (1, 3)
        channels = self.config.colours + (self.config.job == "inpaint")
        if shape[0] != channels or np.asarray(image).dtype.kind != "f":
            return False
        if shape[2] in CHANNELS:
            raise InputError(
                f"Floats of shape {tuple(shape)} could be (C, H, W) or (H, W, C). Give (H, W, C) as uint8 or uint16."
            )
        return True

    def _checked(self, planes: NDArray[Any]) -> NDArray[Any]:
        if planes.dtype.kind == "u" or (self.config.job == "video" and planes.ndim < 4):
            raise InputError(
                f"Give a clip as floats (T, C, H, W) or as a list of pictures, not {planes.shape} of {planes.dtype}."
            )
        if min(planes.shape[-2:]) < 2:
            raise InputError("An image must have at least 2 pixels a side.")
        if planes.dtype.kind == "f":
            require_unit_range(planes)
        return planes

    def _restore(self, given: Floats) -> Floats:
        if self.config.job == "video":
            return np.stack(list(self._in_windows(iter(given))))
        return self.in_tiles(given[None])[0]

    def _clip_answers(self, items: Iterable[Item]) -> Iterator[tuple[Item, Picture]]:
        waiting: deque[Item] = deque()

        def frames() -> Iterator[Floats]:
            for item in items:
                if waiting and item.picture.pixels.shape[:2] != waiting[-1].picture.pixels.shape[:2]:
                    raise InputError(f"{item.name}: is not of the size of the frame before it.")
                waiting.append(item)
                yield self.network_input(item)[0]

        for frame in self._in_windows(frames()):
            item = waiting.popleft()
            yield item, self.restored(item, frame[None])

    def _in_windows(self, frames: Iterator[Floats]) -> Iterator[Floats]:
        """A clip's restored frames. Windows of time fade into each other, and only one is held in memory."""
        size = self.config.tile_frames
        overlap = size // 3
        rising = (np.arange(overlap, dtype=np.float32).reshape(-1, 1, 1, 1) + 1) / (overlap + 1)
        window, tail = list(islice(frames, size)), None
        while window:
            restored = np.array(self.in_tiles(np.stack(window)[None])[0])
            if tail is not None:
                restored[:overlap] = tail + rising * (restored[:overlap] - tail)
            tail, more = restored[-overlap:], list(islice(frames, size - overlap))
            yield from restored[:-overlap] if more else restored
            window = more and window[-overlap:] + more

    def _masks(self, files: Sequence[Path], root: Path) -> dict[Path, Path]:
        if self.config.holes is None:
            return {}
        source = Path(self.config.holes)
        found = require_images(source, "--holes")
        if source.is_file():
            return dict.fromkeys(files, source)
        masks: dict[Path, Path] = {}
        groups = matching.by_folder(found, source)
        for folder, group in matching.by_folder(files, root).items():
            masks |= matching.match(group, groups.get(folder, []))[0]
        if missing := [file for file in files if file not in masks]:
            raise InputError(f"--holes {source}: has no mask for {missing[0]}. Name each mask as its image.")
        return masks


def _holes(item: Item) -> Floats:
    """(1, H, W), 1 where the item's mask is light or, without one, where the item is transparent."""
    picture = item.picture
    if item.given:
        holes = degradations.holes_of(read_picture(item.given).to_float().transpose(2, 0, 1))
        if (size := holes.shape[1:]) != (wanted := picture.pixels.shape[:2]):
            raise InputError(
                f"{item.given} is {clips.size_text(size)}, but {item.name} is {clips.size_text(wanted)}."
            )
        return holes
    if picture.alpha is None or not (clear := picture.alpha <= picture.alpha.max() / 2).any():
        raise InputError(f"{item.name}: has no transparent pixels to fill. Give its mask with --holes.")
    return np.asarray(clear[None], np.float32)
