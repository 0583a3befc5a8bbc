"""Calling a kernel without MindSpore, and comparing what it gives with NumPy's float64."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
TOLERANCE = 1e-4
_STEP = 1e-7  # of a finite difference


class Mismatch(Exception):
    """A kernel has computed something else."""


class Trial:
    """One round of the self-test: a library, random numbers, and the sizes that the checks take."""

    def __init__(
        self,
        library: str,
        rng: np.random.Generator,
        images: int,
        channels: int,
        outputs: int,
        height: int,
        width: int,
        threads: int,
    ) -> None:
        self.library, self.rng, self.threads = ctypes.CDLL(library), rng, threads
        self.shape, self.outputs = (images, channels, height, width), outputs
        self.kernel = ""  # the last one called

    def noise(self, *shape: int, spread: float = 1.0) -> Array:
        return self.rng.standard_normal(shape, np.float32) * np.float32(spread)

    def call(self, name: str, inputs: Sequence[Any], *shapes: Sequence[int]) -> list[Array]:
        """The outputs, of `shapes`. The kernel gets float32 arrays themselves, and so can change them."""
        outputs = [np.full(shape, np.nan, np.float32) for shape in shapes]
        arrays = [np.ascontiguousarray(array, np.float32) for array in inputs] + outputs
        count, sides = len(arrays), [(ctypes.c_int64 * array.ndim)(*array.shape) for array in arrays]
        self.kernel = name
        self.library.set_threads(self.threads)
        getattr(self.library, name)(
            count,
            (ctypes.c_void_p * count)(*[array.ctypes.data for array in arrays]),
            (ctypes.c_int * count)(*[array.ndim for array in arrays]),
            (ctypes.c_void_p * count)(*map(ctypes.addressof, sides)),
            (ctypes.c_char_p * count)(*[b"float32"] * count),
            None,
            None,
        )
        return outputs

    def expect(self, found: ArrayLike, expected: ArrayLike, tolerance: float = TOLERANCE) -> None:
        """Raises `Mismatch` unless the two agree within `tolerance` of the largest value, or of 1.

        What is not finite must be the same.
        """
        expected = np.asarray(expected, float)
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        if not np.allclose(found, expected, 0, tolerance * largest, equal_nan=True):
            raise Mismatch(f"{self.kernel} differs from NumPy at the size {self.shape}")

    def expect_gradients(
        self,
        found: Sequence[Array],
        function: Callable[..., Array],
        inputs: Sequence[Array],
        dy: Array,
        tolerance: float = TOLERANCE,
    ) -> None:
        """Each input's gradient against the slope of `function` along a random direction."""
        exact = [array.astype(float) for array in inputs]
        start = function(*exact)
        least = max(1, *(np.linalg.norm(grad) / 20 for grad in found))  # Some gradients are sums that cancel.
        for i, grad in enumerate(found):
            direction = self.rng.choice([-1.0, 1.0], grad.shape)
            moved = function(*exact[:i], exact[i] + _STEP * direction, *exact[i + 1 :])
            scale = max(np.linalg.norm(grad), least)
            self.expect(
                (grad * direction).sum() / scale, ((moved - start) * dy).sum() / _STEP / scale, tolerance
            )

    def differentiable(
        self,
        name: str,
        function: Callable[..., Array],
        inputs: Sequence[Array],
        constants: Sequence[Any],
    ) -> None:
        """Checks a kernel of (inputs..., constants...), and `<name>Grad`, which takes dy after those."""
        expected = function(*[array.astype(float) for array in inputs])
        self.expect(self.call(name, [*inputs, *constants], expected.shape)[0], expected)
        dy = self.noise(*expected.shape)
        grads = self.call(f"{name}Grad", [*inputs, *constants, dy], *[array.shape for array in inputs])
        self.expect_gradients(grads, function, inputs, dy)
