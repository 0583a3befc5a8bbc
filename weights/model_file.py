"""`model.safetensors`: a network's weights, with all that it takes to build and feed the network again."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import safetensors
from attrs.validators import deep_iterable, deep_mapping, instance_of, optional
from numpy.typing import NDArray

from stepcell.runtime.errors import InputError
from stepcell.runtime.io.files import to_json, write_tensors
from stepcell.runtime.redaction import anonymous

FORMAT = 2
_KEY, _PROVENANCE = "stepcell", "provenance"
_TEXT, _TABLE = instance_of(str), instance_of(dict)


@attrs.frozen
class Provenance:
    """How a model came about, without saying where."""

    withheld: list[str] = attrs.field(factory=list, validator=deep_iterable(_TEXT))
    """The settings that named a place. The run's `config.yaml` has them."""
    code: dict[str, str] = attrs.field(factory=dict, validator=deep_mapping(_TEXT, _TEXT, _TABLE))
    """The SHA-256 of the file of each class that it names."""
    opens_as: str | None = attrs.field(default=None, validator=optional(_TEXT))
    """The built-in task, if the trainer is a subclass that changed only training."""
    fine_tuned: bool = False
    """Whether it descends from a published model."""


@attrs.frozen
class ModelFile:
    """What a model file says beside its tensors."""

    task: str = attrs.field(validator=_TEXT)
    trainer: str = attrs.field(validator=_TEXT)
    """The class, as `module:Class` or `file.py:Class`."""
    settings: dict[str, Any] = attrs.field(validator=_TABLE)
    facts: dict[str, Any] = attrs.field(converter=dict)
    step: int
    provenance: Provenance = attrs.field(factory=Provenance)

    @property
    def needs_its_trainer(self) -> bool:
        """Whether it says that a class of the user's builds or feeds its network."""
        return self.trainer in self.provenance.code and not self.provenance.opens_as

    def write(self, path: Path, weights: Mapping[str, NDArray[Any]]) -> Path:
        fields = attrs.asdict(self)
        provenance = to_json(fields.pop("provenance"))
        facts = anonymous(fields["facts"])
        header = to_json({"format": FORMAT, **fields, "facts": facts})
        metadata = {_KEY: header, _PROVENANCE: provenance, "sha256": _checksum(header, weights)}
        write_tensors(path, weights, metadata)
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
        try:
            with path.open("rb") as stream:
                if stream.read(10)[8:] != b'{"':  # what follows the header's length in safetensors
                    return None
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
            if _KEY not in metadata:
                return None
            fields = json.loads(metadata[_KEY])
            check_format(path, fields.pop("format"), FORMAT)
            return cls(**fields, provenance=Provenance(**json.loads(metadata.get(_PROVENANCE, "{}"))))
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
