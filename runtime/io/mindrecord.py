"""MindRecord files: finding them, reading rows by index, and packing them once for all ranks."""

import logging
import os
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mindspore.dataset import MindDataset
from mindspore.mindrecord import FileReader, FileWriter

from stepcell.runtime.errors import InputError, RunError

log = logging.getLogger(__name__)

PATIENCE = 300.0  # the seconds that a rank waits without a sign of progress
_SHARD = re.compile(r"([^.].*\.mindrecord)\d*")
_PAGE_BYTES = 256 << 20  # the most that MindRecord allows; a row must fit in a page
_CHUNK_BYTES = 64 << 20

Fields = Mapping[str, Any]


def find_records(source: Path) -> list[Path]:
    """The first shard of each MindRecord set at or just below `source`."""
    files = (
        [source] if source.is_file() else [*source.glob("*.mindrecord*"), *source.glob("[!.]*/*.mindrecord*")]
    )
    sets = defaultdict(list)
    for file in files:
        if (match := _SHARD.fullmatch(file.name)) and file.is_file():
            sets[file.with_name(match[1])].append(file)
    return [min(sets[name]) for name in sorted(sets)]


class Records:
    """The rows of all shards of a MindRecord set, by index. It can be handed to worker processes."""

    def __init__(self, shard: Path) -> None:
        self.shard = shard
        self._columns: dict[tuple[int, str], MindDataset] = {}
        if not Path(f"{shard}.db").is_file():
            raise InputError(f"{shard}: its index, {shard.name}.db, is missing. Copy it too, or pack again.")
        try:
            reader = FileReader(str(shard), 1)
            self.schema: dict[str, dict[str, Any]] = reader.schema()
            self._length = int(reader.len())
            reader.close()
        except Exception as error:  # MindSpore has a dozen kinds for this
            raise self._unreadable(error) from None

    def __len__(self) -> int:
        return self._length

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_columns": {}}

    def read(self, index: int, column: str) -> Any:
        """One field of a row: bytes, text or an array."""
        key = (os.getpid(), column)  # forked readers would share their place in the file
        try:
            if key not in self._columns:
                self._columns[key] = MindDataset(str(self.shard), [column], 1, shuffle=False)
            [value] = self._columns[key][index]
        except RuntimeError as error:
            raise self._unreadable(error) from None
        field = self.schema[column]
        if field["type"] in ("bytes", "string"):
            return value.tobytes() if field["type"] == "bytes" else str(value.item())
        if len(field.get("shape", ())) > value.ndim:  # an empty array comes back as one stray number
            return value.reshape(-1)[:0].reshape([max(side, 0) for side in field["shape"]])
        return value

    def _unreadable(self, error: Exception) -> InputError:
        text = str(error).strip()
        cause = next((line for line in text.splitlines() if "invalid" in line.lower()), text)
        return InputError(f"{self.shard}: is damaged, or lacks a shard ({cause:.200}). Pack it again.")


def pack_once(
    folder: Path,
    name: str,
    digest: str,
    schema: Fields,
    rows: Iterable[Fields],
    rank: int,
    patience: float = PATIENCE,
) -> Path:
    """The file that holds `rows`, which rank 0 writes unless it is there with this `digest` of its source.

    It appears whole or not at all, and replaces those of the same name with another digest.
    """
    target, draft = folder / f"{name}-{digest}", folder / f".{name}-{digest}.packing"
    file = f"{name}.mindrecord"
    if rank:
        _wait(target, draft, patience)
    elif not (target / f"{file}.db").is_file() or not (target / file).is_file():
        log.info("Packing %s into %s.", name, target)
        try:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            _write(draft / file, schema, rows)
            for stale in set(_packs(folder, name)) - {draft}:
                shutil.rmtree(stale, ignore_errors=True)
            draft.rename(target)
        except (OSError, RuntimeError) as error:
            raise RunError(
                f"--mindrecord_dir {folder}: cannot be written ({str(error).strip():.200})."
            ) from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return target / file


def _packs(folder: Path, name: str) -> list[Path]:
    """Earlier packs and drafts of ours, and nothing else that the folder holds."""
    ours = re.compile(rf"\.?{re.escape(name)}-[0-9a-f]{{16}}(\.packing)?")
    return [path for path in folder.glob("*") if ours.fullmatch(path.name)]


def _write(file: Path, schema: Fields, rows: Iterable[Fields]) -> None:
    writer = FileWriter(str(file))
    writer.set_page_size(_PAGE_BYTES)
    writer.add_schema(dict(schema))
    count = 0
    for chunk in _chunks(rows):
        writer.write_raw_data(list(chunk))
        count += len(chunk)
        os.utime(file.parent)  # the sign of progress
    writer.commit()
    if len(Records(file)) != count:  # the writer drops a row that it dislikes, with only a warning
        raise RuntimeError(f"only some of {count} rows were accepted")


def _chunks(rows: Iterable[Fields]) -> Iterable[Sequence[Fields]]:
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        size += sum(len(value) for value in row.values() if isinstance(value, bytes))
        if size > _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _wait(target: Path, draft: Path, patience: float) -> None:
    seen, since = None, time.monotonic()
    while not target.is_dir():
        try:
            progress = draft.stat().st_mtime_ns
        except OSError:
            progress = None
        if progress != seen:
            seen, since = progress, time.monotonic()
        if time.monotonic() - since > patience:
            raise RunError(
                f"--mindrecord_dir {target.parent}: rank 0 has packed nothing here for {patience:g} s. "
                "All hosts must share this folder and the data."
            )
        time.sleep(0.1)
