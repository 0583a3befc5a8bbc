"""The score of restoration: PSNR and SSIM by the papers' protocol, beside those of a plain answer."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepcell.metrics.fidelity import Fidelity, mean_scores
from stepcell.runtime.errors import InputError
from stepcell.runtime.metric import Baseline, Breakdown, Metric, Scores
from stepcell.runtime.samples import Sample

Floats = NDArray[np.float32]
Score = dict[str, float]


class RestorationMetric(Metric):
    """Scores samples (input, target, grey). Frames are averaged within a clip, then clips or images.

    Args:
        fidelity: The protocol.
        baseline: The name of the answer without a model.
        plain: That answer, from one input (C, H, W).
        data: The data in a few words, for the protocol line.
        centre_only: Score only the middle frame of a clip, as Vimeo90K does.
    """

    main = "psnr"

    def __init__(
        self,
        fidelity: Fidelity,
        baseline: str,
        plain: Callable[[Floats], Floats],
        data: str,
        centre_only: bool = False,
    ) -> None:
        self.fidelity, self.baseline, self.plain = fidelity, baseline, plain
        self.data, self.centre_only = data, centre_only

    def record(self, index: int, sample: Sample, prediction: Any) -> tuple[Score, Score]:
        given, target, output = (array.reshape(-1, *array.shape[-3:]) for array in (*sample[:2], prediction))
        if min(target.shape[-2:]) <= 2 * self.fidelity.border:
            raise InputError(
                f"--border {self.fidelity.border}: leaves nothing of validation image {index + 1}."
            )
        times, grey = [len(target) // 2] if self.centre_only else range(len(target)), bool(sample[2])
        return (
            mean_scores([self._score(output[t], target[t], grey) for t in times]),
            mean_scores([self._score(self.plain(given[t]), target[t], grey) for t in times]),
        )

    def summarise(self, records: Sequence[tuple[Score, Score]]) -> Scores:
        model, plain = (mean_scores(column) for column in zip(*records, strict=True))
        parts = [self.data]
        if self.centre_only:
            parts.append("centre frame")
        if not self.fidelity.y_only:
            parts.append("RGB")
        return Scores(model, ", ".join([*parts, self.fidelity.describe()]), Baseline(self.baseline, plain))

    def breakdown(self, records: Sequence[tuple[Score, Score]]) -> Breakdown:
        """Each image's scores, ranked by the gain over the baseline: a low PSNR alone only marks fine texture."""
        gains = [model[self.main] - plain[self.main] for model, plain in records]
        scores = {name: [model[name] for model, _ in records] for name in records[0][0]}
        return Breakdown({"psnr_gain": gains, **scores})

    def _score(self, output: Floats, target: Floats, grey: bool) -> Score:
        if grey:  # as three equal channels, its Y would span only 219 levels and score 1.3 dB too high
            output, target = output.mean(0, keepdims=True), target[:1]
        return self.fidelity.score(output, target)
