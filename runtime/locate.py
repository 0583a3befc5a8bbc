"""Classes by name: `module:Class` or `path/to/file.py:Class`."""

import gc
import importlib
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from stepcell.runtime.errors import InputError
from stepcell.runtime.process.collector import uncollected


def locate(spec: str, flag: str = "") -> Any:
    """Import what `spec` names. `flag` is where the user gave it, for the message."""
    where, _, name = spec.rpartition(":")
    said = f"{flag} {spec}".strip()
    if not where or not name:
        raise InputError(f"{said}: name a class as module:Class or path/to/file.py:Class.")
    module = _import_file(Path(where), said) if where.endswith(".py") else _import_module(where, said)
    if not hasattr(module, name):
        own = [n for n, c in vars(module).items() if inspect.isclass(c) and c.__module__ == module.__name__]
        raise InputError(f"{said}: {where} has no {name}. Its classes: {', '.join(own) or 'none'}.")
    return getattr(module, name)


def spec_of(cls: type) -> str:
    """The name by which `locate` finds the class."""
    module = sys.modules[cls.__module__]
    file = getattr(module, "__file__", None)
    return f"{module.__name__ if module.__package__ or not file else Path(file).resolve()}:{cls.__name__}"


def _import_module(name: str, said: str) -> ModuleType:
    if "" not in sys.path:
        sys.path.append("")  # As under `python -m`, but last, so that no local file hides a package.
    is_first = gc.isenabled() and "mindspore" not in sys.modules
    try:
        with uncollected():
            module = importlib.import_module(name)
            if is_first:
                gc.freeze()  # Leaving MindSpore's modules alone saves most of a second.
            return module
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise InputError(f"{said}: there is no module {name}. Install it, or name its file.") from error


def _import_file(path: Path, said: str) -> ModuleType:
    if not path.is_file():
        raise InputError(f"{said}: there is no file {path}. Check the path.")
    path = path.resolve()
    for module in list(sys.modules.values()):
        if vars(module).get("__file__") == str(path) if isinstance(module, ModuleType) else False:
            return module
    sys.path.append(str(path.parent))  # for the file's own neighbours
    taken = path.stem in sys.modules or path.stem in sys.stdlib_module_names or not path.stem.isidentifier()
    name = f"stepcell_task_{len(sys.modules)}" if taken else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # The compiler looks it up there.
    spec.loader.exec_module(module)
    return module
