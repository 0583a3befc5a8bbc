"""The one loop that writes predictions: plan the names, skip what is done, then read, answer and write."""

import json
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from stepcell.datasets.imaging.images import Page, pages, read_picture
from stepcell.datasets.imaging.outputs import distinct_names, without_suffix
from stepcell.datasets.imaging.picture import TimedPicture
from stepcell.datasets.imaging.video.reading import Video
from stepcell.runtime.errors import InputError
from stepcell.runtime.events import Progressed
from stepcell.runtime.io.written import OutputFolder
from stepcell.trainers.prediction import prelabels
from stepcell.trainers.prediction.items import Done, Input, Item
from stepcell.trainers.prediction.journal import Journal, Results, fingerprint
from stepcell.trainers.prediction.listing import skip_or_refuse
from stepcell.trainers.prediction.threads import read_ahead, write_behind

if TYPE_CHECKING:
    from stepcell.trainers.prediction.base import PicturePredictor

log = logging.getLogger(__name__)


def write_predictions(predictor: "PicturePredictor", source: Path, out: Path) -> list[Path]:
    """The labels and reports, then what was made from each input, in this run or in the one that it resumes."""
    folder, config = OutputFolder(out), predictor.config
    model = fingerprint(predictor.network, config, predictor.side_inputs)  # before those files are read
    inputs = predictor.inputs(source)
    labelling = prelabels.wanted(predictor.labelling(), config.format, inputs)
    images = [given for given in inputs if given.kind == "image"]
    reports, outputs = list(predictor.reports if images else ()), _plan(predictor, inputs)
    folder.reserve(chain(reports, *outputs.values()), (given.path for given in inputs))
    clips = predictor.sequences(images)
    journal = Journal(folder, source, model, config.resume, inputs, clips)

    left = {given for given in inputs if not journal.is_done(given, outputs[given])}
    clips = [clip for clip in clips if not left.isdisjoint(clip)]
    left.update(*clips)
    if config.resume:
        skipped = f"{len(inputs) - len(left):,} of {len(inputs):,}"
        log.info("Resuming: %s inputs are done already with these weights and settings.", skipped)

    unit = "frames" if any(given.kind == "video" for given in left) else "images"
    counts = {given: given.count for given in left}
    for given in (given for given in inputs if given in left and given.clip):
        try:
            counts[given] = given.clip.verify(config.skip_bad) if given.clip else 0
        except InputError as error:
            if not config.skip_bad:
                raise
            skip_or_refuse(error, config.skip_bad, others=len(inputs) > 1)
            left.remove(given)
            del outputs[given], counts[given]
    total = predictor.factor * sum(counts.values())
    job = _Job(predictor, folder, journal, outputs, total, unit)
    for sequence in clips or [[image for image in images if image in left]]:
        job.images(sequence)
    if images:
        predictor.report(Results(journal, images), folder)
    for given in (given for given in inputs if given in left and given.kind != "image"):
        try:
            (job.video if given.kind == "video" else job.stack)(given)
        except InputError as error:
            skip_or_refuse(error, config.skip_bad, others=len(inputs) > 1)
            del outputs[given]
    labels = (
        [labelling.write(Results(journal, images), source, out, config.format, config.keep_gps)]
        if labelling
        else []
    )
    return [*labels, *(out / name for name in chain(reports, *outputs.values()))]


def _plan(predictor: "PicturePredictor", inputs: Sequence[Input]) -> dict[Input, list[str]]:
    """The files that each input gives: its picture, stack or video, and then a video's JSON lines."""
    pictures = [(given, *wish) for given in inputs for wish in _picture_names(predictor, given)]
    videos = [given for given in inputs if given.kind == "video" and predictor.reports]
    lines = [(given, without_suffix(given.name), ".jsonl") for given in videos]
    outputs: dict[Input, list[str]] = {given: [] for given in inputs}
    for subfolder, wishes in ((predictor.pictures, pictures), ("", lines)):
        owners, stems, suffixes = zip(*wishes, strict=True) if wishes else ((), (), ())
        names = distinct_names([given.name for given in owners], stems, suffixes)
        for given, name in zip(owners, names, strict=True):
            outputs[given].append(subfolder + name)
    return outputs


