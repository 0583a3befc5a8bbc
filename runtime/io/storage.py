"""Data in an archive or in remote storage, fetched and unpacked once for each host."""

import hashlib
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from stepcell.runtime.errors import InputError
from stepcell.runtime.io.archives import inside, is_archive_name, unpack
from stepcell.runtime.io.cache import cache_folder
from stepcell.runtime.io.downloads import Progress, download, locked, reporting_full_disk
from stepcell.runtime.io.folder import LEASE, LOCK, MARKER, RUN_FILES
from stepcell.runtime.io.remote import Listing, as_input_error, is_local, list_files, open_url, retried
from stepcell.runtime.redaction import redact

_VERSION_KEYS = ("size", "ETag", "etag", "mtime", "LastModified", "Last-Modified", "updated", "created")
_WEB_PAGE = re.compile(
    rb"(?is)(\xef\xbb\xbf)?\s*(<(\?xml|!--)[^>]*>\s*)*<(!doctype\s+html|html|head|body|script)\b"
)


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
    with as_input_error(url, "cannot be fetched"):
        info = retried(filesystem.info, path)
        is_folder = info["type"] == "directory"
        files = _without_runs(retried(list_files, filesystem, path)) if is_folder else {"": info}
        if not files:
            raise InputError(f"{redact(url)}: holds no files. Check the URL.")
        versions = [(name, [str(entry.get(key)) for key in _VERSION_KEYS]) for name, entry in files.items()]
        # An HTTP path is the whole URL, with its query. That of FTP, SFTP and their like lacks the host.
        key = (filesystem.protocol, f"{getattr(filesystem, 'host', '')}{path}", versions)
        target = cache_folder("data") / hashlib.sha256(repr(key).encode()).hexdigest()[:24]
        with reporting_full_disk(url, target.parent), locked(target, url):
            if not target.exists():
                with _scratch_folder(target, resumes=is_folder) as content:
                    _fill(content, filesystem, path, files, url)
    entries = [entry for entry in target.iterdir() if not entry.name.startswith((".", "__MACOSX"))]
    lone = len(entries) == 1 and (entries[0].is_dir() or entries[0].name == _file_name(url))
    return entries[0] if lone else target


@contextmanager
def _scratch_folder(target: Path, resumes: bool) -> Iterator[Path]:
    """A folder that becomes `target` at the end, so that a killed attempt never passes for a finished one.

    With `resumes`, it holds what an earlier attempt has left.
    """
    scratch = target.with_suffix(".partial")
    if not resumes:
        shutil.rmtree(scratch, ignore_errors=True)
    (scratch / "content").mkdir(parents=True, exist_ok=True)
    try:
        yield scratch / "content"
        (scratch / "content").rename(target)
    finally:
        if target.exists() or not resumes:
            shutil.rmtree(scratch, ignore_errors=True)


def _fill(content: Path, filesystem: Any, path: str, files: Listing, url: str) -> None:
    if is_local(url):
        unpack(Path(path), content, url, Progress("Unpacking", url).show)
        return
    name, progress, check = _file_name(url), Progress("Fetching", url), partial(_refuse_web_page, url)
    if "" not in files:
        targets = {f"{path}/{file}": inside(content, file, redact(url)) for file in files}
        _download_missing(filesystem, targets, progress)
    elif is_archive_name(name) or "." not in name:  # download links often have no suffix
        archive = download(filesystem, path, content.with_name("archive"), progress, check)
        unpack(archive, content, redact(url), Progress("Unpacking", url).show)
    else:
        download(filesystem, path, content / name, progress, check)


def _refuse_web_page(url: str, file: Path) -> None:
    with file.open("rb") as stream:
        if _WEB_PAGE.match(stream.read(4096)):
            raise InputError(
                f"{redact(url)}: is a web page, such as a login, and not data. "
                "Give the link to the file itself, or download it in a browser."
            )


def _download_missing(filesystem: Any, targets: dict[str, Path], progress: Progress) -> None:
    """Download a folder's files side by side. fsspec's `get` takes the brackets in a name for a pattern."""
    missing = {path: target for path, target in targets.items() if not target.exists()}
    with ThreadPoolExecutor(16) as pool:
        for done, _ in enumerate(pool.map(partial(download, filesystem), missing, missing.values()), 1):
            progress.show(done / len(missing))


def _without_runs(files: Listing) -> Listing:
    """The listing without the files of runs, since `--train_url` may lie inside `--data_url`."""
    runs = [name.removesuffix(MARKER) for name in files if name.endswith(f"/{MARKER}")]
    own = tuple(f"{run}{name}/" for run in runs for name in (*RUN_FILES, MARKER, LEASE, LOCK))
    kept = {name: info for name, info in files.items() if not f"{name}/".startswith(own)}
    # Where other files lie in a run's folder, its marker comes too: it tells predictions from data.
    lists = [run + MARKER for run in runs if any(name.startswith(run) for name in kept)]
    return kept | {name: files[name] for name in lists}


def _file_name(url: str) -> str:
    return redact(url).rstrip("/").rpartition("/")[2]
