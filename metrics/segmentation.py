"""Mean intersection over union."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepcell.runtime.metric import Baseline, Breakdown, Metric, Scores
from stepcell.runtime.samples import Sample


class MeanIoU(Metric):
    """Of scores (classes, H, W) against a sample's mask (H, W), in which -1 does not count."""

    main = "miou"

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes

    def record(self, index: int, sample: Sample, prediction: Any) -> NDArray[np.int64]:
        """The counts of pixels, by true and by predicted class."""
        count, counts = len(self.classes), sample[1] >= 0
        pairs = count * sample[1][counts] + prediction.argmax(0)[counts]
        return np.bincount(pairs, minlength=count**2).reshape(count, count)

    def summarise(self, records: Sequence[NDArray[np.int64]]) -> Scores:
        confusion = np.sum(records, axis=0)
        ious, truth = _ious(confusion), confusion.sum(1)
        baseline = Baseline("the commonest class", {"miou": truth.max() / truth.sum() / (truth > 0).sum()})
        table = {
            name: {"iou": iou} for name, iou in zip(self.classes, ious.tolist(), strict=True) if iou >= 0
        }
        return Scores(
            {"miou": float(np.nanmean(ious))},
            "all pixels pooled, then the mean over classes",
            baseline,
            table,
        )

    def breakdown(self, records: Sequence[NDArray[np.int64]]) -> Breakdown:
        return Breakdown(
            {"miou": [float(np.nanmean(_ious(one))) if one.any() else np.nan for one in records]}
        )


def _ious(confusion: NDArray[np.int64]) -> NDArray[np.float64]:
    """NaN for a class that is neither there nor predicted."""
    both = confusion.diagonal()
    either = confusion.sum(0) + confusion.sum(1) - both
    return np.where(either > 0, both / np.maximum(either, 1), np.nan)
