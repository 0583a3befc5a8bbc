"""The score of denoising."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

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
