"""Whether a network runs on a picture whole or in tiles, and whether the picture fits into memory at all."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.datasets.imaging.tiling import Array, Tile, run_tiled
from stepcell.runtime.errors import InputError
from stepcell.trainers.engine.memory import memory_limit, peak_of, runtime_memory

Shape = tuple[int, ...]
Run = Callable[[Array], Array]

# Bytes of activations. They are fixed, so that a result depends neither on the machine's memory nor on its load.
WHOLE_BUDGET, TILE_BUDGET = 4 * 10**9, 10**9
_SMALL = 256 * 256  # pixels, in all frames, that are run without measuring the network
_PROBE = 64  # the side of the input that measures it
_LEAST_OVERLAP = 8
_MOST_EXACT = 1024  # the side of tiles that change nothing, where their overlap is a few per cent
_WORKSPACE = 1.25  # Kernels take memory beside their outputs.
# Bytes for each value of the input and of the result: floats, the stored pixels, and the encoder's copy.
_PER_INPUT, _PER_RESULT = 20, 7
_PER_CHROMA = 5  # more for the result of a luma network, whose colours are enlarged and mixed in


@attrs.frozen(eq=False)
class Tiling:
    """Shapes are those of one sample of the network's input: (C, H, W) or (T, C, H, W). Make one with `of`."""

    tile: Tile
    """Of both sides, so its axis is ignored. An export has its size."""
    is_given: bool
    """Whether `--tile` asked for it."""
    is_exact: bool
    """Whether its margin covers the receptive field. Then tiles save memory, and change nothing."""
    channels: int | None
    """Of the network's input, where that is known beforehand."""
    frames: int | None
    """The most that a network for clips sees at once."""
    only_side: int | None = None
    """The largest side that the network takes, if it has one."""
    _measured: dict[Shape, tuple[float, int]] = attrs.field(factory=dict, init=False)

    @classmethod
    def of(
        cls,
        network: nn.Cell,
        given: int | None,
        usual: int = 256,
        margin: int = 0,
        receptive_field: int | None = None,
        channels: int | None = None,
        frames: int | None = None,
    ) -> "Tiling":
        """Tiles of the `given` side, or else of the `usual` one. Without a `margin`, they fade into each other."""
        only = getattr(network, "only_side", None)
        given = given or only
        side, multiple = given or usual, getattr(network, "size_multiple", 1)
        if side <= (overlap := 2 * margin or 3 * _LEAST_OVERLAP):
            raise InputError(f"--tile must be > {overlap}, the overlap of this network's tiles, not {side}.")
        if only and side > only:
            raise InputError(
                f"--tile must be at most {only}, the size that this network is fixed to, not {side}."
            )
        tile = Tile(-1, side, margin, multiple=multiple) if margin else _blended(side, multiple)
        seen = receptive_field or getattr(network, "receptive_field", None)
        return cls(tile, bool(given), seen is not None and seen <= tile.margin, channels, frames, only)

    @property
    def side(self) -> int:
        return self.tile.size

    def run(self, run: Run, batch: Array, warn: Callable[[str], None]) -> Array:
        """`run(batch)`, for (N, ..., H, W)."""
        self._require_room(run, batch.shape[1:], min(batch.shape[-3], 3), "A picture")
        tiles, (height, width) = self._tiles(run, batch.shape[1:]), batch.shape[-2:]
        if tiles and not (self.is_exact or self.only_side):
            side = max(tile.size for tile in tiles)
            warn(
                f"A picture of {width}x{height} is cut into tiles of {side}, and this network sees past "
                f"their overlap, so the result differs from the whole picture's. With enough memory, "
                f"--tile {max(height, width)} runs it whole."
            )
        if not tiles or len(batch) == 1:
            return run_tiled(run, batch, tiles)
        return np.concatenate([run_tiled(run, sample[None], tiles) for sample in batch])

    def example(self, given: Array) -> NDArray[Any]:
        """A batch of one tile, cut or mirrored from the sample `given`, so that `--tile` sets the exported size."""
        shape = (*([self.frames] if self.frames else []), given.shape[-3], self.side, self.side)
        part = given[tuple(map(slice, shape))]
        missing = [(0, full - side) for full, side in zip(shape, part.shape, strict=True)]
        return np.pad(part, missing, "symmetric")[None]

    def require_room_for(self, run: Run, picture: Shape, frames: int, name: str) -> None:
        """Refuse a picture (H, W, colours), one of so many `frames`, that needs more memory than there is."""
        if self.channels:
            leading = (min(frames, self.frames), self.channels) if self.frames else (self.channels,)
            self._require_room(run, (*leading, *picture[:2]), picture[2], name)

    def _tiles(self, run: Run, shape: Shape) -> list[Tile]:
        """For `run_tiled`. There are none for a picture that is run whole."""
        tile, area = self.tile, shape[-2] * shape[-1]
        if max(shape[-2:]) <= tile.size if self.is_given or self.is_exact else _is_small(shape):
            return []
        pixel_bytes, scale = self._measure(run, shape[:-2])
        if not scale and self.is_given:
            raise InputError("--tile: needs a network whose output grows with its input, pixel for pixel.")
        if self.is_given:
            return [attrs.evolve(tile, axis=axis, scale=scale) for axis in (-2, -1)]
        side = math.isqrt(int(TILE_BUDGET / pixel_bytes))
        side = max(side - side % _PROBE, _PROBE)
        if self.is_exact:  # The result is the same in any tiles, so they are those that overlap least.
            tile = attrs.evolve(tile, size=max(min(side, _MOST_EXACT), tile.size))
        else:
            tile = _blended(side, tile.multiple)
        if not scale or (area <= tile.size**2 if self.is_exact else pixel_bytes * area <= WHOLE_BUDGET):
            return []
        return [attrs.evolve(tile, axis=axis, scale=scale).evened(shape[axis]) for axis in (-2, -1)]

    def _require_room(self, run: Run, shape: Shape, colours: int, name: str) -> None:
        if _is_small(shape):
            return
        *leading, height, width = shape
        tiles, (pixel_bytes, scale) = self._tiles(run, shape), self._measure(run, shape[:-2])
        sides = [min(shape[tile.axis], tile.size) for tile in tiles] or [height, width]
        result = _PER_RESULT + _PER_CHROMA if colours > leading[-1] else _PER_RESULT
        pictures = math.prod(leading[:-1]) * height * width * colours * (_PER_INPUT + result * scale**2)
        network, limit, runtime = pixel_bytes * math.prod(sides), memory_limit(), runtime_memory()
        if (need := runtime + pictures + network) <= limit:
            return
        spare = max(limit - runtime - pictures, 0)
        if side := spare and math.isqrt(int(spare / pixel_bytes)) // _PROBE * _PROBE:
            fix = f"Pass --tile {side}"
        else:
            most = height * width * max(limit - runtime - min(network, TILE_BUDGET), 0) / pictures
            fix = f"Cut or shrink it to {most / 1e6:.2g} megapixels" if most else "Take a smaller picture"
        raise InputError(
            f"{name}: restoring {width}x{height} to {width * scale}x{height * scale} needs about "
            f"{need / 1e9:,.1f} GB, and this process may use {limit / 1e9:,.1f} GB. {fix}, or give it more memory."
        )

    def _measure(self, run: Run, leading: Shape) -> tuple[float, int]:
        """On a small input: the bytes of activations for each pixel, and the network's scale, or 0 if it has none."""
        if leading not in self._measured:
            side = self.only_side or _PROBE
            probe, sides = np.zeros((1, *leading, side, side), np.float32), list[int]()
            try:
                peak = peak_of(partial(_note_side, run, probe, sides))
            except (ValueError, RuntimeError):  # A user's network may take one size alone.
                peak, sides = 0, [0]
            scale = 0 if sides[0] % side else sides[0] // side
            self._measured[leading] = _WORKSPACE * (probe.nbytes + peak) / side**2, scale
        return self._measured[leading]


def _note_side(run: Run, probe: Array, sides: list[int]) -> None:
    sides.append(run(probe).shape[-1])


def _blended(side: int, multiple: int) -> Tile:
    """The margin covers all that FSRCNN sees. The blend is for networks that see further."""
    overlap = max(_LEAST_OVERLAP, side // 16)
    return Tile(-1, side, overlap, blend=overlap, multiple=multiple)


def _is_small(shape: Shape) -> bool:
    return math.prod(shape) // shape[-3] <= _SMALL
