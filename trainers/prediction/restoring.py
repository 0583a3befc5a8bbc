"""Predictors that make an image from an image: tiles, colours, depth and alpha."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.datasets.imaging.images import Picture, lossless_suffix, read_picture
from stepcell.datasets.imaging.inputs import ImageLike, in_form_of
from stepcell.datasets.imaging.outputs import without_suffix
from stepcell.datasets.imaging.tiling import Array, Cut, run_tiled
from stepcell.datasets.imaging.transparency import without_hidden_colour
from stepcell.trainers.prediction.base import PicturePredictor
from stepcell.trainers.prediction.items import Input, Item


class RestoringPredictor(PicturePredictor):
    """An answer is a `Picture` with the colours, depth and alpha of its input.

    Args:
        cut: How both sides of a large image are cut into tiles. Its axis is ignored.

    A network may say how far it sees, as `reach` (None: the whole image), and its stride, as `multiple`.
    """

    reads_stacks = True

    def __init__(self, network: nn.Cell, cut: Cut) -> None:
        super().__init__(network, batch_size=1)
        multiple, reach = getattr(network, "multiple", 1), getattr(network, "reach", 0)
        self.cuts = [attrs.evolve(cut, axis=axis, multiple=multiple) for axis in (-2, -1)]
        self._tiles_show = reach is None or reach > cut.margin

    @abstractmethod
    def network_input(self, item: Item) -> Array:
        """(N, C, H, W): one row, or one for each colour that goes through the network on its own."""

    @abstractmethod
    def restored(self, item: Item, output: Array) -> Picture:
        """From the network's rows (N, C, H, W) for `network_input`. It ends with `finished`."""

    def answers(self, items: Iterable[Item]) -> Iterator[tuple[Item, Picture]]:
        for group in self._groups(items):
            outputs = self.in_tiles(_joined([rows for _, rows in group]))
            ends = np.cumsum([len(rows) for _, rows in group])
            for (item, _), output in zip(group, np.split(outputs, ends[:-1]), strict=True):
                yield item, self.restored(item, output)

    def in_tiles(self, batch: Array) -> Array:
        """The network's output for (N, ..., H, W). No call of it gets more pixels than a tile has."""
        cut, (height, width) = self.cuts[0], batch.shape[-2:]
        if max(height, width) > cut.size and self._tiles_show:
            self.warn_once(
                "tiles",
                f"Images of more than {cut.size} pixels a side are cut into tiles, and this network sees past "
                f"their overlap, so the result differs a little from the whole image's. With enough memory, "
                f"--tile {max(height, width)} runs this one whole.",
            )
        rows = self._rows_in_a_call(batch)
        parts = (batch[start : start + rows] for start in range(0, len(batch), rows))
        return _joined([run_tiled(lambda tile: self.forward(tile)[0], part, self.cuts) for part in parts])

    def one_tile(self, given: Array, *leading: int) -> NDArray[Any]:
        """(1, *leading, C, tile, tile), cut or mirrored from `given`, so that `--tile` sets the exported size."""
        shape = (*leading, given.shape[-3], *(cut.size for cut in self.cuts))
        part = given[tuple(map(slice, shape))]
        missing = [(0, full - side) for full, side in zip(shape, part.shape, strict=True)]
        return np.pad(part, missing, "symmetric")[None]

    def returned(self, image: ImageLike, item: Item, answer: Picture) -> Any:
        return in_form_of(image, answer)

    def picture_name(self, image: Input) -> tuple[str, str]:
        may_be_float = image.path.suffix.lower() in (".tif", ".tiff")
        suffix = lossless_suffix(read_picture(image.path)) if may_be_float else ".png"
        return without_suffix(image.name), suffix

    def picture(self, answer: Picture) -> Picture:
        return answer

    def _rows_in_a_call(self, batch: Array) -> int:
        return max(min(self.cuts[0].size ** 2 // batch[0, ..., 0, :, :].size, self.config.batch_size), 1)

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


def blended_cut(tile: int, scale: int = 1) -> Cut:
    """The margin covers all that FSRCNN sees. The blend is for networks that see further."""
    overlap = max(8, tile // 16)
    return Cut(-1, tile, overlap, scale, overlap)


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
