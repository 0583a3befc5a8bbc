"""Predictors that find things in a picture: boxes, poses, faces."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import attrs
import numpy as np

from stepcell.datasets.imaging.images import Picture
from stepcell.datasets.imaging.inputs import ImageLike
from stepcell.datasets.imaging.picture import require_known_white
from stepcell.runtime.io.written import OutputFolder
from stepcell.runtime.samples import Facts, Sample
from stepcell.trainers.configs.layers import Config
from stepcell.trainers.prediction.base import PicturePredictor
from stepcell.trainers.prediction.items import Item
from stepcell.trainers.prediction.results import Found

HELD_PIXELS = 16_000_000  # of the pictures that wait for a batch to fill


class FindingPredictor(PicturePredictor):
    """A picture gives any number of samples, such as tiles or crops. Their predictions make one result."""

    pictures = "pictures/"

    def samples(self, item: Item) -> Sequence[Sample]:
        """What the network runs on. Samples of several pictures share a batch."""
        return [self.prepare(item.pixels)]

    @abstractmethod
    def result(self, item: Item, predictions: list[Any]) -> Found:
        """From what `decode` gave for each of the item's samples."""

    def answers(self, items: Iterable[Item]) -> Iterator[tuple[Item, Found]]:
        for group in self._groups(items):
            inferred = self.infer(sample for _, samples in group for sample in samples)
            for item, samples in group:
                yield item, self.result(item, [found for _, found in islice(inferred, len(samples))])

    def item(self, image: ImageLike) -> Item:
        item = super().item(image)
        if item.picture.pixels.dtype == np.uint16 and item.picture.bit_depth is None:
            require_known_white(item.picture.pixels.max(), item.name)
        return item

    def picture(self, answer: Found) -> Picture:
        return Picture(answer.plot())

    def records(self, answer: Found) -> list[dict[str, Any]]:
        return answer.records()

    def _groups(self, items: Iterable[Item]) -> Iterator[list[tuple[Item, Sequence[Sample]]]]:
        group: list[tuple[Item, Sequence[Sample]]] = []
        count = pixels = 0
        for item in items:
            group.append((item, self.samples(item)))
            count += max(len(group[-1][1]), 1)
            pixels += item.picture.pixels[..., 0].size
            if count >= self.batch_size or pixels >= HELD_PIXELS:
                yield group
                group, count, pixels = [], 0, 0
        yield group


def tuned(config: Config, facts: Facts) -> Config:
    """`config` with the thresholds that validation chose, in place of their defaults."""
    fields = attrs.fields_dict(type(config))
    chosen = facts.get("settings", {}).items()
    return attrs.evolve(
        config, **{n: value for n, value in chosen if getattr(config, n) == fields[n].default}
    )


def write_records(out: OutputFolder, name: str, records: Iterable[dict[str, Any]]) -> None:
    """A JSON list with a record on each line, which is never held whole."""
    with out.writing(name) as partial, partial.open("w", encoding="utf-8") as stream:
        stream.write("[")
        for row, record in enumerate(records):
            stream.write(",\n" * (row > 0) + json.dumps(record))
        stream.write("]")
