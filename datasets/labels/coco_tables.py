"""The lists of records in a COCO file, read by column, whatever types its writer gave to ids and numbers."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.runtime.errors import InputError
from stepcell.runtime.process.collector import uncollected

MAX_JSON_BYTES = 2 << 30  # four times COCO's largest file
Record = dict[str, Any]


@attrs.frozen
class Table:
    """One of a file's lists of records, read by column, with errors that name the record."""

    path: Path
    name: str
    records: list[Record] = attrs.field()

    @records.validator
    def _are_objects(self, _: object, records: list[Record]) -> None:
        for i, record in enumerate(records):
            if not isinstance(record, dict):
                raise InputError(f"{self.path}: {self.name}[{i}] is {record!r:.40}, not a JSON object.")

    def error(self, row: int, cause: str) -> InputError:
        known_as = f" (id {self.records[row]['id']!r})" if "id" in self.records[row] else ""
        return InputError(f"{self.path}: {self.name}[{row}]{known_as} {cause}")

    def column(self, key: str) -> list[Any]:
        values = [record.get(key) for record in self.records]
        if others := set(map(type, values)) - {int, float, str}:
            row = next(row for row, value in enumerate(values) if type(value) in others)
            raise self.error(row, f"has no {key!r} that is a number or text. Add it.")
        return values

    def numbers(self, key: str, *shape: int) -> NDArray[np.float64]:
        """The numbers (records, *shape) under `key`, with NaN where it is missing. NumPy reads numbers in text too."""
        with suppress(KeyError, TypeError, ValueError, OverflowError):  # all at once, in a regular file
            whole = np.array([record[key] for record in self.records], np.float64)
            return whole.reshape(len(self.records), *shape)
        table = np.full((len(self.records), int(np.prod(shape))), np.nan)
        for row, record in enumerate(self.records):
            if (value := record.get(key)) in (None, "", []):
                continue
            try:
                table[row] = np.array(value, np.float64).reshape(table.shape[1])
            except (TypeError, ValueError, OverflowError):
                needed = f"{table.shape[1]} numbers" if shape else "a number"
                raise self.error(row, f"has {key} {value!r:.60}, where {needed} should be.") from None
        return table.reshape(len(table), *shape)

    def index(self) -> dict[int | str, int]:
        rows: dict[int | str, int] = {}
        for row, value in enumerate(self.column("id")):
            if rows.setdefault(_key(value), row) != row:
                raise self.error(row, "repeats an earlier id. Give each record its own.")
        return rows

    def references(self, key: str, index: dict[int | str, int], target: str) -> NDArray[np.int64]:
        rows = np.array([index.get(_key(value), -1) for value in self.column(key)], np.int64)
        if (rows < 0).any():
            row = int(rows.argmin())
            raise self.error(
                row, f"has {key} {self.records[row][key]!r}, which is not in {target!r}. Add it there."
            )
        return rows


def _key(value: Any) -> int | str:
    """An id in the form in which 7, 7.0 and "7" are equal."""
    if type(value) is int:
        return value
    text = str(value).strip()
    return int(match[1]) if (match := re.fullmatch(r"(-?\d{1,100})(\.0*)?", text)) else text


def positions(values: Iterable[Any], known: Sequence[Any]) -> NDArray[np.int64]:
    """Where each id stands among the `known` ones, or -1."""
    index = {_key(value): i for i, value in enumerate(known)}
    return np.array([index.get(_key(value), -1) for value in values], np.int64)


@uncollected()
def load_json(path: Path, *, outlines: bool = False) -> Any:
    """A file's content. Unless `outlines` are wanted, polygons under `segmentation` go, and masks are emptied."""
    try:
        if (size := path.stat().st_size) > MAX_JSON_BYTES:
            raise InputError(
                f"{path}: {size:,} bytes is over the limit of {MAX_JSON_BYTES:,}. Split the file."
            )
        return json.loads(path.read_bytes(), object_hook=None if outlines else _without_outline)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: it is not valid JSON in UTF-8: {error}. Export it again.") from None


def _without_outline(record: Record) -> Record:
    """The record without its outline, which stands in for a missing box. Outlines are most of a large file."""
    outline = record.pop("segmentation", None)
    if isinstance(outline, dict):
        record["segmentation"] = {}  # that it was a mask tells what `iscrowd` means
    elif outline and isinstance(outline, list) and not record.get("bbox"):
        try:
            points = np.hstack(outline).astype(np.float64).reshape(-1, 2)
            record["bbox"] = [*points.min(0), *np.ptp(points, axis=0)]
        except (TypeError, ValueError):
            pass  # the object is then dropped and counted, as one with no box
    return record
