"""The face task's scores, with the cosine of raw pixels as their baseline."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import attrs
import cv2
import numpy as np
from numpy.typing import NDArray

from stepcell.metrics import verification
from stepcell.metrics.verification import Flags, Floats, unit
from stepcell.runtime.metric import Baseline, Breakdown, Metric, Scores
from stepcell.runtime.pictures import FigureRow, Panel, Plot
from stepcell.runtime.samples import Sample

Indices = NDArray[np.int64]
Embed = Callable[[Indices], Floats]

HARDEST = 4
THUMBNAIL = 16
_CHUNK = 256


@attrs.frozen(slots=False, eq=False)
class _PairMetric(Metric):
    """Scores pairs of validation samples from their embeddings."""

    pairs: Indices
    """(P, 2): the indices of each pair's samples."""
    same: Flags
    picture: Callable[[int], NDArray[np.uint8]]
    """A sample's image, at the network's size."""
    origin: str
    """Where the pairs come from, for the protocol."""
    least_threshold: float = attrs.field(default=-1.0, kw_only=True)
    """The threshold that is saved with the model is no lower."""
    main = "accuracy"

    def record(self, index: int, sample: Sample, prediction: Floats) -> Floats:
        return prediction

    def summarise(self, records: Sequence[Floats]) -> Scores:
        return self.score(_lookup(records))

    @abstractmethod
    def score(self, embed: Embed) -> Scores:
        """The scores, given the unit vectors (N, E) of any samples."""

    def similarity(self, embed: Embed) -> Floats:
        """Each pair's cosine. Raw pixels are too large to hold for all pairs at once."""
        return np.concatenate([(embed(c[:, 0]) * embed(c[:, 1])).sum(axis=1) for c in _chunks(self.pairs)])

    def worst_margins(self, margins: Floats, count: int) -> Breakdown:
        """For each of `count` faces, the least of its pairs' `margins` (P,), and the number of negative ones."""
        least, faces = np.full(count, np.nan), self.pairs.ravel()
        np.fmin.at(least, faces, margins.repeat(2))
        wrong = np.bincount(faces[margins.repeat(2) < 0], minlength=count)
        return Breakdown({"margin": least.round(4).tolist(), "wrong pairs": wrong.tolist()})

    def panels(self, title: str, places: Indices, similarity: Floats) -> FigureRow:
        return [
            Panel(f"{title}, cosine {similarity[p]:.2f}", np.hstack([self.picture(i) for i in self.pairs[p]]))
            for p in places
        ]


@attrs.frozen(slots=False, eq=False)
class Verification(_PairMetric):
    """10-fold accuracy and true accept rates. The threshold that is best on all pairs goes with the model."""

    def score(self, embed: Embed) -> Scores:
        similarity, same = self.similarity(embed), self.same
        folds = len(np.unique(verification.fold_numbers(same)))
        threshold = verification.safest_threshold(similarity, same)
        return Scores(
            self.measure(similarity) | {"threshold": threshold},
            f"{folds}-fold verification, {same.sum():,} matched and {(~same).sum():,} mismatched; "
            f"{self.origin}",
            Baseline("cosine of raw pixels", self.measure(self.raw_similarity)),
            facts={"threshold": max(threshold, self.least_threshold)},
            pictures=self.pictures(similarity),
        )

    def breakdown(self, records: Sequence[Floats]) -> Breakdown:
        """`margin` is by how much a face's worst pair lies on the right side of the threshold."""
        similarity = self.similarity(_lookup(records))
        threshold = verification.safest_threshold(similarity, self.same)
        return self.worst_margins(np.where(self.same, 1, -1) * (similarity - threshold), len(records))

    def measure(self, similarity: Floats) -> dict[str, float]:
        accuracies = verification.fold_accuracies(similarity, self.same)
        rates = verification.true_accept_rates(similarity, self.same)
        return {
            "accuracy": float(accuracies.mean()),
            "accuracy_std": float(accuracies.std()),
            **{f"tar_at_far_1e-{power}": rate for power, rate in rates.items()},
        }

    @cached_property
    def raw_similarity(self) -> Floats:
        return self.similarity(lambda indices: _pixel_vectors([self.picture(index) for index in indices]))

    def pictures(self, similarity: Floats) -> list[FigureRow]:
        scored = {"model": similarity, "raw pixels": self.raw_similarity}
        curves = {name: verification.roc_curve(scores, self.same) for name, scores in scored.items()}
        kinds = {"one person": self.same, "two people": ~self.same}
        edges = np.linspace(-1, 1, 41)
        counts = {
            name: (edges[1:] - 0.025, np.histogram(similarity[k], edges)[0]) for name, k in kinds.items()
        }
        order = np.argsort(similarity)
        return [
            [
                Plot("ROC", curves, "false accept rate", "true accept rate", log_x=True),
                Plot("Cosines", counts, "cosine", "pairs"),
            ],
            self.panels("one person", order[self.same[order]][:HARDEST], similarity),
            self.panels("two people", order[~self.same[order]][::-1][:HARDEST], similarity),
        ]


