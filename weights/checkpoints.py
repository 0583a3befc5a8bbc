"""Checkpoints: a folder for each step, which appears whole or not at all. docs/reliability.md has the format."""

import hashlib
import json
import logging
import re
import secrets
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import safetensors
from numpy.typing import NDArray

from stepcell.nets import graphs
from stepcell.runtime.errors import InputError, RunError
from stepcell.runtime.io import files
from stepcell.runtime.io.folder import MANIFEST
from stepcell.runtime.process.ranks import Ranks
from stepcell.runtime.state import State, is_sharded, restore
from stepcell.weights import migrations

log = logging.getLogger(__name__)

REPLICATED = "state.safetensors"


@attrs.frozen
class Checkpoint:
    """A checkpoint whose checksums were right."""

    path: Path
    notes: dict[str, Any]
    """What the run stored beside its tensors: settings, facts and progress."""
    shapes: dict[str, list[int]]
    shards: list[str]

    def misfits(self, state: State) -> list[str]:
        """Why the tensors cannot go into `state`. Empty if they can."""
        stored = self._stored_names(state)
        found = [f"{name} is no longer there" for name in stored if name not in state]
        for name, parameter in state.items():
            if name not in stored:
                found.append(f"{name} is new")
                continue
            rows = int(
                is_sharded(parameter) or stored[name] in self.notes["sharded"]
            )  # Rows are dealt out anew.
            if (shape := tuple(self.shapes[stored[name]]))[rows:] != tuple(parameter.shape)[rows:]:
                found.append(f"{name} was {shape} and is now {tuple(parameter.shape)}")
        return found

    def load(self, state: State, ranks: Ranks) -> None:
        """Rank 0 reads for all, so that hosts need to share a folder only for sharded parameters."""
        stored = self._stored_names(state)
        state = {stored[name]: parameter for name, parameter in state.items()}
        dealt = {name: p for name, p in state.items() if is_sharded(p) or name in self.notes["sharded"]}
        if ranks.is_main:
            with safetensors.safe_open(self.path / REPLICATED, "numpy") as file:
                restore(state, {name: file.get_tensor(name) for name in state if name not in dealt})
        for name, parameter in dealt.items():
            if ranks.is_main or is_sharded(parameter):
                first = ranks.rank * parameter.shape[0] * is_sharded(parameter)
                restore(state, {name: self._rows(name, first, parameter.asnumpy().copy())})
        ranks.broadcast(state)

    def _stored_names(self, state: State) -> dict[str, str]:
        """The name of each tensor in the files, by its name of today."""
        return migrations.tensors({name: name for name in self.shapes}, state)

    def _rows(self, name: str, first: int, rows: NDArray[Any]) -> NDArray[Any]:
        """Fill `rows` from row `first` of the joined shards. Rows beyond their end are padding, and stay."""
        start = 0
        for shard in self.shards if name in self.notes["sharded"] else [REPLICATED]:
            with safetensors.safe_open(self.path / shard, "numpy") as file:
                stored = file.get_slice(name)
                count = stored.get_shape()[0]
                low, high = max(first, start), min(first + len(rows), start + count)
                if low < high:
                    rows[low - first : high - first] = stored[low - start : high - start]
            start += count
        return rows


