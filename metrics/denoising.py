"""The score of denoising."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import attrs
import numpy as np

from stepcell.metrics.fidelity import Fidelity, mean_scores
from stepcell.runtime.metric import Baseline, Breakdown, Metric, Scores
from stepcell.runtime.samples import Sample

Score = Mapping[str, float]
MOST_LISTED = 24  # images with a row of their own


class HasName(Protocol):
    """A file, a page of one, or a pair of them."""

    @property
    def name(self) -> str: ...


class DenoisingMetric(Metric):
    """PSNR and SSIM of each clipped output, then their means, beside those of the unclipped noisy input."""

    main = "psnr"

    def __init__(self, files: Sequence[HasName], protocol: str) -> None:
        self.names, self.protocol = [file.name for file in files], protocol

    def record(self, index: int, sample: Sample, prediction: Any) -> tuple[Score, Score]:
        noisy, clean = sample
        return Fidelity().score(prediction, clean), Fidelity(clip=False).score(noisy, clean)

    def summarise(self, records: Sequence[tuple[Score, Score]]) -> Scores:
        model, noisy = zip(*records, strict=True)
        listed = len(set(self.names)) == len(model) <= MOST_LISTED
        details = dict(zip(self.names, model, strict=True)) if listed else {}
        return Scores(mean_scores(model), self.protocol, Baseline("noisy input", mean_scores(noisy)), details)

    def breakdown(self, records: Sequence[tuple[Score, Score]]) -> Breakdown:
        columns = {key: [model[key] for model, _ in records] for key in records[0][0]}
        return Breakdown(samples=columns | {"noisy psnr": [noisy["psnr"] for _, noisy in records]})


class NoiseLeft(Metric):
    """The squared error over the noise's variance, without clean images: Stein's unbiased estimate, by a probe.

    Args:
        probe: The deviation of a sample's probe, over the noise's.
        pairs: Scores the samples that are (noisy, clean). They do not pick the best weights.
    """

    main = "noise_left"
    higher_is_better = False

    def __init__(self, probe: float, pairs: DenoisingMetric, protocol: str) -> None:
        self.probe, self.pairs, self.protocol = probe, pairs, protocol

    def record(self, index: int, sample: Sample, prediction: Any) -> float | tuple[Score, Score]:
        if len(sample) == 2:
            return self.pairs.record(index, sample, prediction)
        probed, probe, [variance] = sample
        change = prediction.astype(float) - (probed - probe)
        passed = np.mean(probe * change) / np.mean(np.square(probe, dtype=float))
        # Without its second term, the probe that gets through would count as a change.
        return float(np.mean(change**2) / variance - passed * self.probe**2 + 2 * passed - 1)

    def summarise(self, records: Sequence[Any]) -> Scores:
        left = {self.main: float(np.mean([record for record in records if isinstance(record, float)]))}
        pairs = [record for record in records if not isinstance(record, float)]
        scores = self.pairs.summarise(pairs) if pairs else Scores({})
        noisy = Baseline(
            "noisy input", {self.main: 1.0, **(scores.baseline.metrics if scores.baseline else {})}
        )
        return attrs.evolve(
            scores, metrics={**left, **scores.metrics}, protocol=self.protocol, baseline=noisy
        )
