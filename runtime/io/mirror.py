"""The copy of a run folder in remote storage, kept up as the run goes on."""

import logging
import posixpath
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from fsspec.implementations.local import LocalFileSystem

from stepcell.runtime.errors import InputError
from stepcell.runtime.io.archives import inside
from stepcell.runtime.io.downloads import download
from stepcell.runtime.io.folder import (
    CHECKPOINTS,
    LEASE,
    LOCK,
    MANIFEST,
    MARKER,
    RESULT,
    claim,
    writing_alone,
)
from stepcell.runtime.io.lease import Lease
from stepcell.runtime.io.remote import as_input_error, explain, list_files, open_url, retried
from stepcell.runtime.io.written import OutputFolder
from stepcell.runtime.redaction import redact

log = logging.getLogger(__name__)


class Mirror:
    """The remote copy of a run folder. A checkpoint is complete there once its manifest has arrived."""

    def __init__(self, url: str, local: Path) -> None:
        self._url, self._local = url, local
        self._filesystem, self._root = open_url(url)
        self._in_place = (
            isinstance(self._filesystem, LocalFileSystem) and Path(self._root).resolve() == local.resolve()
        )
        self._known: dict[str, tuple[int, int] | None] = {}  # remote files, with the local state they equal
        self._lease: Lease | None = None

    def held(self, alone: bool = True) -> AbstractContextManager[None]:
        """Keep other jobs from the copy. Unless `alone`, a run may go on training in a local one."""
        if self._in_place:
            return nullcontext()
        if isinstance(self._filesystem, LocalFileSystem):
            return (claim if alone else writing_alone)(Path(self._root))
        self._lease = Lease(self._url)
        return self._lease.held()

    def holds_run(self) -> bool:
        """Whether a run has been written there. An error if the storage does not answer."""
        with as_input_error(self._url, "cannot be reached"):
            self._require_bucket()
            return bool(self._filesystem.exists(f"{self._root}/{MARKER}"))

    def reserve(self, names: Iterable[str]) -> None:
        """Refuse to replace files that no run has put there."""
        if isinstance(self._filesystem, LocalFileSystem):
            OutputFolder(Path(self._root)).reserve(names)
        elif not self.holds_run() and self._filesystem.exists(self._root):
            there = {
                posixpath.basename(path.rstrip("/")) for path in self._filesystem.ls(self._root, detail=False)
            }
            if taken := there.intersection(names):
                where = f"{redact(self._url).rstrip('/')}/{min(taken)}"
                raise InputError(f"{where}: would be overwritten. Move it away, or pick another folder.")

    def pull(self) -> None:
        """Download what is missing here. Local files are replaced only if the remote run has come further."""
        if self._in_place:
            return
        with as_input_error(self._url, "cannot be fetched"):
            self._require_bucket()
            remote, local = list_files(self._filesystem, self._root), self._states()
            remote = {name: info for name, info in remote.items() if name not in (LEASE, LOCK)}
            behind = _last_step(local) < _last_step(remote)
            self._known = dict.fromkeys(remote)
            whole = _finished(remote) | _finished(local) | {None}
            wanted = [name for name in remote if _checkpoint(name) in whole and (behind or name not in local)]
            if wanted:
                log.info("Fetching the run from %s", redact(self._url))
            for name in sorted(wanted, key=_manifests_last):
                target = inside(self._local, name, redact(self._url))
                self._known[name] = _state(download(self._filesystem, f"{self._root}/{name}", target))

    def push(self) -> bool:
        """Upload what is new or changed, then drop the checkpoints that were dropped here.

        Gives whether the copy is up to date. A failure is logged, and the next call makes up for it.
        """
        if self._in_place:
            return True
        name = "The run"
        try:
            if self._lease and self._lease.is_lost():
                where = redact(self._url)
                log.warning(
                    "Another run has taken over %s. This one goes on in %s alone.", where, self._local
                )
                return False
            states = self._states()
            for name in sorted(states, key=_manifests_last):
                if self._known.get(name) != states[name]:
                    retried(self._upload, name)
                    self._known[name] = states[name]
            dropped = [
                name for name in self._known if (_checkpoint(name) or name == RESULT) and name not in states
            ]
            # An emptied local folder must not take the last remote checkpoints with it.
            for name in sorted(dropped if _finished(states) else [], key=_manifests_last, reverse=True):
                retried(self._remove, name)
                del self._known[name]
        except Exception as error:  # each storage's client has its own kinds, and none may end the run
            where, cause = redact(self._url), explain(error, self._url)
            log.warning(
                "%s was not updated at %s (%s). The run is safe in %s.", name, where, cause, self._local
            )
            return False
        return True

    def _require_bucket(self) -> None:
        """Raise if the bucket is missing. s3fs takes it for an empty folder, and the run would start afresh."""
        if "s3" in self._filesystem.protocol:
            bucket, _, prefix = self._root.partition("/")
            self._filesystem.call_s3("list_objects_v2", Bucket=bucket, Prefix=f"{prefix}/", MaxKeys=1)

    def _states(self) -> dict[str, tuple[int, int]]:
        """Size and time of the run's files. Hidden ones are unfinished writes and locks."""
        states = {}
        for path in self._local.rglob("*"):
            name = path.relative_to(self._local).as_posix()
            if (name == MARKER or "/." not in f"/{name}") and path.is_file():
                states[name] = _state(path)
        return states

    def _upload(self, name: str) -> None:
        target = f"{self._root}/{name}"
        if "s3" in self._filesystem.protocol:  # an object appears whole or not at all
            self._filesystem.put_file(str(self._local / name), target)
            return
        folder, base = posixpath.split(target)
        self._filesystem.makedirs(folder, exist_ok=True)
        self._filesystem.put_file(str(self._local / name), f"{folder}/.{base}.partial")
        self._filesystem.mv(f"{folder}/.{base}.partial", target)

    def _remove(self, name: str) -> None:
        target = f"{self._root}/{name}"
        if self._filesystem.exists(target):
            self._filesystem.rm_file(target)
        folder = posixpath.dirname(target)
        if self._filesystem.isdir(folder) and not self._filesystem.ls(folder):
            self._filesystem.rmdir(folder)


def _state(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _checkpoint(name: str) -> str | None:
    """The checkpoint that a file of the run belongs to."""
    parts = name.split("/")
    return parts[1] if parts[0] == CHECKPOINTS and len(parts) > 2 else None


def _finished(names: Iterable[str]) -> set[str | None]:
    """The checkpoints whose manifests are among the files `names`."""
    return {_checkpoint(name) for name in names if re.fullmatch(rf"{CHECKPOINTS}/step-\d+/{MANIFEST}", name)}


def _last_step(names: Iterable[str]) -> int:
    return max((int(re.sub(r"\D", "", name or "") or 0) for name in _finished(names)), default=-1)


def _manifests_last(name: str) -> tuple[bool, bool, str]:
    return name.endswith(MANIFEST), name != MARKER, name