@attrs.frozen(slots=False, eq=False)
class Identification(_PairMetric):
    """Rank-1 identification among distractors, both ways (zj2jk and jk2zj), with their mean as `accuracy`."""

    distractors: range
    """The indices of the distractors, which come last. All samples before them are zj or jk images."""

    def score(self, embed: Embed) -> Scores:
        similarity, best_distractors = self.cosines(embed)
        both = np.concatenate([similarity, similarity, *best_distractors.T])
        threshold = verification.safest_threshold(both, np.arange(len(both)) < best_distractors.size)
        hardest = np.argsort(similarity - best_distractors.max(1))[:HARDEST]
        return Scores(
            self.measure(similarity, best_distractors) | {"threshold": threshold},
            f"identification of {len(self.pairs):,} pairs among {len(self.distractors):,} distractors; "
            f"{self.origin}",
            self.baseline,
            facts={"threshold": max(threshold, self.least_threshold)},
            pictures=[self.panels("one person", hardest, similarity)],
        )

    def breakdown(self, records: Sequence[Floats]) -> Breakdown:
        """`margin` is by how much a face's worst pair beats the best distractor of either of its faces."""
        similarity, best_distractors = self.cosines(_lookup(records))
        return self.worst_margins(similarity - best_distractors.max(axis=1), len(records))

    def cosines(self, embed: Embed) -> tuple[Floats, Floats]:
        """Each pair's cosine (P,), and the best distractor's for its zj and its jk image (P, 2)."""
        probes = np.concatenate([embed(chunk) for chunk in _chunks(np.arange(self.distractors.start))])
        nearest = verification.nearest_similarity(probes, map(embed, _chunks(np.array(self.distractors))))
        return self.similarity(probes.__getitem__), nearest[self.pairs]

    def measure(self, similarity: Floats, best_distractors: Floats) -> dict[str, float]:
        zj2jk, jk2zj = np.mean(similarity[:, None] > best_distractors, axis=0).tolist()
        return {"accuracy": (zj2jk + jk2zj) / 2, "zj2jk": zj2jk, "jk2zj": jk2zj}

    @cached_property
    def baseline(self) -> Baseline:
        """The scores of raw pixels, on thumbnails: at full size, they would cost more than the model's."""

        def embed(indices: Indices) -> Floats:
            size = (THUMBNAIL, THUMBNAIL)
            return _pixel_vectors(
                [cv2.resize(self.picture(i), size, interpolation=cv2.INTER_AREA) for i in indices]
            )

        return Baseline(
            f"cosine of raw pixels at {THUMBNAIL}x{THUMBNAIL}", self.measure(*self.cosines(embed))
        )


def _lookup(records: Sequence[Floats]) -> Embed:
    return lambda indices: np.stack([records[index] for index in indices])


def _pixel_vectors(pictures: Sequence[NDArray[np.uint8]]) -> Floats:
    return unit(np.stack(pictures).reshape(len(pictures), -1) - np.float32(127.5))


def _chunks(indices: Indices) -> list[Indices]:
    return [indices[start : start + _CHUNK] for start in range(0, len(indices), _CHUNK)]
