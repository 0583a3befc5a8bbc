"""The second view of two-view training: an image with another colour cast, lighting and fine texture."""

import numpy as np
from numpy.typing import NDArray
from scipy import fft


def band_weights(height: int, width: int) -> NDArray[np.float32]:
    """How far each DCT coefficient (H, W) may move: the lowest and highest much, those that hold shapes hardly."""
    side = min(height, width)
    low, high = int(0.005 * side), int(0.7 * side)
    band = np.arange(max(height, width))
    weights = np.select(
        [band <= low, band <= high, band <= side],
        [1 - 0.95 * band / max(low, 1), 0.01, 0.3 * (band - high) / (side - high)],
        0.5,
    )
    return weights.astype(np.float32)[np.maximum.outer(band[:height], band[:width])]


def perturb(image: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.uint8]:
    """An image (H, W, C) with each channel's spectrum scaled by 1 + weights * n, for one n ~ N(0, 1) each."""
    spectrum = fft.dctn(image.astype(np.float32), axes=(0, 1), norm="ortho")
    spectrum *= 1 + band_weights(*image.shape[:2])[..., None] * rng.standard_normal(
        image.shape[2], np.float32
    )
    pixels: NDArray[np.float32] = fft.idctn(spectrum, axes=(0, 1), norm="ortho")
    return pixels.clip(0, 255).round().astype(np.uint8)
