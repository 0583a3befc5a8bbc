"""What every verb needs around it: the device, the listeners, and the folder that it writes to."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import attrs

from stepcell.runtime.errors import InputError, Interrupted
from stepcell.runtime.events import Emitter, Finished, Listener, Result
from stepcell.runtime.io import files, folder
from stepcell.runtime.io.mirror import Mirror
from stepcell.runtime.io.remote import is_local, redact
from stepcell.runtime.io.storage import fetch
from stepcell.runtime.metric import Scores
from stepcell.runtime.pictures import save_grid
from stepcell.runtime.process import device, environment
from stepcell.runtime.reporting.display import display
from stepcell.runtime.reporting.records import SAMPLES
from stepcell.trainers.configs.base import TrainConfig

log = logging.getLogger(__name__)


@attrs.define
class Session:
    """Only rank 0 has listeners and writes; the other ranks pass through the same calls."""

    task: str
    verb: str
    config: TrainConfig
    device: device.Device
    emit: Emitter
    stack: ExitStack
    written: list[Path] = attrs.field(factory=list)
    _out: Path | None = None
    _mirror: Mirror | None = None

    @property
    def is_main(self) -> bool:
        return self.device.ranks.is_main

    @property
    def out(self) -> Path:
        """The folder, made on first use: bad input leaves none behind."""
        if self._out is None:
            self._out = self.device.ranks.share(self._open() if self.is_main else Path())
        return self._out

    def refuse_overwriting(self) -> None:
        """`predict` and `export` may add their files to a run's folder."""
        out, url = self._named_folder(), self.config.train_url
        if self.verb in ("predict", "export") or (self.verb == "train" and self.config.resume):
            return
        fix = "Pick another" + (", or go on with that run by --resume." if self.verb == "train" else ".")
        if out is not None and folder.holds_run(out):
            raise InputError(f"--out {out}: holds another run. {fix}")
        if url and (folder.holds_run(_local(url)) if is_local(url) else Mirror(url, Path()).holds_run()):
            raise InputError(f"--train_url {redact(url)}: holds another run. {fix}")

    def draw(self, scores: Scores, title: str = "") -> None:
        if scores.pictures:
            with files.replacing(self.out / SAMPLES) as partial:
                save_grid(scores.pictures, partial, title or scores.protocol)
            self.written.append(self.out / SAMPLES)

    def upload(self) -> bool:
        return self._mirror is None or self._mirror.push()

    def input(self) -> Path:
        """`--input`, which the output must not overwrite."""
        if not self.config.input:
            raise InputError(f"{self.verb} needs --input, a file or folder.")
        source, out = fetch(self.config.input), self._named_folder()
        if not source.exists():
            raise InputError(f"--input {source}: no such file or folder. Check the path.")
        if out is not None and out.resolve() == (source if source.is_dir() else source.parent).resolve():
            raise InputError(
                f"--out {out}: holds the input, which could be overwritten. Pick another folder."
            )
        return source

    def deliver(self, paths: Iterable[Path]) -> list[Path]:
        """End a verb that only writes files."""
        self.written += paths
        self.finish()
        return self.written

    def report(self, scores: Scores, steps: int, title: str = "", errors: Sequence[str] = ()) -> Result:
        """End a verb that only scores. Its files are written even if it found `errors`."""
        result = Result.of(self.task, steps, scores, self.out)
        self.draw(scores, title)
        if errors:
            self._write(result)
            raise InputError("\n".join([*errors, f"The files of this check are in {self.out}."]))
        self.finish(result)
        return result

    def finish(self, result: Result | None = None) -> None:
        if result and result.complete:
            self._write(result)
        if not self.upload():
            log.warning("The copy at --train_url is not complete. Keep %s until it is copied.", self.out)
        self.emit(Finished(result, list(dict.fromkeys(self.written))))

    def _write(self, result: Result) -> None:
        if self.is_main:
            self.written.append(
                files.write_text(self.out / "result.json", files.to_json(result.as_json(), 2))
            )

    def _named_folder(self) -> Path | None:
        url = self.config.train_url
        name = self.config.out or (url if url and is_local(url) else None)
        return _local(name) if name else None

    def _open(self) -> Path:
        out = self._named_folder() or folder.default_folder(self.task)
        if self.verb in ("predict", "export"):
            folder.mark(out)
        else:
            self.stack.enter_context(folder.claim(out))
            self.refuse_overwriting()  # Another process may have run there while we read the data.
        if self.config.train_url:
            self._mirror = Mirror(self.config.train_url, out)
            if self.config.resume:
                self._mirror.pull()
        return out


def _local(url: str) -> Path:
    return Path(url.removeprefix("file://")).expanduser()


@contextmanager
def open_session(
    task: str, verb: str, config: TrainConfig, listeners: Iterable[Listener], quiet: bool
) -> Iterator[Session]:
    if config.ranks > 1 and environment.world_size() == 1 and verb in ("train", "eval"):
        raise InputError("ranks: one Python call is one rank. Use the command line's --ranks, or msrun.")
    threads = 1 if config.deterministic else config.threads
    started = device.start(config.device_target, config.device_id, threads, config.ranks)
    try:
        with ExitStack() as stack:
            shown = [stack.enter_context(display())] if started.ranks.is_main and not quiet else []
            emit = stack.enter_context(
                Emitter([*shown, *listeners] if started.ranks.is_main else []).hearing()
            )
            stack.enter_context(device.uncompiled(config.mode == "pynative"))
            if threads not in (None, started.threads):
                log.warning(
                    "This process runs on %d threads already, and cannot change that.", started.threads
                )
            session = Session(task, verb, config, started, emit, stack)
            if session.is_main:
                session.refuse_overwriting()
            yield session
    except Interrupted:
        started.ranks.part()
        raise
    started.ranks.part()