def _picture_names(predictor: "PicturePredictor", given: Input) -> list[tuple[str, str]]:
    """Stems and suffixes. An image's further answers sort between it and the next: `07.png`, `07_1.png`."""
    if given.kind != "image":
        return [(without_suffix(given.name), predictor.delivery.suffix(given))]
    if (stem := predictor.picture_stem(given)) is None:
        return []
    suffix, digits = predictor.delivery.suffix(given), len(str(predictor.factor - 1))
    return [(stem, suffix), *((f"{stem}_{part:0{digits}}", suffix) for part in range(1, predictor.factor))]


@attrs.define
class _Job:
    predictor: "PicturePredictor"
    folder: OutputFolder
    journal: Journal
    outputs: dict[Input, list[str]]
    total: int
    unit: str
    done: int = 0
    taken: int = 0
    began: float = attrs.field(factory=time.monotonic)

    def images(self, inputs: Sequence[Input]) -> None:
        with read_ahead(self._item(given, given.path) for given in inputs) as items, write_behind() as later:
            for number, (item, answer) in enumerate(self._answers(items)):
                later(self._write_image, number % self.predictor.factor, item, answer)

    def stack(self, given: Input) -> None:
        [name] = self.outputs[given]
        with (
            read_ahead(self._item(given, page) for page in pages(given.path)) as items,
            self.folder.writing(name) as partial,
        ):
            made = ((self.predictor.picture(answer), item) for item, answer in self._answers(items))
            self.predictor.delivery.write_stack(partial, made, given.count * self.predictor.factor)
        self.journal.add(Done(given, (0, 0), []), [name])

    def video(self, given: Input) -> None:
        video, predictor, delivery = given.clip, self.predictor, self.predictor.delivery
        assert video is not None
        with ExitStack() as stack:
            partial, *others = (
                stack.enter_context(self.folder.writing(name)) for name in self.outputs[given]
            )
            add_frame = stack.enter_context(delivery.clip_writer(partial, video, predictor.factor))
            lines = stack.enter_context(others[0].open("w", encoding="utf-8")) if others else None

            def write(number: int, item: Item, answer: Any) -> None:
                duration = item.place.duration / predictor.factor
                start = item.place.time + number % predictor.factor * duration
                picture = delivery.finished(predictor.picture(answer), item, even=isinstance(video, Video))
                add_frame(TimedPicture(picture, start, duration))
                if lines:
                    line = {"frame": number, "time": round(float(start), 6)}
                    print(json.dumps(line | {"objects": predictor.records(answer)}), file=lines)

            frames = (Item(frame.picture, str(given.path), given.given, frame) for frame in video.frames())
            with read_ahead(frames) as items, write_behind() as later:
                for number, pair in enumerate(self._answers(items)):
                    later(write, number, *pair)
        self.journal.add(Done(given, video.size[::-1], []), self.outputs[given])

    def _item(self, given: Input, source: Path | Page) -> Item:
        picture = read_picture(source, exif=given.upright, bit_depth=self.predictor.config.bit_depth)
        return Item(picture, str(source), given.given, given)

    def _write_image(self, part: int, item: Item, answer: Any) -> None:
        if names := self.outputs[item.place]:
            with self.folder.writing(names[part]) as partial:
                self.predictor.delivery.write_image(partial, self.predictor.picture(answer), item)
        if part == self.predictor.factor - 1:
            height, width = item.picture.pixels.shape[:2]
            self.journal.add(Done(item.place, (width, height), self.predictor.records(answer)), names)

    def _answers(self, items: Iterable[Item]) -> Iterator[tuple[Item, Any]]:
        for pair in self.predictor.answers(map(self._counted, items)):
            yield pair
            self.done += 1
            self.total = max(self.total, self.done)
            # A batch's answers come all at once, so its first one has taken the time of all.
            computed = max(self.done, self.taken - self.predictor.factor)
            left = (time.monotonic() - self.began) / computed * max(self.total - computed, 0)
            if self.predictor.listener:
                self.predictor.listener(Progressed(self.done, self.total, self.unit, left))

    def _counted(self, item: Item) -> Item:
        self.taken += self.predictor.factor
        return item
