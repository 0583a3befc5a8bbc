"""PSNR and SSIM as the restoration papers compute them. Images are (C, H, W), and 1 is white."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray
from skimage.metrics import structural_similarity

Image = NDArray[np.floating[Any]]

MAX_PSNR = 100.0  # of equal images, so that means and JSON stay finite
SSIM_WINDOW = 11
_BAND = 256  # rows


def psnr(output: Image, target: Image) -> float:
    """The PSNR in decibels. NaN in an image gives NaN."""
    error = np.mean(np.square(output - target), dtype=np.float64)
    return float(-10 * np.log10(np.maximum(error, 10 ** (-MAX_PSNR / 10))))


def ssim(output: Image, target: Image) -> float:
    """The SSIM of Wang et al. (2004): an 11x11 Gaussian window of sigma 1.5, the valid region, the channels' mean.

    In an image smaller than the window, the border that is left out shrinks to fit.
    """
    lost = (min(SSIM_WINDOW, *target.shape[1:]) - 1) // 2 * 2
    total = 0.0
    # In bands: the whole of a 12-megapixel image would take 1.5 GB.
    for top in range(0, target.shape[1] - lost, _BAND):
        ours, theirs = (image[:, top : top + _BAND + lost].astype(np.float64) for image in (output, target))
        total += (ours.shape[1] - lost) * structural_similarity(
            ours,
            theirs,
            win_size=lost + 1,
            data_range=1.0,
            channel_axis=0,
            gaussian_weights=True,
            sigma=1.5,
            use_sample_covariance=False,
        )
    return float(total / (target.shape[1] - lost))


def mean_scores(scores: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {name: float(np.mean([score[name] for score in scores])) for name in scores[0]}


def y_channel(image: Image) -> Image:
    """BT.601 studio-range Y (1, H, W) of an RGB image, unrounded. A grey image is used as it is."""
    if image.shape[0] == 1:
        return image
    luma: Image = (16 + np.tensordot([65.481, 128.553, 24.966], image, 1)[None]) / 255
    return luma


@attrs.frozen
class Fidelity:
    """What is done to both images before they are compared, in this order."""

    clip: bool = True  # to [0, 1]
    rounded: bool = False  # to 8 bits
    y_only: bool = False
    border: int = 0  # pixels left out on every side

    def score(self, output: Image, target: Image) -> dict[str, float]:
        """The `psnr` and `ssim` of one image."""
        output, target = self._prepare(output), self._prepare(target)
        return {"psnr": psnr(output, target), "ssim": ssim(output, target)}

    def describe(self) -> str:
        """The protocol in words, for the line beside a score."""
        parts = ["Y channel"] if self.y_only else []
        if self.rounded:
            parts.append("rounded to 8 bits")
        return ", ".join([*parts, f"{self.border}-pixel border crop" if self.border else "no border crop"])

    def _prepare(self, image: Image) -> Image:
        if self.clip:
            image = np.clip(image, 0, 1)
        if self.rounded:
            image = np.rint(image * 255) / 255
        if self.y_only:
            image = y_channel(image)
        height, width = image.shape[1:]
        return image[:, self.border : height - self.border, self.border : width - self.border]
