"""What `--weights` says of itself. A published file, once recognised, says it as one of our model files would."""

import json
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import attrs

from stepcell.nets.architectures import ARCHITECTURES, architecture
from stepcell.runtime.errors import InputError, about
from stepcell.runtime.io.files import sha256
from stepcell.runtime.locate import locate
from stepcell.runtime.redaction import redact
from stepcell.trainers.tasks import trainer_spec
from stepcell.weights import sources, trust
from stepcell.weights.catalog import MODELS
from stepcell.weights.formats.raw import Arrays
from stepcell.weights.formats.reading import read_foreign
from stepcell.weights.model_file import ModelFile, read_weights
from stepcell.weights.recognition import Recognised, recognise


@attrs.frozen(eq=False)
class Origin:
    label: str
    """How the user named it."""
    path: Path
    downloaded: bool
    model: ModelFile | None
    """None for a backbone, and for tensors of no known architecture."""
    recognised: Recognised | None = None
    flag: str = "--weights"
    """The flag that gave it."""

    def tensors(self) -> Arrays:
        """By the file's own names."""
        with about(self.flag):
            return read_weights(self.path) if self.model and not self.recognised else read_foreign(self.path)

    @property
    def architecture(self) -> str | None:
        """That of a published model, or of one of ours that descends from one."""
        if self.recognised or not self.model:
            return self.recognised.name if self.recognised else None
        net = self.model.settings.get("net")
        name = str(net.get("name")) if isinstance(net, dict) else None
        return name if self.model.provenance.fine_tuned and name in ARCHITECTURES else None

    @property
    def fine_tuning(self) -> dict[str, Any]:
        return dict(architecture(self.architecture).fine_tuning) if self.architecture else {}

    def for_task(self, task: str | None) -> "Origin":
        """A published network that restores an image at its own size serves denoising as well."""
        if (
            task != "denoising"
            or not (self.model and self.recognised)
            or self.recognised.needs.get("job") != "restore"
        ):
            return self
        settings = {
            name: value for name, value in self.model.settings.items() if name not in ("job", "scale")
        }
        return attrs.evolve(
            self, model=attrs.evolve(self.model, task=task, trainer=trainer_spec(task), settings=settings)
        )

    def code(self, spec: str, base: str, fix: str) -> type:
        """The subclass of `base` that the file names, if the user has imported it or trained with its file here."""
        assert self.model is not None
        wanted = spec, self.model.provenance.code.get(spec), locate(base)
        if found := trust.imported_class(*wanted) or trust.recorded_class(*wanted):
            return found
        raise InputError(
            f"--weights {self.label}: names the code {spec}, which a model file cannot have run "
            f"unless this machine trained with that very file. {fix}"
        )


def open_weights(spec: str, flag: str = "--weights") -> Origin:
    """A path, a URL, `hf://owner/repository/file`, or the name of a published model."""
    if sources.is_name(spec) and MODELS[spec].task == "--detector":
        raise InputError(f"{flag} {spec}: only finds faces. Pass it as `face predict --detector {spec}`.")
    with about(flag):
        path = sources.find(spec)
        status = path.stat()
        model, recognised = _identified(path.absolute(), status.st_size, status.st_mtime_ns)
    return Origin(redact(spec), path, sources.is_downloaded(spec), model, recognised, flag)


@lru_cache(maxsize=8)
def _identified(path: Path, *version: int) -> tuple[ModelFile | None, Recognised | None]:
    if model := ModelFile.read(path):
        return model, None
    shapes = {name: array.shape for name, array in read_foreign(path).items()}
    found = recognise(shapes)
    if found is None or found.task == "backbone":
        return None, found
    own = {name.removeprefix(found.prefix): shape for name, shape in shapes.items()}
    hinted = found.published.hinted(own, path.name)
    settings = {**found.published.defaults, **hinted}
    facts = found.published.facts(own)
    if note := _exported_with(path, found.task):
        settings = {name: note["flags"].get(name, value) for name, value in settings.items()}
        facts = {name: note[name] for name in (*facts, "settings") if name in note}
    settings |= {name: value for name, value in found.needs.items() if name not in hinted}
    checksum = sha256(path)
    for known in (known for known in MODELS.values() if known.sha256 == checksum):
        settings, facts = {**settings, **known.settings}, {**facts, **known.facts}
    return ModelFile(found.task, trainer_spec(found.task), _nested(settings), facts, 0), found


def _exported_with(path: Path, task: str) -> dict[str, Any]:
    """The JSON file that `export` wrote beside a state dict, if it states `flags` in place of the authors'."""
    with suppress(OSError, ValueError):
        note = json.loads(path.with_suffix(".json").read_bytes())
        if isinstance(note, dict) and note.get("task") == task and isinstance(note.get("flags"), dict):
            return note
    return {}


def _nested(settings: dict[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, value in settings.items():
        group, dot, rest = name.partition(".")
        nested[group] = nested.get(group, {}) | {rest: value} if dot else value
    return nested
