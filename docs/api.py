"""Writes api.md, beside this file, from the docstrings of the names in `stepcell.__all__`."""

import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import attrs
import docstring_parser
from mindspore import nn

import stepcell

PAGE = Path(__file__).with_suffix(".md")
HEAD = """# API reference

The names in `stepcell.__all__`. `make docs` writes this page from their docstrings. A config's fields are its task's
flags, which `--help` lists with their defaults."""
RECEIVED = {"Boxes", "Control", "Faces", "Poses"}  # Users are handed these, and do not construct them.


def page() -> str:
    parts = [HEAD]
    for name in sorted(stepcell.__all__, key=lambda name: (_home(getattr(stepcell, name)), name)):
        value = getattr(stepcell, name)
        if (title := f"## {_home(value)[1]}") not in parts:
            parts.append(title)
        parts += [f"### `{name}{'' if name in RECEIVED else _signature(value)}`", *_described(value)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _home(value: Any) -> tuple[int, str]:
    module = value.__module__
    if module.endswith(("errors", "events")):
        return (4, "Errors") if module.endswith("errors") else (3, "Events")
    if ".config" in module:
        return 2, "Settings"
    return (0, "Training and loading") if ".trainers." in module else (1, "Data, scores and predictions")


def _described(value: Any) -> Iterator[str]:
    doc = docstring_parser.parse(inspect.cleandoc(vars(value).get("__doc__") or value.__doc__ or ""))
    yield from (doc.short_description or "", doc.long_description or "")
    if ".config" not in value.__module__ or not inspect.isclass(value):
        yield "\n".join(f"- `{arg.arg_name}`: {_line(arg.description)}" for arg in doc.params)
    has_members = inspect.isclass(value) and not issubclass(value, stepcell.TrainConfig | stepcell.Stream)
    if has_members and (rows := list(_members(value))):
        yield "\n".join(["| Member | |", "|---|---|", *rows])


def _members(cls: type) -> Iterator[str]:
    for name, member in vars(cls).items():
        is_property = isinstance(member, property | cached_property)
        public = name == "__call__" or not name.startswith("_")
        if issubclass(cls, nn.Cell):
            public = name == "construct"  # Its other methods are parts of the graph.
        if public and (is_property or inspect.isfunction(member)) and member.__doc__:
            summary = _line(member.__doc__.split("\n\n")[0]).replace("|", "\\|")
            yield f"| `{name}{'' if is_property else _signature(member)}` | {summary} |"


def _signature(value: Any) -> str:
    if inspect.isclass(value):
        if "__init__" not in vars(value) or (attrs.has(value) and ".config" in value.__module__):
            return ""
        value = vars(value)["__init__"]
    bare = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(value).parameters.values()
        if p.name != "self"
    ]
    return re.sub(r"=(NOTHING|<[^>]*>)", "=...", str(inspect.Signature(bare)))


def _line(text: str | None) -> str:
    return " ".join((text or "").split())


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
