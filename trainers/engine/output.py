"""The folder that a verb writes to, its remote copy, and the files that end a verb."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import attrs

from stepcell.runtime.errors import InputError, RunError, about
from stepcell.runtime.events import Finished, Listener, Result
from stepcell.runtime.io import files, folder
from stepcell.runtime.io.mirror import Mirror
from stepcell.runtime.io.remote import as_input_error, is_local, list_files, open_url
from stepcell.runtime.io.written import OutputFolder
from stepcell.runtime.metric import Scores
from stepcell.runtime.pictures import save_grid
from stepcell.runtime.process.ranks import Ranks
from stepcell.runtime.redaction import redact
from stepcell.runtime.reporting.lines import DETAILS, MOST_DETAILS
from stepcell.runtime.reporting.records import SAMPLES
from stepcell.trainers.configs.base import TrainConfig


@attrs.define
class Output:
    """Only rank 0 writes; the other ranks pass through the same calls."""

    task: str
    _verb: str
    _config: TrainConfig
    ranks: Ranks
    _emit: Listener
    stack: ExitStack
    """What is open in the folder until the verb ends."""
    written: list[Path] = attrs.field(factory=list)
    _path: Path | None = None
    _mirror: Mirror | None = None

    @property
    def named(self) -> Path | None:
        """The folder that the user chose, if any."""
        url = self._config.train_url
        name = self._config.out or (url if url and is_local(url) else None)
        return _local(name) if name else None

    @property
    def path(self) -> Path:
        """The folder, made on first use: bad input leaves none behind."""
        if self._path is None:
            self._path = self.ranks.share(self._open() if self.ranks.is_main else Path())
        return self._path

    def refuse_overwriting(self) -> None:
        """`predict` and `export` may add their files to a run's folder."""
        out, url = self.named, self._config.train_url
        if self._verb in ("predict", "export") or (self._verb == "train" and self._config.resume):
            return
        fix = "Pick another" + (", or go on with that run by --resume." if self._verb == "train" else ".")
        if out is not None and folder.holds_run(out):
            raise InputError(f"--out {out}: holds another run. {fix}")
        if url and (folder.holds_run(_local(url)) if is_local(url) else _holds_remote_run(url)):
            raise InputError(f"--train_url {redact(url)}: holds another run. {fix}")

    def reserve(self, names: Sequence[str]) -> None:
        """Refuse, before the work, to replace a file that is the user's."""
        if self.ranks.is_main and (out := self._path or self.named):
            with about("--out"):
                OutputFolder(out).reserve(names)
        if self.ranks.is_main and self._config.train_url:
            with about("--train_url"):
                Mirror(self._config.train_url, Path()).reserve(names)

    def draw(self, scores: Scores, title: str = "") -> None:
        if scores.pictures:
            self.write(SAMPLES, scores.pictures, title or scores.protocol)

    def write(self, name: str, content: Any, title: str = "") -> None:
        """Rows of pictures as .png, a table by row and column as .csv, and anything else as JSON."""
        if not self.ranks.is_main:
            return
        with about("--out"), OutputFolder(self.path).writing(name) as partial:
            if name.endswith(".png"):
                save_grid(content, partial, title)
            elif name.endswith(".csv"):
                files.write_table(partial, content.items() if isinstance(content, Mapping) else content)
            else:
                partial.write_text(files.to_json(content, 2), encoding="utf-8")
        self.written.append(self.path / name)

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """A folder for a writer that names its files itself. They are moved here once all are whole."""
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=self.path) as staged:
            yield Path(staged)
            made = sorted(Path(staged).iterdir(), key=lambda file: (file.suffix == ".json", file.name))
            out = OutputFolder(self.path)
            self.reserve([file.name for file in made])
            for file in made:
                with out.writing(file.name) as partial:
                    file.replace(partial)
                self.written.append(self.path / file.name)

    def upload(self) -> bool:
        return self._mirror is None or self._mirror.push()

    def deliver(self, paths: Iterable[Path]) -> list[Path]:
        """End a verb that only writes files."""
        self.written += paths
        OutputFolder(self.path).adopt(self.written)
        self.finish()
        return self.written

    def report(
        self,
        scores: Scores,
        steps: int,
        title: str = "",
        errors: Sequence[str] = (),
        files: Mapping[str, Any] | None = None,
    ) -> Result:
        """End a verb that only scores. Its files are written even if it found `errors`."""
        result = Result.of(self.task, steps, scores, self.path)
        self.draw(scores, title)
        for name, content in (files or {}).items():
            self.write(name, content)
        if errors:
            self._write(result)
            raise InputError("\n".join([*errors, f"The files of this check are in {self.path}."]))
        self.finish(result)
        return result

    def finish(self, result: Result | None = None) -> None:
        if result and result.complete:
            self._write(result)
        is_copied = self.upload()
        self._emit(Finished(result, list(dict.fromkeys(self.written))))
        if not is_copied:  # After exit code 0, a cloud job's disk is thrown away.
            raise RunError(f"The copy at --train_url is not complete. Keep {self.path} until it is copied.")

    def _write(self, result: Result) -> None:
        if len(result.details) > MOST_DETAILS:
            self.write(DETAILS, result.details)
        self.write(folder.RESULT, result.as_json())

    def _open(self) -> Path:
        url, alone = self._config.train_url, self._verb not in ("predict", "export")
        is_new = self.named is None or not self.named.exists()
        with about("--train_url" if self.named and not self._config.out else "--out"):
            out = self.named or folder.default_folder(self.task)
            folder.make(out)
            if alone:
                self.stack.enter_context(folder.claim(out))
            if is_new:
                self.stack.callback(_remove_if_unused, out)
            if not alone:
                self.stack.enter_context(folder.writing_alone(out))
        self._mirror = Mirror(url, out) if url else None
        if self._mirror:
            with about("--train_url"):
                self.stack.enter_context(self._mirror.held(alone))
        self.refuse_overwriting()  # Another process may have run there while we read the data.
        if self._mirror and self._config.resume and self._verb == "train":
            self._mirror.pull()
        return out


def _holds_remote_run(url: str) -> bool:
    """The settings and logs of a run that saved nothing may be replaced."""
    if not Mirror(url, Path()).holds_run():
        return False
    with as_input_error(url, "cannot be reached"):
        names = list_files(*open_url(url))
    kept = (*folder.TRAINED, folder.BEST)
    return folder.CONFIG not in names or any(fnmatch(name, pattern) for name in names for pattern in kept)


def _remove_if_unused(out: Path) -> None:
    with suppress(OSError):
        if [path.name for path in out.iterdir()] == [folder.LOCK]:
            (out / folder.LOCK).unlink()
        out.rmdir()


def _local(url: str) -> Path:
    return Path(url.removeprefix("file://")).expanduser()
