"""Imported ONNX graphs by their hash, which is what the settings hold. Model files and checkpoints bring them."""

import base64
import hashlib
import zlib
from collections.abc import Mapping
from typing import Any

from stepcell.runtime.errors import InputError

_MOST_BYTES = 2**26  # A model file holds it as text, in a header of at most 100 MB.
_graphs: dict[str, bytes] = {}


def keep(graph: bytes) -> str:
    if len(graph) > _MOST_BYTES:
        raise InputError(
            f"The ONNX graph has more than {_MOST_BYTES // 2**20} MB of constants beside its weights."
        )
    name = f"graph{hashlib.sha256(graph).hexdigest()[:24]}"
    _graphs[name] = graph
    return name


def has(name: str | None) -> bool:
    return name in _graphs


def content(name: str | None) -> bytes:
    if name is None or name not in _graphs:
        raise InputError(
            "The network is an ONNX graph that no open file holds. Give that file, or a model that was trained from it."
        )
    return _graphs[name]


def packed(settings: Mapping[str, Any]) -> list[str]:
    """The graphs that the groups of `settings` name, as text."""
    groups = [group.get("onnx") for group in settings.values() if isinstance(group, Mapping)]
    names = [group.get("graph") for group in groups if isinstance(group, Mapping)]
    known = [_graphs[name] for name in names if isinstance(name, str) and name in _graphs]
    return [base64.b64encode(zlib.compress(graph)).decode() for graph in known]


def unpack(texts: list[str]) -> None:
    for text in texts:
        keep(zlib.decompressobj().decompress(base64.b64decode(text), _MOST_BYTES))
