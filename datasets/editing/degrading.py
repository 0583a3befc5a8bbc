"""Carries out a recipe of degradations on frames (T, C, H, W), in which 1 is white.

All frames get the same kernels, sizes and strengths, and each its own noise.
"""

import math
from collections.abc import Callable, Iterator

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import special

from stepcell.datasets.editing.degradations import Floats
from stepcell.datasets.editing.steps import Step, Steps, plain_steps
from stepcell.datasets.imaging.bicubic import resize_to

Generator = np.random.Generator
Size = tuple[int, int]

_OPENCV = {"area": cv2.INTER_AREA, "bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}
_LUMA = np.array([0.299, 0.587, 0.114], np.float32).reshape(3, 1, 1)
_PHOTONS = 256  # that a white pixel gets, at a Poisson noise of 1


def degraded(frames: Floats, steps: Steps, scale: int, rng: Generator) -> Floats:
    """The inputs (T, C, H / scale, W / scale), from 0 to 1.

    A recipe without a `resize` shrinks by MATLAB's bicubic after its first blurs. Any other does at its end.
    """
    height, width = frames.shape[2:]
    sizes = {"target": (height, width), "input": (height // scale, width // scale)}
    resizes = any(step.kind == "resize" for step in plain_steps(steps))
    for step in _chosen_steps(steps, rng):
        if step.kind == "resize":
            factor, base = _draw_number(step, "resize", rng), sizes[_draw_choice(step, "of", "input", rng)]
            size = (max(round(base[0] * factor), 1), max(round(base[1] * factor), 1))
            frames = _resized(frames, size, _draw_choice(step, "method", "matlab", rng))
        elif step.kind in _KERNELS:
            frames = _filtered(frames, _KERNELS[step.kind](step, rng))
        else:
            frames = frames if resizes else _resized(frames, sizes["input"], "matlab")
            frames = _CORRUPTIONS[step.kind](frames.clip(0, 1), step, rng)
    return _resized(frames, sizes["input"], "matlab").clip(0, 1)


def blur_kernel(step: Step, rng: Generator) -> NDArray[np.float64]:
    """A Gaussian, a generalised one with the exponent `beta`, or a `plateau` with soft edges."""
    sigmas, angle = [_draw_number(step, "blur", rng)] * 2, 0.0
    if rng.random() < _draw_number(step, "anisotropic", rng):
        sigmas[1], angle = _draw_number(step, "blur", rng), rng.uniform(-math.pi, math.pi)
    down, across = _kernel_grid(step, math.ceil(4 * max(sigmas)), rng)
    rotated = (across + 1j * down) * np.exp(1j * angle)
    squares = (rotated.real / max(sigmas[0], 1e-3)) ** 2 + (rotated.imag / max(sigmas[1], 1e-3)) ** 2
    with np.errstate(over="ignore"):
        if "plateau" in step.settings:
            return np.asarray(1 / (1 + squares ** _draw_number(step, "plateau", rng)))
        return np.asarray(np.exp(-0.5 * squares ** _draw_number(step, "beta", rng, 1.0)))


def sinc_kernel(step: Step, rng: Generator) -> NDArray[np.float64]:
    """A circular low-pass filter, which rings. Its cutoff is a share of the highest frequency."""
    phases = (
        math.pi * _draw_number(step, "sinc", rng) * np.maximum(np.hypot(*_kernel_grid(step, 10, rng)), 1e-6)
    )
    return np.asarray(special.j1(phases) / phases)


def _chosen_steps(steps: Steps, rng: Generator) -> Iterator[Step]:
    for step in steps:
        if isinstance(step, Step):
            yield step
        else:
            yield from _chosen_steps(step.branches[rng.choice(len(step.branches), p=step.weights)], rng)


def _draw_number(step: Step, name: str, rng: Generator, default: float = 0.0) -> float:
    return float(rng.uniform(*step.settings[name])) if name in step.settings else default


def _draw_choice(step: Step, name: str, default: str, rng: Generator) -> str:
    words: tuple[str, ...] = step.settings.get(name, (default,))
    return words[rng.integers(len(words))]


def _kernel_grid(step: Step, radius: int, rng: Generator) -> NDArray[np.int64]:
    """The places (2, side, side) of a kernel's taps, for an odd side within the step's `size`."""
    if "size" in step.settings:
        low, high = (int(side) // 2 for side in step.settings["size"])
        radius = int(rng.integers(low, high + 1))
    return np.asarray(np.mgrid[-radius : radius + 1, -radius : radius + 1])


def _each_plane(frames: Floats, change: Callable[[Floats], cv2.typing.MatLike]) -> Floats:
    planes = np.stack([change(plane) for plane in frames.reshape(-1, *frames.shape[2:])])
    return np.asarray(planes.reshape(*frames.shape[:2], *planes.shape[1:]), np.float32)


def _filtered(frames: Floats, kernel: NDArray[np.float64]) -> Floats:
    taps = (kernel / kernel.sum()).astype(np.float32)
    taps[np.abs(taps) < 1e-12] = 0  # Denormal numbers are very slow.
    return _each_plane(frames, lambda plane: cv2.filter2D(plane, -1, taps))


def _resized(frames: Floats, size: Size, method: str) -> Floats:
    if frames.shape[2:] == size:
        return frames
    if method == "matlab":
        return resize_to(frames, size)
    return _each_plane(frames, lambda plane: cv2.resize(plane, size[::-1], interpolation=_OPENCV[method]))


def _noise_base(frames: Floats, step: Step, rng: Generator) -> Floats:
    """The frames, or their luma if all colours are to get the same noise."""
    grey = rng.random() < _draw_number(step, "grey", rng) and frames.shape[1] == 3
    return (frames * _LUMA).sum(1, keepdims=True) if grey else frames


def _gaussian(frames: Floats, step: Step, rng: Generator) -> Floats:
    noise = rng.standard_normal(_noise_base(frames, step, rng).shape, np.float32)
    return (frames + noise * np.float32(_draw_number(step, "noise", rng) / 255)).clip(0, 1)


def _poisson(frames: Floats, step: Step, rng: Generator) -> Floats:
    light = _noise_base(frames, step, rng)
    noise = rng.poisson(light * _PHOTONS) / _PHOTONS - light
    return np.asarray(frames + noise * _draw_number(step, "poisson", rng), np.float32).clip(0, 1)


def _jpeg(frames: Floats, step: Step, rng: Generator) -> Floats:
    """The frames after JPEG compression, with the standard tables and 4:2:0 chroma."""
    quality, decoded = [cv2.IMWRITE_JPEG_QUALITY, round(_draw_number(step, "jpeg", rng))], []
    for frame in np.rint(frames * 255).astype(np.uint8)[:, ::-1].transpose(0, 2, 3, 1):
        file = cv2.imencode(".jpg", np.ascontiguousarray(frame), quality)[1]
        decoded.append(np.reshape(cv2.imdecode(file, cv2.IMREAD_UNCHANGED), frame.shape))
    return np.ascontiguousarray(np.stack(decoded).transpose(0, 3, 1, 2)[:, ::-1], np.float32) / np.float32(
        255
    )


_KERNELS = {"blur": blur_kernel, "sinc": sinc_kernel}
_CORRUPTIONS = {"noise": _gaussian, "poisson": _poisson, "jpeg": _jpeg}
