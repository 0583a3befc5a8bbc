"""How noisy a picture is, from the picture alone."""

import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.imaging.images import Picture

MAX_BLOCKS, MIN_BLOCKS = 65_536, 256
_MEDIAN_OF_UNIT_NOISE = 0.6745


def estimate_sigma(picture: Picture) -> float | None:
    """The deviation of white noise in grey levels of 255, or None if too little of the picture can tell.

    The estimator is Donoho and Johnstone's: the median size of the finest diagonal Haar coefficients.
    """
    height, width = (side // 2 for side in picture.pixels.shape[:2])
    step = 2 * max(int((height * width / MAX_BLOCKS) ** 0.5), 1)
    corners = [np.s_[y : 2 * height : step, x : 2 * width : step] for y in (0, 1) for x in (0, 1)]
    a, b, c, d = (picture.pixels[corner].astype(np.float32) / picture.white for corner in corners)
    usable = np.abs((a + b + c + d) / 4 - 0.5) < 0.35  # near black and white, clipping hides the noise
    if picture.alpha is not None:
        usable &= np.all([picture.alpha[corner] > 0 for corner in corners], axis=0)[..., None]
    if usable.sum() < MIN_BLOCKS:
        return None
    return float(255 * np.median(np.abs(a - b - c + d)[usable] / 2) / _MEDIAN_OF_UNIT_NOISE)


def with_chroma_noise(planes: NDArray[np.float32], sigma: float) -> NDArray[np.float32]:
    """Three equal planes with noise of `sigma`, given seeded colour noise that leaves their mean as it is.

    A colour denoiser takes noise that all channels share for detail. This makes it independent in each.
    """
    noise = np.random.default_rng(0).standard_normal(planes.shape, np.float32)
    return np.asarray(planes + (noise - noise.mean(0)) * np.float32(3**0.5 * sigma / 255))
