"""Data in an archive or in remote storage, fetched and unpacked once for each host."""

import hashlib
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from fsspec.callbacks import Callback

from stepcell.runtime.errors import InputError
from stepcell.runtime.io.archives import inside, is_archive_name, unpack
from stepcell.runtime.io.downloads import http_cause, into_cache, is_web_page, retried
from stepcell.runtime.io.folder import LEASE, LOCK, MARKER, RUN_FILES
from stepcell.runtime.io.remote import Listing, as_input_error, is_local, list_files, open_url, redact

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 5.0

_VERSION_KEYS = ("size", "ETag", "etag", "mtime", "LastModified", "Last-Modified", "updated", "created")


def fetch(url: str) -> Path:
    """A local path that holds the data at `url`.

    A local file or folder is used where it is. An archive or anything remote goes into the cache, once
    for each version: of the processes that ask together, one fetches and the others wait.
    """
    if is_local(url):
        local = Path(url.removeprefix("file://")).expanduser()
        if not (is_archive_name(local.name) and local.is_file()):
            return local
    filesystem, path = open_url(url)
    with as_input_error(url, "cannot be fetched"), _naming_the_status(url):
        info = retried(filesystem.info, path)
        is_folder = info["type"] == "directory"
        files = _without_runs(retried(list_files, filesystem, path)) if is_folder else {"": info}
        if not files:
            raise InputError(f"{redact(url)}: holds no files. Check the URL.")
        versions = [(name, [str(entry.get(key)) for key in _VERSION_KEYS]) for name, entry in files.items()]
        # An HTTP path is the whole URL, with its query. That of FTP, SFTP and their like lacks the host.
        key = (filesystem.protocol, f"{getattr(filesystem, 'host', '')}{path}", versions)
        target = cached(key, url, lambda content: _fill(content, filesystem, path, files, url), is_folder)
    entries = [entry for entry in target.iterdir() if not entry.name.startswith((".", "__MACOSX"))]
    lone = len(entries) == 1 and (entries[0].is_dir() or entries[0].name == _file_name(url))
    return entries[0] if lone else target


def cached(key: object, name: str, fill: Callable[[Path], None], resumes: bool = False) -> Path:
    """The cache's folder for `key`, which `fill` writes once. Of the processes that ask together, the others wait.

    With `resumes`, `fill` finds what an earlier attempt has left.
    """
    target = _cache() / hashlib.sha256(repr(key).encode()).hexdigest()[:24]
    with into_cache(name, _cache()), _locked(target, name):
        if not target.exists():
            # Renamed at the end, so that a killed attempt never passes for a finished one.
            scratch = target.with_suffix(".partial")
            if not resumes:
                shutil.rmtree(scratch, ignore_errors=True)
            (scratch / "content").mkdir(parents=True, exist_ok=True)
            try:
                fill(scratch / "content")
                (scratch / "content").rename(target)
            finally:
                if target.exists() or not resumes:
                    shutil.rmtree(scratch, ignore_errors=True)
    return target


class _Progress(Callback):
    """A log line every few seconds."""

    def __init__(self, verb: str, url: str) -> None:
        super().__init__()
        self.what, self.shown = f"{verb} {redact(url)}", time.monotonic()
        log.info("%s", self.what)

    def call(self, *args: Any, **kwargs: Any) -> None:
        if self.size:
            self.show(self.value / self.size)

    def show(self, share: float) -> None:
        if time.monotonic() - self.shown >= PROGRESS_SECONDS:
            self.shown = time.monotonic()
            log.info("%s: %.0f%%", self.what, 100 * share)


def _cache() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stepcell"
    return Path(os.environ.get("STEPCELL_CACHE") or home) / "data"


@contextmanager
def _naming_the_status(url: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if cause := http_cause(error):
            raise InputError(
                f"{redact(url)}: cannot be fetched: {cause}. Check the URL and credentials, or try again later."
            ) from None
        raise


@contextmanager
def _locked(target: Path, url: str) -> Iterator[None]:
    target.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(target.with_suffix(".lock"))
    try:
        lock.acquire(timeout=1)
    except Timeout:
        log.info("Waiting for another process that is fetching %s", redact(url))
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _fill(content: Path, filesystem: Any, path: str, files: Listing, url: str) -> None:
    name, archive = _file_name(url), content.with_name("archive")
    if is_local(url):
        unpack(Path(path), content, url, _Progress("Unpacking", url).show)
    elif "" not in files:
        copies = {f"{path}/{file}": inside(content, file, redact(url)) for file in files}
        _get_files(filesystem, copies, _Progress("Fetching", url))
    elif is_archive_name(name) or "." not in name:  # download links often have no suffix
        _get_file(filesystem, path, archive, url)
        unpack(archive, content, redact(url), _Progress("Unpacking", url).show)
    else:
        _get_file(filesystem, path, content / name, url)


def _get_file(filesystem: Any, path: str, copy: Path, url: str) -> None:
    retried(filesystem.get_file, path, str(copy), callback=_Progress("Fetching", url))
    if is_web_page(copy):
        raise InputError(
            f"{redact(url)}: is a web page, such as a login, and not data. "
            "Give the link to the file itself, or download it in a browser."
        )


def _get_files(filesystem: Any, copies: dict[str, Path], progress: _Progress) -> None:
    """Not fsspec's `get`, which takes the brackets in a file's name for a pattern."""

    def get(source: str, copy: Path) -> None:
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            partial = copy.with_name(f"{copy.name}.partial")
            retried(filesystem.get_file, source, str(partial))
            partial.replace(copy)

    with ThreadPoolExecutor(16) as pool:
        for done, _ in enumerate(pool.map(get, copies, copies.values()), 1):
            progress.show(done / len(copies))


def _without_runs(files: Listing) -> Listing:
    """`--train_url` may lie inside `--data_url`. A run's own files stay behind, and whatever else is there comes."""
    runs = [name.removesuffix(MARKER) for name in files if name.endswith(f"/{MARKER}")]
    own = tuple(f"{run}{name}/" for run in runs for name in (*RUN_FILES, MARKER, LEASE, LOCK))
    kept = {name: info for name, info in files.items() if not f"{name}/".startswith(own)}
    # Beside other files the list comes too, and tells predictions from data.
    lists = [run + MARKER for run in runs if any(name.startswith(run) for name in kept)]
    return kept | {name: files[name] for name in lists}


def _file_name(url: str) -> str:
    return redact(url).rstrip("/").rpartition("/")[2]
