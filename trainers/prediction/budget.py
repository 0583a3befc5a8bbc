"""Whether a restorer runs a picture whole or in tiles, and whether the picture fits into memory at all."""

import math
from collections.abc import Callable
from functools import partial

import attrs
import numpy as np
from mindspore import nn

from stepcell.datasets.imaging.tiling import Array, Cut
from stepcell.runtime.errors import InputError
from stepcell.trainers.engine.memory import memory_limit, peak_of, runtime_memory

Shape = tuple[int, ...]
Run = Callable[[Array], Array]

# Bytes of activations. They are fixed, so that a result depends neither on the machine's memory nor on its load.
WHOLE_BUDGET, TILE_BUDGET = 4 * 10**9, 10**9
_SMALL = 256 * 256  # pixels, in all frames, that are run without measuring the network
_PROBE = 64  # the side of the input that measures it
_WORKSPACE = 1.25  # Kernels take memory beside their outputs.
# Bytes for each value of the input and of the result: floats, the stored pixels, and the encoder's copy.
_PER_INPUT, _PER_RESULT = 16, 7
_PER_CHROMA = 5  # more for the result of a luma network, whose colours are enlarged and mixed in


@attrs.frozen(eq=False)
class Tiling:
    """Shapes are those of one row of the network's input: (C, H, W) or (T, C, H, W)."""

    cut: Cut
    """Of both sides, so its axis is ignored. An export has its size."""
    is_given: bool
    """Whether `--tile` asked for it."""
    is_exact: bool
    """Whether its margin covers all that the network sees. Then tiles save memory, and change nothing."""
    _pixel_bytes: dict[Shape, float] = attrs.field(factory=dict, init=False)

    @classmethod
    def of(cls, network: nn.Cell, cut: Cut, is_given: bool, reach: int | None = None) -> "Tiling":
        """A network may say how far it sees, as `reach`, and its stride, as `multiple`."""
        reach = reach or getattr(network, "reach", None)
        cut = attrs.evolve(cut, multiple=getattr(network, "multiple", 1))
        return cls(cut, is_given, reach is not None and reach <= cut.margin)

    def cuts(self, run: Run, shape: Shape) -> list[Cut]:
        """For `run_tiled`. There are none for a picture that is run whole."""
        cut = self.cut
        if not (self.is_given or self.is_exact):
            if _is_small(shape) or self._activations(run, shape) <= WHOLE_BUDGET:
                return []
            side = math.isqrt(int(TILE_BUDGET / self._activations(run, (*shape[:-2], 1, 1))))
            fitting = blended_cut(max(side - side % _PROBE, _PROBE), cut.scale)
            cut = attrs.evolve(fitting, multiple=cut.multiple)
        return [attrs.evolve(cut, axis=axis) for axis in (-2, -1)]

    def require_room(self, run: Run, shape: Shape, colours: int, name: str) -> None:
        """Raises `InputError` if restoring a picture with so many `colours` needs more memory than there is."""
        if _is_small(shape):
            return
        *leading, height, width = shape
        cuts, scale = self.cuts(run, shape), self.cut.scale
        sides = [min(side, cuts[0].size) if cuts else side for side in (height, width)]
        result = _PER_RESULT + _PER_CHROMA * (colours > leading[-1])
        pictures = math.prod(leading[:-1]) * height * width * colours * (_PER_INPUT + result * scale**2)
        network, limit, runtime = self._activations(run, (*leading, *sides)), memory_limit(), runtime_memory()
        if (need := runtime + pictures + network) <= limit:
            return
        spare = max(limit - runtime - pictures, 0)
        side = math.isqrt(int(spare / self._activations(run, (*leading, 1, 1)))) // _PROBE * _PROBE
        if side:
            fix = f"Pass --tile {side}"
        else:
            most = height * width * max(limit - runtime - min(network, TILE_BUDGET), 0) / pictures
            fix = f"Cut or shrink it to {most / 1e6:.2g} megapixels" if most else "Take a smaller picture"
        raise InputError(
            f"{name}: restoring {width}x{height} to {width * scale}x{height * scale} needs about "
            f"{need / 1e9:,.1f} GB, and this process may use {limit / 1e9:,.1f} GB. {fix}, or give it more memory."
        )

    def _activations(self, run: Run, shape: Shape) -> float:
        """Bytes, in proportion to those of a small input."""
        leading = shape[:-2]
        if leading not in self._pixel_bytes:
            probe = np.zeros((1, *leading, _PROBE, _PROBE), np.float32)
            self._pixel_bytes[leading] = (
                _WORKSPACE * (probe.nbytes + peak_of(partial(run, probe))) / _PROBE**2
            )
        return self._pixel_bytes[leading] * shape[-2] * shape[-1]


def blended_cut(tile: int, scale: int = 1) -> Cut:
    """The margin covers all that FSRCNN sees. The blend is for networks that see further."""
    overlap = max(8, tile // 16)
    return Cut(-1, tile, overlap, scale, overlap)


def _is_small(shape: Shape) -> bool:
    return math.prod(shape) // shape[-3] <= _SMALL
