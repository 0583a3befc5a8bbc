"""A file of weights, read once. A published one, once recognised, says of itself what one of our own would."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from stepcell.nets.architectures import ARCHITECTURES, IMPORTED, architecture, names_for
from stepcell.runtime.errors import InputError, about
from stepcell.runtime.locate import locate
from stepcell.runtime.redaction import redact
from stepcell.weights import sources, trust
from stepcell.weights.catalog import MODELS
from stepcell.weights.formats.raw import Tensors
from stepcell.weights.formats.reading import is_onnx, parse_tensors, read_content, with_plain_names
from stepcell.weights.model_file import ModelFile
from stepcell.weights.recognition import Recognised, own_tensors, recognise

if TYPE_CHECKING:  # Other files do without its slow import.
    from stepcell.weights.onnx_import.importing import OnnxFile


@attrs.frozen(eq=False)
class WeightsFile:
    path: Path
    tensors: Tensors
    """By the file's own names. They are shared, and not to be written to."""
    model: ModelFile | None
    """None for a backbone, and for tensors of no known architecture."""
    recognised: Recognised | None = None
    """The published architecture that it holds. None for a file of ours."""
    checksum: str | None = None
    """The SHA-256 of a file from elsewhere."""
    label: str = ""
    """How the user named it."""
    flag: str = "--weights"
    """The flag that gave it."""
    downloaded: bool = False
    onnx: "OnnxFile | None" = None
    """Its tensors and its model depend on the task: see `for_task`."""
    assumed: str | None = None
    """For an ONNX file that does not say how it is fed: what else is taken as usual, in words."""

    def __str__(self) -> str:
        return f"{self.flag} {self.label}"

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.tensors.items()}

    @property
    def architecture(self) -> str | None:
        """The architecture's name, for a published model and for one of ours that descends from one."""
        if self.recognised or not self.model:
            return self.recognised.name if self.recognised else None
        net = self.model.settings.get("net")
        name = str(net.get("name")) if isinstance(net, dict) else None
        return name if self.model.provenance.fine_tuned and name in ARCHITECTURES else None

    @property
    def fine_tuning(self) -> dict[str, Any]:
        return dict(architecture(self.architecture).fine_tuning) if self.architecture else {}

    def task(self, outputs: Sequence[str] | None = None) -> str | None:
        """The task whose model it is."""
        if self.onnx is None:
            return self.model.task if self.model else None
        from stepcell.weights.onnx_import.fitting import task_of

        with about(self.flag):
            return task_of(self.onnx, outputs)

    def for_task(self, task: str | None, outputs: Sequence[str] | None = None) -> "WeightsFile":
        """A published network that restores an image at its own size serves every task that shares it.

        An ONNX graph, up to its `outputs`, serves the task that its signature suits.
        """
        if self.onnx:
            with about(self.flag):
                return _imported(self, self.onnx, task, tuple(outputs) if outputs else None)
        found, model = self.recognised, self.model
        if not (task and found and model) or task == model.task or found.name not in names_for(task):
            return self
        if found.needs.get("job") != "restore":
            return self
        settings = {name: value for name, value in model.settings.items() if name not in ("job", "scale")}
        return attrs.evolve(self, model=attrs.evolve(model, task=task, settings=settings))

    def code(self, spec: str, base: str, fix: str) -> type:
        """The subclass of `base` that the file names, if the user has imported it or trained with its file here."""
        assert self.model is not None
        wanted = spec, self.model.provenance.code.get(spec), locate(base)
        if found := trust.imported_class(*wanted) or trust.recorded_class(*wanted):
            return found
        raise InputError(
            f"{self}: names the code {spec}, which a model file cannot have run "
            f"unless this machine trained with that very file. {fix}"
        )


