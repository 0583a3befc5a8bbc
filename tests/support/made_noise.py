"""Scenes, and noise whose level and correlation are known."""

import cv2
import numpy as np


def scene(side=128, seed=0, channels=1):
    """(H, W, C) from 0.2 to 0.8: smooth, with a few edges."""
    rng = np.random.default_rng(seed)
    smooth = cv2.resize(
        rng.random((4, 4, channels), np.float32), (side, side), interpolation=cv2.INTER_LINEAR
    )
    values = 0.3 + 0.4 * smooth.reshape(side, side, channels)
    for top, left in rng.integers(0, side - 20, (4, 2)):
        values[top : top + 20, left : left + 20] += rng.choice([-0.05, 0.05])
    return values.clip(0.2, 0.8)


def noise(shape, sigma, seed=0, box=1):
    """Of `sigma` grey levels. Summed over a `box`, neighbours correlate by 1 - 1 / box."""
    white = np.random.default_rng([seed, 1]).standard_normal(shape, np.float32)
    summed = cv2.boxFilter(white, -1, (box, box), normalize=False, borderType=cv2.BORDER_REFLECT)
    return summed.reshape(shape) * np.float32(sigma / 255 / box)


def shot(sigma=10, box=1, side=128, seed=0, channels=1):
    """A noisy picture of bytes."""
    clean = scene(side, seed, channels)
    return (255 * (clean + noise(clean.shape, sigma, seed, box))).round().clip(0, 255).astype(np.uint8)
