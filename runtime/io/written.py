"""The list of the files that were written into a folder. Only those are ever replaced, or passed over as data."""

import json
import logging
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stepcell.runtime.errors import InputError, listed
from stepcell.runtime.io import files
from stepcell.runtime.io.folder import CONFIG, MARKER, RESULT, RUN_FILES

log = logging.getLogger(__name__)

_HEADER = "# The files that stepcell wrote here. It replaces no others, and does not read these as data."
_EXPORTS = ("model.json", "model.mindir", "model.onnx", "model.ckpt")
_ANY = "*"
_UNFINISHED = f"{MARKER}-unfinished-"


def folded(name: str) -> str:
    """The form in which two names are equal if they are one file on macOS, Windows or a memory card."""
    return unicodedata.normalize("NFC", name).casefold()


class OutputFolder:
    """A folder that lists the checksum of each file written into it. A file that was edited since is no longer its own.

    Names are relative to `path`, with forward slashes. Nothing is made before the first file is written.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._list = path / MARKER
        self._checksums: dict[str, list[str]] = defaultdict(list)
        self._stamps: dict[tuple[str, int, int], str] = {}  # A known size and time spare reading the file.
        lines = self._list.read_bytes().splitlines() if self._list.is_file() else [_HEADER.encode()]
        self.unlisted = lines[:1] != [_HEADER.encode()]
        """Whether the first release wrote here, whose mark was empty. Its fixed names count as listed."""
        for name in (*RUN_FILES, *_EXPORTS) if self.unlisted else ():
            self._checksums[name].append(_ANY)
        for line in lines:
            with suppress(ValueError, TypeError):  # the header, or a line that a crash cut short
                name, checksum, size, time = json.loads(line)
                self._checksums[folded(name)].append(checksum)
                self._stamps[folded(name), size, time] = checksum

    def checksum(self, name: str) -> str | None:
        """The checksum of the file `name`, if the file is there as it was written."""
        path, known = self.path / name, self._checksums.get(folded(name))
        if not known or path.is_symlink() or not path.is_file():
            return None
        found = self._stamps.get((folded(name), *_stamp(path))) or files.sha256(path)
        return found if found in known else None

    def owns(self, name: str) -> bool:
        """Whether the file was written here, or lies in a claimed folder."""
        claimed = _ANY in self._checksums.get(folded(name.partition("/")[0]), ())
        return claimed or self.checksum(name) is not None

    def without_outputs(self, found: Iterable[Path], source: Path) -> list[Path]:
        """The files `found` in `source`, less earlier outputs, if this folder lies inside `source`."""
        here, root = self.path.resolve(), source.resolve()
        if not (self._checksums and here.is_relative_to(root)):
            return list(found)
        inside = source / here.relative_to(root)
        return [
            file
            for file in found
            if not (file.is_relative_to(inside) and self.owns(file.relative_to(inside).as_posix()))
        ]

    def reserve(self, names: Iterable[str], inputs: Iterable[Path] = ()) -> None:
        """Refuse, before any work is done, names that belong to `inputs` or to someone else's files."""
        present = [name for name in names if os.path.lexists(self.path / name)]
        read = {_identity(file) for file in inputs} if present else set()
        taken = [
            name for name in present if not self.owns(name) or (read and _identity(self.path / name) in read)
        ]
        if taken:
            raise InputError(
                f"{self.path / listed(taken, 1)}: would be overwritten, but is an input, or was not written "
                "by stepcell, or was changed since. Move it away, or pick another output folder."
            )

    def claim(self, names: Iterable[str]) -> None:
        """List files and folders whatever they come to hold, such as a run's logs. `reserve` them first."""
        for name in names:
            if _ANY not in self._checksums[folded(name)]:
                self._note(name, _ANY, (0, 0))

    def adopt(self, paths: Iterable[Path]) -> None:
        """List files that were just written here by other means, such as a user's own predictor."""
        for path in paths:
            inside = path.is_relative_to(self.path) and path.is_file()
            if inside and not self.owns(name := path.relative_to(self.path).as_posix()):
                self._note(name, files.sha256(path), _stamp(path))

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a path to write to, with the same suffix. The file gets its name once it is whole."""
        path = self.path / name
        with files.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as partial:
            yield partial
            self.reserve([name])  # a long job gives a file time to appear
            if _ANY not in self._checksums[folded(name)]:
                self._note(name, files.sha256(partial), _stamp(partial))

    @contextmanager
    def writing_set(self, kind: str, parts: Iterable[str]) -> Iterator[None]:
        """Mark the files below the names `parts` as unfinished until the block ends. See `refuse_unfinished`."""
        mark = self.path / f"{_UNFINISHED}{kind}"
        files.write_text(mark, "\n".join(sorted(set(parts))))
        yield
        mark.unlink()

    def _note(self, name: str, checksum: str, stamp: tuple[int, int]) -> None:
        """Add a file to the list. That comes before its renaming, so that no crash leaves an output unlisted."""
        self._checksums[folded(name)].append(checksum)
        self._stamps[folded(name), stamp[0], stamp[1]] = checksum
        header = "" if self._list.exists() else _HEADER
        with files.writing(self._list), self._list.open("a", encoding="ascii") as stream:
            stream.write(f"{header}\n{json.dumps([name, checksum, *stamp])}")


def refuse_unfinished(source: Path) -> None:
    """Raise if `source` is, or is a part of, a set of files whose writing has not come to its end."""
    path = source.resolve()
    for folder in (path, *path.parents):
        for mark in folder.glob(f"{_UNFINISHED}*"):
            if folder == path or path.relative_to(folder).parts[0] in mark.read_text("utf-8").splitlines():
                raise InputError(
                    f"{source}: is incomplete, as the command that writes it was cut off or is still running. "
                    f"Run that command again. If you have completed the files yourself, delete {mark}."
                )


def is_output_folder(path: Path) -> bool:
    """Whether a folder among data holds nothing but what was written there, and so is no data."""
    if not os.path.isfile(path / MARKER):  # noqa: PTH113 - Path's raises in a folder that is closed to the user
        return False
    folder = OutputFolder(path)
    if next(_foreign(folder, path), None) is None:
        log.info("Passed over %s, which holds only stepcell's output.", path)
        return True
    if folder.unlisted and not any((path / name).exists() for name in (CONFIG, RESULT, *_EXPORTS)):
        # Predictions cannot be told from photographs here.
        log.warning(
            "Passed over %s, which an earlier stepcell marked as its output. If the files in it are yours, "
            "delete %s.",
            *(path, path / MARKER),
        )
        return True
    return False


def without_outputs(found: Iterable[Path], root: Path) -> list[Path]:
    """The files `found` under `root`, less those that were written there. All, if that would leave none."""
    found = kept = list(found)
    parents = {above for parent in {file.parent for file in found} for above in (parent, *parent.parents)}
    for parent in parents:
        if parent.is_relative_to(root) and (parent / MARKER).is_file():
            kept = OutputFolder(parent).without_outputs(kept, parent)
    if 0 < len(kept) < len(found):
        log.info("Passed over %d files in %s that stepcell wrote.", len(found) - len(kept), root)
    return kept or found


def _foreign(folder: OutputFolder, below: Path) -> Iterator[Path]:
    """The files `below` that stepcell did not write."""
    for path in below.iterdir():
        if not path.name.startswith(".") and not folder.owns(path.relative_to(folder.path).as_posix()):
            yield from _foreign(folder, path) if path.is_dir() and not path.is_symlink() else [path]


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def _identity(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_dev, status.st_ino