@attrs.frozen
class Checkpoints:
    """The checkpoints in one folder. Every method is collective."""

    folder: Path
    ranks: Ranks

    def save(self, step: int, state: State, notes: Mapping[str, Any], keep: int) -> Path:
        """Each rank writes its shards; rank 0 writes the rest, commits, and drops all but the newest `keep`."""
        arrays = {name: parameter.asnumpy() for name, parameter in state.items()}
        if non_finite := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
            raise RunError(
                f"{non_finite[0]} is not finite at step {step}, so nothing was saved. The newest checkpoint in "
                f"{self.folder} holds the last sound weights: go on from it with --resume and a lower --lr."
            )
        sharded = {name: arrays.pop(name) for name, parameter in state.items() if is_sharded(parameter)}
        path = self.folder / f"step-{step:08d}"
        partial = path.with_name(f".partial-{path.name}")
        with files.writing(path), ExitStack() as cleanup:
            if self.ranks.is_main:
                cleanup.callback(shutil.rmtree, partial, ignore_errors=True)
            if self.ranks.is_main or sharded:
                partial.mkdir(parents=True, exist_ok=True)
            own = f"shard-{self.ranks.rank:05d}.safetensors"
            sums = (
                dict(self.ranks.gather((own, files.write_tensors(partial / own, sharded)))) if sharded else {}
            )
            if self.ranks.is_main:
                sums[REPLICATED] = files.write_tensors(partial / REPLICATED, arrays)
                shapes = {name: list(parameter.shape) for name, parameter in state.items()}
                if packed := graphs.packed(notes.get("settings", {})):
                    notes = {**notes, "graphs": packed}
                body = {"files": sums, "shapes": shapes, "notes": {**notes, "sharded": list(sharded)}}
                manifest = {"format": migrations.FORMAT, **json.loads(files.to_json(body))}
                files.write_text(partial / MANIFEST, json.dumps({**manifest, "sha256": _digest(manifest)}))
                self._drop(path)
                partial.rename(path)
                files.sync(self.folder)
                for old in self._steps()[:-keep]:
                    self._drop(old)
        return path

    def newest(self) -> Checkpoint | None:
        """The newest sound checkpoint. Damaged ones are named, and renamed so that they are not counted."""
        checkpoint = self.ranks.share(self._newest() if self.ranks.is_main else None)
        graphs.unpack(checkpoint.notes.get("graphs", []) if checkpoint else [])
        return checkpoint

    def require_shared(self) -> None:
        """Find out before the first step, not at the first save, that rank 0 cannot see the other shards."""
        token = self.folder.with_name(self.ranks.share(f".partial-{secrets.token_hex(8)}"))
        if self.ranks.is_main:
            token.touch()
        self.ranks.barrier()
        seen = self.ranks.gather(token.exists())
        token.unlink(missing_ok=True)
        if not all(seen):
            raise InputError(
                f"--out {self.folder.parent}: rank {seen.index(False)} does not see rank 0's folder, "
                "and each rank saves its own shards there. Put --out on a file system that all hosts share."
            )

    def _steps(self) -> list[Path]:
        steps = [path for path in self.folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
        return sorted(steps, key=lambda path: int(path.name[5:]))

    def _newest(self) -> Checkpoint | None:
        for partial in self.folder.glob(".partial-*"):
            shutil.rmtree(partial)
        for path in reversed(self._steps()):
            try:
                return _verify(path)
            except (FileNotFoundError, ValueError, KeyError) as error:
                aside = path.with_name(f"damaged-{path.name}")
                log.warning("The checkpoint %s is damaged (%s). It is now %s.", path, error, aside.name)
                self._drop(aside)
                path.rename(aside)
        return None

    @staticmethod
    def _drop(path: Path) -> None:
        """Renamed first, so that a kill halfway leaves nothing that looks like a checkpoint."""
        if path.exists():
            shutil.rmtree(path.rename(path.with_name(f".partial-old-{path.name}")))


def _verify(path: Path) -> Checkpoint:
    manifest = json.loads((path / MANIFEST).read_bytes())
    if manifest.pop("sha256") != _digest(manifest):
        raise ValueError(f"the checksum of {MANIFEST} is wrong")
    version = migrations.check_format(path, manifest["format"])
    for name, checksum in manifest["files"].items():
        if files.sha256(path / name) != checksum:
            raise ValueError(f"the checksum of {name} is wrong")
    shards = sorted(name for name in manifest["files"] if name != REPLICATED)
    notes, shapes = manifest["notes"], manifest["shapes"]
    notes["settings"] = migrations.settings(notes.get("settings", {}), version, shapes)
    return Checkpoint(path, notes, shapes, shards)


def _digest(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
