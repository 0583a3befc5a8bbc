"""`model.safetensors`: a network's weights, with all that it takes to build and feed the network again."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import safetensors
from numpy.typing import NDArray

from stepcell.runtime.errors import InputError
from stepcell.runtime.io.files import to_json, write_tensors

FORMAT = 2
_KEY = "stepcell"


@attrs.frozen
class ModelFile:
    """What a model file says beside its tensors."""

    task: str
    trainer: str
    """The class, as `module:Class` or `file.py:Class`."""
    settings: dict[str, Any]
    facts: dict[str, Any]
    step: int

    def write(self, path: Path, weights: Mapping[str, NDArray[Any]]) -> Path:
        header = to_json({"format": FORMAT, **attrs.asdict(self)})
        write_tensors(path, weights, {_KEY: header, "sha256": _checksum(header, weights)})
        return path

    @classmethod
    def read(cls, path: Path) -> "ModelFile | None":
        """The header alone, or None for weights from elsewhere."""
        if not path.is_file():
            hint = (
                f"Name a file in it, such as {path / 'best.safetensors'}"
                if path.is_dir()
                else "Check the path"
            )
            raise InputError(f"{path}: is not a file. {hint}.")
        if path.suffix.lower() != ".safetensors":
            return None
        try:
            with safetensors.safe_open(path, "numpy") as file:
                header = (file.metadata() or {}).get(_KEY)
            if header is None:
                return None
            fields = json.loads(header)
            check_format(path, fields.pop("format"), FORMAT)
            return cls(**fields)
        except (safetensors.SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path}: is damaged or cut short ({error}). Copy it again.") from error


def read_weights(path: Path) -> dict[str, NDArray[Any]]:
    """The tensors of one of our own model files."""
    with safetensors.safe_open(path, "numpy") as file:
        header, weights = file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if header.get("sha256") != _checksum(header[_KEY], weights):
        raise InputError(f"{path}: is damaged (its checksum is wrong). Copy it again.")
    return weights


def check_format(path: Path, found: int, known: int) -> None:
    if found > known:
        raise InputError(f"{path}: has format {found}, and this stepcell reads up to {known}. Upgrade it.")


def _checksum(header: str, weights: Mapping[str, NDArray[Any]]) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(weights):
        digest.update(name.encode() + weights[name].tobytes())
    return digest.hexdigest()
