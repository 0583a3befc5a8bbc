"""Restoring whole images and clips, in tiles of space and time."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.datasets.editing import degradations, pairs
from stepcell.datasets.editing.degradations import Floats
from stepcell.datasets.editing.samples import shown
from stepcell.datasets.imaging.bicubic import resize
from stepcell.datasets.imaging.images import (
    Picture,
    lossless_suffix,
    read_picture,
    require_images,
    write_picture,
)
from stepcell.datasets.imaging.outputs import plan_outputs
from stepcell.datasets.imaging.tiling import Cut, run_tiled
from stepcell.metrics.fidelity import Fidelity
from stepcell.runtime.errors import InputError
from stepcell.runtime.pictures import Panel, Row
from stepcell.runtime.predictor import Outputs, Predictor
from stepcell.runtime.samples import Sample
from stepcell.trainers.configs.editing import EditingConfig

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


class EditingPredictor(Predictor):
    """Takes (C, H, W), or (T, C, H, W) for video, and gives the same, enlarged. 1 is white."""

    def __init__(self, network: nn.Cell, config: EditingConfig) -> None:
        super().__init__(network, batch_size=1)
        self.config = config
        # The margin covers all that FSRCNN sees. The blend is for networks that see further.
        overlap = max(8, config.tile // 16)
        self.cuts = [Cut(axis, config.tile, overlap, config.zoom, overlap) for axis in (-2, -1)]

    def run(self, *batch: NDArray[Any]) -> Outputs:
        return (np.stack([self._restore(given) for given in batch[0]]),)

    def draw(self, sample: Sample, prediction: Any) -> Row:
        given, target, output = (x[len(x) // 2] if x.ndim == 4 else x for x in (*sample[:2], prediction))
        name, plain = plain_answer(self.config)
        top, left = (max(side - SHOWN_SIDE, 0) // 2 for side in target.shape[1:])
        return [
            Panel(title, shown(image[:, top : top + SHOWN_SIDE, left : left + SHOWN_SIDE]))
            for title, image in ((name, plain(given)), ("model", output), ("target", target))
        ]

    def example(self, sample: Sample) -> Sample:
        """One tile, so that `--tile` and `--tile_frames` set the exported size."""
        given, tile = sample[0], self.config.tile
        shape = (*[self.config.tile_frames] * (given.ndim - 3), given.shape[-3], tile, tile)
        part = given[tuple(map(slice, shape))]
        return (
            np.pad(
                part, [(0, full - side) for full, side in zip(shape, part.shape, strict=True)], "symmetric"
            )[None],
        )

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

    def predict(self, source: Path, out: Path) -> list[Path]:
        """Write each image under its own name and subfolder. For video, each folder is a clip."""
        root = source if source.is_dir() else source.parent
        places = plan_outputs(source, out, self.config.skip_bad)
        masks = self._masks(list(places), root)
        written = []
        for group in pairs.by_folder(list(places), root).values():
            for file, picture in zip(group, self._pictures(group, masks), strict=True):
                written.append(places[file].with_name(places[file].name + lossless_suffix(picture)))
                write_picture(written[-1], picture)
        return written

    def _restore(self, given: Floats) -> Floats:
        if self.config.job == "video":
            return np.stack(list(self._in_windows(len(given), lambda part: given[part])))
        return self._in_tiles(given)

    def _in_tiles(self, given: Floats) -> Floats:
        if min(given.shape[-2:]) < 2:
            raise InputError("--input: an image must have at least 2 pixels a side.")
        return run_tiled(lambda tile: self.forward(tile[None])[0][0], given, self.cuts)

    def _in_windows(self, count: int, read: Callable[[slice], Floats]) -> Iterator[Floats]:
        """A clip's restored frames. Windows of time fade into each other, and only one is held in memory."""
        size = self.config.tile_frames
        overlap = size // 3
        rising = (np.arange(overlap, dtype=np.float32).reshape(-1, 1, 1, 1) + 1) / (overlap + 1)
        tail = None
        for start in range(0, max(count - overlap, 1), size - overlap):
            frames = np.array(self._in_tiles(read(slice(start, start + size))))
            if tail is not None:
                frames[:overlap] = tail + rising * (frames[:overlap] - tail)
            tail = frames[-overlap:]
            yield from frames if start + size >= count else frames[:-overlap]

    def _pictures(self, files: Sequence[Path], masks: dict[Path, Path]) -> Iterator[Picture]:
        if self.config.job == "inpaint":
            yield from (self._inpaint(file, masks.get(file)) for file in files)
        elif self.config.job == "video":
            pairs.sound_clips([pairs.Clip(tuple(files))], 1, skip_bad=False)
            frames = self._in_windows(
                len(files), lambda part: np.stack([self._values(read_picture(file)) for file in files[part]])
            )
            yield from map(self._finish, map(read_picture, files), frames)
        else:
            for picture in map(read_picture, files):
                yield self._finish(picture, self._in_tiles(self._values(picture)))

    def _values(self, picture: Picture) -> Floats:
        return degradations.to_channels(_planes(picture), self.config.colours)

    def _finish(self, picture: Picture, output: Floats, colour: Floats | None = None) -> Picture:
        """The output in the picture's own colours and depth. A luma network's chroma is `colour`'s."""
        channels = picture.pixels.shape[2]
        if channels < len(output):
            output = output.mean(0, keepdims=True)
        elif channels > len(output):
            colour = resize(_planes(picture), self.config.zoom) if colour is None else colour
            output = degradations.with_luma(colour, output)
        return picture.with_values(output.transpose(1, 2, 0))

    def _inpaint(self, file: Path, mask: Path | None) -> Picture:
        picture = read_picture(file)
        if mask:
            holes = degradations.holes_of(_planes(read_picture(mask)))
            if (size := holes.shape[1:]) != (wanted := picture.pixels.shape[:2]):
                raise InputError(
                    f"{mask} is {pairs.size_text(size)}, but {file} is {pairs.size_text(wanted)}."
                )
        elif picture.alpha is not None and (clear := picture.alpha <= picture.alpha.max() / 2).any():
            holes = clear[None].astype(np.float32)
            picture = attrs.evolve(picture, alpha=None)
        else:
            raise InputError(f"{file}: has no transparent pixels to fill. Give its mask with --holes.")
        colour = degradations.mean_fill(degradations.with_holes(_planes(picture), holes))
        return self._finish(
            picture, self._in_tiles(degradations.with_holes(self._values(picture), holes)), colour
        )

    def _masks(self, files: Sequence[Path], root: Path) -> dict[Path, Path]:
        if self.config.holes is None:
            return {}
        source = Path(self.config.holes)
        found = require_images(source, "--holes")
        if source.is_file():
            return dict.fromkeys(files, source)
        masks: dict[Path, Path] = {}
        groups = pairs.by_folder(found, source)
        for folder, group in pairs.by_folder(files, root).items():
            masks |= pairs.match(group, groups.get(folder, []))[0]
        if missing := [file for file in files if file not in masks]:
            raise InputError(f"--holes {source}: has no mask for {missing[0]}. Name each mask as its image.")
        return masks


def _planes(picture: Picture) -> Floats:
    return picture.to_float().transpose(2, 0, 1)
