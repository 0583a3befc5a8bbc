"""Predictors that make an image from an image: tiles, colours, depth and alpha."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.datasets.imaging.depth import bits_in_files, bits_in_pictures
from stepcell.datasets.imaging.images import Picture, image_size, pages, read_picture
from stepcell.datasets.imaging.inputs import ImageLike, in_form_of
from stepcell.datasets.imaging.reading import image_colours
from stepcell.datasets.imaging.tiling import Array, run_tiled
from stepcell.datasets.imaging.transparency import without_hidden_colour
from stepcell.trainers.prediction.base import PicturePredictor
from stepcell.trainers.prediction.budget import Shape, Tiling
from stepcell.trainers.prediction.depth import depth_to_read
from stepcell.trainers.prediction.items import Input, Item


@attrs.frozen
class _AtDepth:
    """What is `given` with a stack or a clip: the one depth of all its pictures, beside the task's own."""

    bits: int
    given: Any


class RestoringPredictor(PicturePredictor):
    """An answer is a `Picture` with the colours, depth and alpha of its input.

    Args:
        tiling: Whether and how a large picture is cut.
        least_bits: The fewest bits that a 16-bit picture is taken to have. None refuses one that may have fewer.
    """

    reads_stacks = True

    def __init__(self, network: nn.Cell, tiling: Tiling, least_bits: int | None) -> None:
        super().__init__(network, batch_size=1)
        self.tiling, self.least_bits = tiling, least_bits

    @abstractmethod
    def row_shape(self, frames: int) -> Shape:
        """The axes before H and W in one row of the network's input, where a clip has so many `frames`."""

    @abstractmethod
    def network_input(self, item: Item) -> Array:
        """(N, C, H, W): one row, or one for each colour that goes through the network on its own."""

    @abstractmethod
    def restored(self, item: Item, output: Array) -> Picture:
        """From the network's rows (N, C, H, W) for `network_input`. It ends with `finished`."""

    def inputs(self, source: Path) -> list[Input]:
        """What cannot fit into memory is refused here, before any picture is restored."""
        inputs = self.with_side_files(super().inputs(source), source if source.is_dir() else source.parent)
        clips = self.sequences([given for given in inputs if given.kind == "image"])
        in_clips = {given for clip in clips for given in clip}
        depths: dict[Input, int | None] = {}
        for group in [*clips, *([given] for given in inputs if given not in in_clips)]:
            first, frames = group[0], sum(given.count for given in group)
            is_video = first.kind == "video"
            height, width = first.clip.size if first.clip else image_size(first.path)
            colours = 3 if is_video else image_colours(first.path)
            self._require_room(str(first.path), (*self.row_shape(frames), height, width), colours)
            if frames > 1 and not is_video and not self.config.bit_depth:
                depths |= dict.fromkeys(group, self._depth_of_files(group))
        return [
            attrs.evolve(given, given=_AtDepth(bits, given.given)) if (bits := depths.get(given)) else given
            for given in inputs
        ]

    def with_side_files(self, inputs: list[Input], root: Path) -> list[Input]:
        """The inputs under the folder `root`, each with what it is `given`."""
        return inputs

    def admitted(self, item: Item) -> Item:
        """The item with its picture's depth settled. One that cannot fit into memory is refused."""
        picture, given = item.picture, item.given
        height, width, colours = picture.pixels.shape
        self._require_room(item.name, (*self.row_shape(1), height, width), colours)
        if isinstance(given, _AtDepth):
            return attrs.evolve(item, picture=attrs.evolve(picture, bit_depth=given.bits), given=given.given)
        return self.at_one_depth([item])[0]

    def at_one_depth(self, items: Sequence[Item]) -> list[Item]:
        """Those of the 16-bit pictures whose depth is not known get the one that holds them all."""
        unknown = [item for item in items if item.picture.bit_depth is None]
        if not (found := bits_in_pictures(item.picture for item in unknown)):
            return list(items)
        bits = self.depth_for(found, unknown[0])
        return [attrs.evolve(item, picture=attrs.evolve(item.picture, bit_depth=bits)) for item in items]

    def depth_for(self, found: int, first: Item) -> int:
        """The depth at which to read 16-bit pictures whose values take `found` bits."""
        return depth_to_read(found, self.least_bits, first.name) or found

    def answers(self, items: Iterable[Item]) -> Iterator[tuple[Item, Picture]]:
        return self.each_restored(map(self.admitted, items))

    def each_restored(self, items: Iterable[Item]) -> Iterator[tuple[Item, Picture]]:
        """The `answers` for items that are `admitted`, each from its own picture alone."""
        for group in self._groups(items):
            outputs = self.in_tiles(_joined([rows for _, rows in group]))
            ends = np.cumsum([len(rows) for _, rows in group])
            for (item, _), output in zip(group, np.split(outputs, ends[:-1]), strict=True):
                yield item, self.restored(item, output)

    def in_tiles(self, batch: Array) -> Array:
        """The network's output for (N, ..., H, W), in one piece if `tiling` allows."""
        self._require_room("A picture", batch.shape[1:], min(batch.shape[-3], 3))
        cuts, (height, width) = self.tiling.cuts(self._output, batch.shape[1:]), batch.shape[-2:]
        if cuts and max(height, width) > cuts[0].size and not self.tiling.is_exact:
            self.warn_once(
                "tiles",
                f"A picture of {width}x{height} is cut into tiles of {cuts[0].size}, and this network sees past "
                f"their overlap, so the result differs from the whole picture's. With enough memory, "
                f"--tile {max(height, width)} runs it whole.",
            )
        rows = self._rows_in_a_call(batch)
        parts = (batch[start : start + rows] for start in range(0, len(batch), rows))
        return _joined([run_tiled(self._output, part, cuts) for part in parts])

    def one_tile(self, given: Array, *leading: int) -> NDArray[Any]:
        """(1, *leading, C, tile, tile), cut or mirrored from `given`, so that `--tile` sets the exported size."""
        shape = (*leading, given.shape[-3], *[self.tiling.cut.size] * 2)
        part = given[tuple(map(slice, shape))]
        missing = [(0, full - side) for full, side in zip(shape, part.shape, strict=True)]
        return np.pad(part, missing, "symmetric")[None]

    def returned(self, image: ImageLike, item: Item, answer: Picture) -> Any:
        return in_form_of(image, self.delivery.finished(answer, item))

    def picture(self, answer: Picture) -> Picture:
        return answer

    def _depth_of_files(self, group: Sequence[Input]) -> int | None:
        frames = [page for given in group for page in pages(given.path)]
        found = bits_in_files(frames)
        return found and self.depth_for(found, Item(read_picture(frames[0]), str(group[0].path)))

    def _output(self, batch: Array) -> Array:
        return self.forward(batch)[0]

    def _require_room(self, name: str, shape: Shape, colours: int) -> None:
        self.tiling.require_room(self._output, shape, colours, name)

    def _rows_in_a_call(self, batch: Array) -> int:
        return max(min(self.tiling.cut.size**2 // batch[0, ..., 0, :, :].size, self.config.batch_size), 1)

    def _groups(self, items: Iterable[Item]) -> Iterator[list[tuple[Item, Array]]]:
        """Small neighbours of one size, such as a video's frames, share a call."""
        group: list[tuple[Item, Array]] = []
        for item in items:
            rows = self.network_input(item)
            if group and rows.shape != group[0][1].shape:
                yield group
                group = []
            group.append((item, rows))
            if (len(group) + 1) * len(rows) > self._rows_in_a_call(rows):
                yield group
                group = []
        if group:
            yield group


def planes_of(picture: Picture, channels: int | None = None) -> Array:
    """(C, H, W) where 1 is white, without the colour that transparent pixels hide."""
    return without_hidden_colour(picture).to_float(channels).transpose(2, 0, 1)


def finished(picture: Picture, planes: Array) -> Picture:
    """`planes` (C, H, W) at the depth of `picture` and with its alpha. A grey picture stays grey."""
    if picture.pixels.shape[2] < len(planes):
        planes = planes.mean(0, keepdims=True)
    answer = picture.with_values(planes.transpose(1, 2, 0))
    if picture.alpha is not None and answer.pixels.shape == picture.pixels.shape and picture.alpha.any():
        hidden = picture.alpha == 0  # some files keep data there, and at this size it does not show
        answer.pixels[hidden] = picture.pixels[hidden]
    return answer


def middle(image: NDArray[Any], side: int) -> NDArray[Any]:
    """The middle of (C, H, W), for `samples.png`: shrinking a whole image would hide what differs."""
    top, left = (max(length - side, 0) // 2 for length in image.shape[1:])
    return image[:, top : top + side, left : left + side]


def _joined(parts: Sequence[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
