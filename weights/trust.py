"""What this machine has trained with: a record in the user's cache, which no model file can forge.

Code files and runs' `config.yaml` are known by their SHA-256, so a file that takes another's place is a stranger.
"""

import hashlib
import importlib.machinery
import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from stepcell.runtime.io.cache import cache_folder
from stepcell.runtime.io.files import sha256
from stepcell.runtime.locate import locate, spec_of


def record(file: Path, notes: Mapping[str, str] | None = None) -> None:
    """Without a cache to write to, a run still trains. Its code must then be named to open its model."""
    place = str(file.resolve())
    with suppress(OSError):
        (folder := _folder(sha256(file))).mkdir(parents=True, exist_ok=True)
        entry = folder / f"{hashlib.sha256(ascii(place).encode()).hexdigest()[:16]}.json"
        entry.write_text(json.dumps([place, notes or {}]))


def is_recorded(file: Path) -> bool:
    return bool(_places(sha256(file)))


def notes_on(file: Path) -> dict[str, str]:
    """What was recorded with the file, if it lies where it did."""
    return _places(sha256(file)).get(str(file.resolve()), {})


def code_file(spec: str) -> Path | None:
    """The file of `file.py:Class`, or of `module:Class` if that is imported."""
    where = spec.rpartition(":")[0]
    file = where if where.endswith(".py") else getattr(sys.modules.get(where), "__file__", None)
    return Path(file).expanduser() if file and Path(file).expanduser().is_file() else None


def imported_class(spec: str, checksum: str | None, base: type) -> type | None:
    """The subclass of `base` that a model file names, if this program has it already. Nothing is imported."""
    classes: list[type] = [base]
    for cls in classes:
        classes += type.__subclasses__(cls)
    found = [
        cls
        for cls in reversed(classes)
        if isinstance(sys.modules.get(cls.__module__), ModuleType) and _is_named(cls, spec)
    ]
    same = [cls for cls in found if (file := code_file(spec_of(cls))) and sha256(file) == checksum]
    return next(iter(same or found), None)


def recorded_class(spec: str, checksum: str | None, base: type) -> type | None:
    """The same from the file that this machine trained it with, unless that has changed since the last training."""
    where, _, name = spec.rpartition(":")
    for place in _places(checksum) if checksum else ():
        if not (Path(place).is_file() and place in _places(sha256(Path(place)))):
            continue
        if where.endswith(".py") or _imports_as(where, Path(place)):
            found = locate(f"{place}:{name}" if where.endswith(".py") else spec, "--weights: its class")
            return found if isinstance(found, type) and issubclass(found, base) else None
    return None


def _is_named(cls: type, spec: str) -> bool:
    where, _, name = spec.rpartition(":")
    if not where.endswith(".py"):
        exported = getattr(sys.modules.get(where), "__dict__", {}).get(name)
        return cls is exported or (cls.__module__, cls.__name__) == (where, name)
    file = vars(sys.modules[cls.__module__]).get("__file__")
    return cls.__name__ == name and bool(file) and Path(str(file)).name == Path(where).name


def _imports_as(module: str, file: Path) -> bool:
    """Whether importing `module` would lead to `file`. Asking `importlib` for it would run its packages."""
    top, *inner = module.split(".")
    finders = (finder.find_spec(top, None) for finder in sys.meta_path)
    found = next(filter(None, finders), None) or importlib.machinery.PathFinder.find_spec(top, [""])
    if found is None:
        return False
    if found.submodule_search_locations is None:
        return not inner and Path(found.origin or "").resolve() == file
    homes = [Path(folder, *inner).resolve() for folder in found.submodule_search_locations][:1]
    return any(file in (home / "__init__.py", home.with_suffix(".py")) for home in homes)


def _places(checksum: str) -> dict[str, dict[str, str]]:
    """Where a file with this content lay when it was trained with, and what was noted of it there."""
    places = {}
    for entry in sorted(_folder(checksum).glob("*.json")) if checksum.isalnum() else ():
        with suppress(OSError, ValueError):
            place, notes = json.loads(entry.read_bytes())
            places[place] = notes
    return places


def _folder(checksum: str) -> Path:
    return cache_folder("trained") / checksum
