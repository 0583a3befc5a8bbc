"""A line on the disk for each input that is done: what `--resume` skips, and what the reports are made from."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from mindspore import nn

from stepcell.runtime.io import files
from stepcell.runtime.io.written import OutputFolder
from stepcell.runtime.state import state_of
from stepcell.runtime.turns import turn
from stepcell.trainers.configs.base import TrainConfig
from stepcell.trainers.prediction.items import Done, Input


def fingerprint(network: nn.Cell, config: TrainConfig, side_inputs: Iterable[str]) -> str:
    """A checksum of what the answers depend on: the weights, the task's settings, and the files those name."""
    shared = attrs.fields_dict(TrainConfig).keys() - {"bit_depth", "skip_bad"}
    settings = {name: value for name, value in attrs.asdict(config).items() if name not in shared}
    digest = hashlib.sha256(repr(settings).encode())
    with turn():
        for parameter in state_of(network).values():
            digest.update(np.ascontiguousarray(parameter.asnumpy()).data)
    for path in (Path(value).expanduser() for name in side_inputs if (value := getattr(config, name))):
        named = sorted(path.rglob("*")) if path.is_dir() else [path]
        digest.update(repr([(file, _stamp(file)) for file in named if file.is_file()]).encode())
    return digest.hexdigest()[:16]


class Journal:
    """Of one source and one model. Only the place of each line is held in memory.

    The answer for a frame of one of the `clips` depends on all of that clip's files. The inputs' sizes and
    times are taken here, before they are read, so that one which changes during the job does not count as done.
    """

    def __init__(
        self,
        out: OutputFolder,
        source: Path,
        model: str,
        resume: bool,
        inputs: Iterable[Input],
        clips: Iterable[Sequence[Input]],
    ) -> None:
        job = hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:16]
        self.out, self.path = out, out.path / f".stepcell-done-{job}-{model}"
        self._places: dict[str, int] = {}
        self._stamps: dict[Input, str | list[int]] = {given: _stamp(given.path) for given in inputs}
        for clip in clips:
            stamps = repr([(frame.name, _stamp(frame.path)) for frame in clip])
            self._stamps |= dict.fromkeys(clip, hashlib.sha256(stamps.encode()).hexdigest()[:16])
        for old in self.path.parent.glob(f".stepcell-done-{job}-*"):
            if old != self.path or not resume:
                old.unlink()
        if self.path.exists():
            with self.path.open("rb") as stream:
                while line := stream.readline():
                    with suppress(ValueError):  # a line that a crash cut short
                        self._places[json.loads(line)["input"]] = stream.tell() - len(line)

    def is_done(self, given: Input, outputs: Sequence[str]) -> bool:
        """Whether neither the input nor what was made from it has changed."""
        if given.name not in self._places:
            return False
        line = self._line(given)
        made = {name: self.out.checksum(name) for name in outputs}
        return bool(line["stamp"] == self._stamps[given] and line["outputs"] == made)

    def add(self, done: Done, outputs: Sequence[str]) -> None:
        line = {
            "input": done.input.name,
            "stamp": self._stamps[done.input],
            "outputs": {name: self.out.checksum(name) for name in outputs},
            "size": done.size,
            "records": done.records,
        }
        text = json.dumps(line).encode()
        with files.writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab", buffering=0) as stream:
                stream.write(b"\n" + text)
                self._places[done.input.name] = stream.tell() - len(text)

    def read(self, given: Input) -> Done:
        line = self._line(given)
        return Done(given, tuple(line["size"]), line["records"])

    def _line(self, given: Input) -> dict[str, Any]:
        with self.path.open("rb") as stream:
            stream.seek(self._places[given.name])
            return dict(json.loads(stream.readline()))


@attrs.frozen
class Results:
    """The results of `inputs`, read anew at every pass."""

    journal: Journal
    inputs: Sequence[Input]

    def __iter__(self) -> Iterator[Done]:
        return map(self.journal.read, self.inputs)


def _stamp(file: Path) -> list[int]:
    status = file.stat()
    return [status.st_size, status.st_mtime_ns]