def open_weights(spec: str, flag: str = "--weights") -> WeightsFile:
    """A path, a URL, `hf://owner/repository/file`, or the name of a published model.

    A command looks at a file for its task, its settings and its tensors. So the file is kept until `close_weights`.
    """
    named = MODELS[spec] if sources.is_name(spec) else None
    if named and named.task == "--detector":
        raise InputError(f"{flag} {spec}: only finds faces. Pass it as `face predict --detector {spec}`.")
    with about(flag):
        path = sources.find(spec)
        status = path.stat()
        try:
            file = _opened(path, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
        except InputError:
            if named and os.access(path, os.R_OK):
                require_published(spec, path, None)
            raise
        if named:
            require_published(spec, path, file.checksum)
    return attrs.evolve(file, label=redact(spec), flag=flag, downloaded=sources.is_downloaded(spec))


def close_weights() -> None:
    """Let go of the files that were opened, once their tensors are in a network."""
    _opened.cache_clear()


def require_published(name: str, path: Path, checksum: str | None) -> None:
    if checksum != MODELS[name].sha256:
        raise InputError(
            f"{name}: {path} is not the published file, as its SHA-256 differs. "
            f"Replace it with {sources.address(MODELS[name].url)}, or give its path to use it as it is."
        )


@lru_cache(maxsize=2)
def _opened(path: Path, *version: int) -> WeightsFile:
    content = read_content(path)
    if is_onnx(content):
        from stepcell.weights.onnx_import.importing import OnnxFile

        checksum = hashlib.sha256(content).hexdigest()
        return WeightsFile(path, Tensors({}), None, checksum=checksum, onnx=OnnxFile.of(content, path))
    tensors = parse_tensors(content, path)
    if model := ModelFile.of(tensors, path):
        return WeightsFile(path, tensors, model)
    file = WeightsFile(path, with_plain_names(tensors), None, checksum=hashlib.sha256(content).hexdigest())
    found = recognise(file.shapes, by_mindspore=tensors.by_mindspore)
    model = _described(file, found) if found and found.task != "backbone" else None
    return attrs.evolve(file, model=model, recognised=found)


def _described(file: WeightsFile, found: Recognised) -> ModelFile:
    """From the tensors' shapes, the file's name, the JSON file beside it, and the catalog."""
    shapes = own_tensors(file.shapes, found.prefix)
    hinted = found.published.hinted(shapes, file.path.name)
    settings, facts = {**found.published.defaults, **hinted}, found.published.facts(shapes)
    if note := _exported_with(file.path, found.task):
        settings = {name: note["flags"].get(name, value) for name, value in settings.items()}
        facts = {name: note[name] for name in (*facts, "settings") if name in note}
    settings |= {name: value for name, value in found.needs.items() if name not in hinted}
    return _with_catalog(file, found.task, settings, facts)


def _imported(
    file: WeightsFile, onnx: "OnnxFile", task: str | None, outputs: Sequence[str] | None
) -> WeightsFile:
    from stepcell.weights.onnx_import.fitting import fitted

    if task is None or task not in IMPORTED:
        return attrs.evolve(file, tensors=Tensors(onnx.part(outputs)[1]))
    found = fitted(onnx, task, outputs)
    model = _with_catalog(file, task, found.settings, found.facts)
    is_known = any(known.sha256 == file.checksum for known in MODELS.values())
    more: dict[str, Any] = {"recognised": found.recognised, "assumed": None if is_known else found.assumed}
    return attrs.evolve(file, tensors=Tensors(found.weights), model=model, **more)


def _with_catalog(file: WeightsFile, task: str, settings: dict[str, Any], facts: dict[str, Any]) -> ModelFile:
    for known in (known for known in MODELS.values() if known.sha256 == file.checksum):
        settings, facts = {**settings, **known.settings}, {**facts, **known.facts}
    return ModelFile(task, "", _nested(settings), facts, 0)


def _exported_with(path: Path, task: str) -> dict[str, Any]:
    """The JSON file that `export` wrote beside a state dict, if it states `flags` in place of the authors'."""
    with suppress(OSError, ValueError):
        note = json.loads(path.with_suffix(".json").read_bytes())
        if isinstance(note, dict) and note.get("task") == task and isinstance(note.get("flags"), dict):
            return note
    return {}


def _nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, value in settings.items():
        *groups, last = name.split(".")
        reduce(lambda group, part: group.setdefault(part, {}), groups, nested)[last] = value
    return nested
