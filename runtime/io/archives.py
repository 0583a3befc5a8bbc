"""Unpacking zip and tar files within limits, and never outside their folder."""

import logging
import lzma
import posixpath
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import IO

from stepcell.runtime.errors import InputError

log = logging.getLogger(__name__)

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_MEMBERS = 20_000_000
MAX_BYTES = 2 << 40
MAX_GROWTH, ANY_GROWTH_BYTES = 200, 1 << 30  # images barely shrink, and annotations about tenfold


def is_archive_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def inside(folder: Path, member: str, source: str) -> Path:
    """Where a path from an archive or a remote listing goes. One that leaves `folder` is refused."""
    path = PurePosixPath(member)
    if path.is_absolute() or ".." in path.parts:
        raise InputError(f"{source}: the path {member!r} leaves its folder. Pack it with relative paths.")
    return folder / path


def unpack(archive: Path, folder: Path, source: str, progress: Callable[[float], None]) -> None:
    """Unpack into `folder`, reporting the share that is done. `source` names the archive in messages."""
    budget = _Budget(archive, folder, source)
    try:
        # Tar first: one that ends with a zip file among its members also passes for a zip.
        (_unpack_tar if tarfile.is_tarfile(archive) else _unpack_zip)(archive, folder, budget, progress)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError) as error:
        raise InputError(
            f"{source}: is damaged or not a zip or tar file ({error}). Fetch it again."
        ) from None
    except (OSError, NotImplementedError) as error:
        raise InputError(f"{source}: cannot be unpacked ({error}).") from None


class _Budget:
    """The number of members and of bytes that an archive may still unpack to."""

    def __init__(self, archive: Path, folder: Path, source: str) -> None:
        self.source, self.members, self.size = source, 0, 0
        grown = max(archive.stat().st_size * MAX_GROWTH, ANY_GROWTH_BYTES)
        self.limit, self.reason = min(
            (MAX_BYTES, "the limit for an archive"),
            (grown, f"the limit of {MAX_GROWTH} times its own size"),
            (shutil.disk_usage(folder).free, f"the space that is free in {folder.parent}"),
        )

    def spend(self, members: int, size: int) -> None:
        self.members += members
        self.size += size
        if self.members > MAX_MEMBERS:
            problem = f"has over {MAX_MEMBERS:,} members, the limit"
        elif self.size > self.limit:
            problem = f"unpacks to over {self.limit / 2**30:.1f} GB, {self.reason}"
        else:
            return
        raise InputError(
            f"{self.source}: {problem}. If you trust it, unpack it yourself and give the folder."
        )


def _unpack_zip(archive: Path, folder: Path, budget: _Budget, progress: Callable[[float], None]) -> None:
    with zipfile.ZipFile(archive) as opened:
        members = opened.infolist()
        budget.spend(len(members), sum(member.file_size for member in members))  # reading stops at that size
        for done, member in enumerate(members, 1):
            if member.flag_bits & 1:
                raise InputError(
                    f"{budget.source}: needs a password. Unpack it yourself and give the folder."
                )
            name = member.filename.replace("\\", "/")  # as some Windows tools write them
            if not member.flag_bits & 0x800:  # macOS writes UTF-8 without saying so
                name = name.encode("cp437", "replace").decode("utf-8", "backslashreplace")
            path = inside(folder, name, budget.source)
            if not name.endswith("/"):
                _write(opened.open(member), path)
            progress(done / len(members))


def _unpack_tar(archive: Path, folder: Path, budget: _Budget, progress: Callable[[float], None]) -> None:
    """Unpack a tar file. Links to members become copies, so that none can lead a later member out of the folder."""
    links, size = [], archive.stat().st_size
    with archive.open("rb") as raw, tarfile.open(fileobj=raw) as opened:
        for member in opened:
            budget.spend(1, member.size)
            path = inside(folder, member.name, budget.source)
            if member.issym() or member.islnk():
                start = posixpath.dirname(member.name) if member.issym() else ""
                links.append((path, posixpath.normpath(posixpath.join(start, member.linkname))))
            elif member.isfile() and (content := opened.extractfile(member)):
                _write(content, path)
            progress(raw.tell() / size)
    for path, target in links:
        if target.startswith(("/", "../")) or not (folder / target).is_file() or path.exists():
            log.warning("%s: left out %s, a link to no file in it.", budget.source, path.relative_to(folder))
        else:
            budget.spend(0, (folder / target).stat().st_size)
            _write((folder / target).open("rb"), path)


def _write(content: IO[bytes], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with content, path.open("wb") as file:
        shutil.copyfileobj(content, file)
