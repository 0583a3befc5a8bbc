"""The one loop that writes predictions: plan the names, skip what is done, then read, predict and write."""

import json
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import attrs

from stepcell.datasets.imaging.images import Page, pages, read_picture
from stepcell.datasets.imaging.picture import TimedPicture
from stepcell.runtime.errors import InputError
from stepcell.runtime.events import Listener, Progressed
from stepcell.runtime.io.written import OutputFolder
from stepcell.trainers.prediction.delivery import Delivery
from stepcell.trainers.prediction.items import Done, Input, Item
from stepcell.trainers.prediction.journal import Journal, Results
from stepcell.trainers.prediction.listing import skip_or_refuse
from stepcell.trainers.prediction.results import Found
from stepcell.trainers.prediction.threads import read_ahead, write_behind

log = logging.getLogger(__name__)


@attrs.define
class Job:
    folder: OutputFolder
    delivery: Delivery
    predict: Callable[[Iterable[Item]], Iterator[tuple[Item, Any]]]
    factor: int
    """The results of each picture."""
    listener: Listener | None
    _outputs: dict[Input, list[str]] = attrs.field(init=False)
    _journal: Journal = attrs.field(init=False)
    _progress: "_Progress" = attrs.field(init=False)

    def run(
        self, source: Path, model: str, inputs: list[Input], clips: list[list[Input]], reports: Sequence[str]
    ) -> tuple[Results, list[str]]:
        """What was found in the images, and the names of the files made, by this job or by the one that it resumes."""
        config, images = self.delivery.config, [given for given in inputs if given.kind == "image"]
        self._outputs = self.delivery.names(inputs, self.factor)
        self.folder.reserve(chain(reports, *self._outputs.values()), (given.path for given in inputs))
        self._journal = Journal(self.folder, source, model, config.resume, inputs, clips)
        left = {given for given in inputs if not self._journal.is_done(given, self._outputs[given])}
        clips = [clip for clip in clips if not left.isdisjoint(clip)]
        left.update(*clips)
        if config.resume:
            skipped = f"{len(inputs) - len(left):,} of {len(inputs):,}"
            log.info("Resuming: %s inputs are done already with these weights and settings.", skipped)
        counts = {given: self._count(given, others=len(inputs) > 1) for given in inputs if given in left}
        unit = "frames" if any(given.kind == "video" for given in left) else "images"
        self._progress = _Progress(self.factor * sum(counts.values()), unit, self.factor)

        for sequence in clips or [[image for image in images if image in left]]:
            self._images(sequence)
        for given in (given for given in counts if given.kind != "image" and given in self._outputs):
            try:
                (self._video if given.kind == "video" else self._stack)(given)
            except InputError as error:
                skip_or_refuse(error, config.skip_bad, others=len(inputs) > 1)
                del self._outputs[given]
        return Results(self._journal, images), list(chain(*self._outputs.values()))

    def _count(self, given: Input, others: bool) -> int:
        """A video's damage is found here, before any work is done."""
        skip_bad = self.delivery.config.skip_bad
        try:
            return given.clip.verify(skip_bad) if given.clip else given.count
        except InputError as error:
            skip_or_refuse(error, skip_bad, others and skip_bad)
        del self._outputs[given]
        return 0

    def _images(self, inputs: Sequence[Input]) -> None:
        with read_ahead(self._item(given, given.path) for given in inputs) as items, write_behind() as later:
            for number, (item, result) in enumerate(self._results(items)):
                later(self._write_image, number % self.factor, item, result)

    def _write_image(self, part: int, item: Item, result: Any) -> None:
        assert item.input is not None
        names = self._outputs[item.input]
        for name in names[part :: self.factor]:
            with self.folder.writing(name) as partial:
                self.delivery.write_image(partial, name, result, item)
        if part == self.factor - 1:
            height, width = item.picture.pixels.shape[:2]
            records = result.records() if isinstance(result, Found) else []
            self._journal.add(Done(item.input, (width, height), records), names)

    def _stack(self, given: Input) -> None:
        [name] = self._outputs[given]
        with (
            read_ahead(self._item(given, page) for page in pages(given.path)) as items,
            self.folder.writing(name) as partial,
        ):
            self.delivery.write_stack(partial, self._results(items), given.count * self.factor)
        self._journal.add(Done(given, (0, 0), []), [name])

    def _video(self, given: Input) -> None:
        assert given.clip is not None
        with ExitStack() as stack:
            partial, *others = (
                stack.enter_context(self.folder.writing(name)) for name in self._outputs[given]
            )
            add_frame = stack.enter_context(self.delivery.clip_writer(partial, given.clip, self.factor))
            lines = stack.enter_context(others[0].open("w", encoding="utf-8")) if others else None

            def write(number: int, item: Item, result: Any) -> None:
                duration = item.duration / self.factor
                start = item.time + number % self.factor * duration
                add_frame(TimedPicture(self.delivery.finished(result, item), start, duration))
                if lines:
                    line = {"frame": number, "time": round(float(start), 6), "objects": result.records()}
                    print(json.dumps(line), file=lines)

            frames = (
                Item(frame.picture, str(given.path), given.given, given, frame.time, frame.duration)
                for frame in given.clip.frames()
            )
            with read_ahead(frames) as items, write_behind() as later:
                for number, pair in enumerate(self._results(items)):
                    later(write, number, *pair)
        self._journal.add(Done(given, given.clip.size[::-1], []), self._outputs[given])

    def _item(self, given: Input, source: Path | Page) -> Item:
        bits = self.delivery.config.bit_depth or given.bit_depth
        return Item(read_picture(source, exif=given.upright, bit_depth=bits), str(source), given.given, given)

    def _results(self, items: Iterable[Item]) -> Iterator[tuple[Item, Any]]:
        for item, result in self.predict(map(self._progress.started, items)):
            self.delivery.require_kind(result)
            yield item, result
            event = self._progress.finished()
            if self.listener:
                self.listener(event)


@attrs.define
class _Progress:
    total: int
    unit: str
    factor: int
    done: int = 0
    taken: int = 0
    began: float = attrs.field(factory=time.monotonic)

    def started(self, item: Item) -> Item:
        self.taken += self.factor
        return item

    def finished(self) -> Progressed:
        self.done += 1
        self.total = max(self.total, self.done)
        # A batch's results come all at once, so its first one has taken the time of all.
        computed = max(self.done, self.taken - self.factor)
        left = (time.monotonic() - self.began) / computed * max(self.total - computed, 0)
        return Progressed(self.done, self.total, self.unit, left)
