"""`model.safetensors`: a network's weights, with all that it takes to build and feed the network again."""

import hashlib
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
from attrs.validators import deep_iterable, deep_mapping, instance_of, optional
from numpy.typing import NDArray

from stepcell.nets import graphs
from stepcell.runtime.errors import InputError
from stepcell.runtime.io.files import to_json, write_tensors
from stepcell.runtime.redaction import anonymous
from stepcell.weights import migrations
from stepcell.weights.formats.raw import Tensors
from stepcell.weights.formats.reading import parse_tensors, read_content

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
    """The class, as `module:Class` or `file.py:Class`. Empty for a published model, which the task itself runs."""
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
        fields |= {"graphs": packed} if (packed := graphs.packed(self.settings)) else {}
        header = to_json({"format": migrations.FORMAT, **fields, "facts": facts})
        metadata = {_KEY: header, _PROVENANCE: provenance, "sha256": _checksum(header, weights)}
        write_tensors(path, weights, metadata)
        return path

    @classmethod
    def of(cls, tensors: Tensors, path: Path) -> "ModelFile | None":
        """What the file at `path`, which holds `tensors`, says. None for weights from elsewhere."""
        if (header := tensors.metadata.get(_KEY)) is None:
            return None
        try:
            fields, provenance = json.loads(header), json.loads(tensors.metadata.get(_PROVENANCE, "{}"))
            version = migrations.check_format(path, fields.pop("format"))
            graphs.unpack(fields.pop("graphs", []))
            model = cls(**fields, provenance=Provenance(**provenance))
        except (ValueError, KeyError, TypeError, zlib.error) as error:
            raise InputError(f"{path}: is damaged or cut short ({error}). Copy it again.") from error
        if tensors.metadata.get("sha256") != _checksum(header, tensors):
            raise InputError(f"{path}: is damaged (its checksum is wrong). Copy it again.")
        settings = migrations.settings(model.settings, version)
        return attrs.evolve(model, settings=settings, trainer=migrations.trainer(model.trainer))


def read_model(path: Path) -> tuple[ModelFile, Tensors]:
    """One of our own model files."""
    tensors = parse_tensors(read_content(path), path)
    if (model := ModelFile.of(tensors, path)) is None:
        raise InputError(f"{path}: is no model file of stepcell's.")
    return model, tensors


def _checksum(header: str, weights: Mapping[str, NDArray[Any]]) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(weights):
        digest.update(name.encode() + weights[name].tobytes())
    return digest.hexdigest()
