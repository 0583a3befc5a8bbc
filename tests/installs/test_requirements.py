"""setup.cfg names every package that the source imports, and the lowest version of each."""

import ast
import os
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

from commands import ROOT
from declared import BASE, EXTRAS, lower_bound
from packaging.utils import canonicalize_name


def imported_packages():
    """The top-level names, including those that are imported inside functions."""
    for folder, _, names in os.walk(ROOT / "src" / "stepcell", followlinks=True):
        for file in (Path(folder, name) for name in names if name.endswith(".py")):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Import):
                    yield from (alias.name.partition(".")[0] for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    yield node.module.partition(".")[0]


def test_every_requirement_has_a_lower_bound():
    requirements = [*BASE, *(requirement for extra in EXTRAS.values() for requirement in extra)]
    assert not [requirement.name for requirement in requirements if lower_bound(requirement) is None]


def test_every_import_is_declared():
    optional = [requirement for name, extra in EXTRAS.items() if name != "dev" for requirement in extra]
    declared = {canonicalize_name(requirement.name) for requirement in [*BASE, *optional]}
    imported, providers = (
        set(imported_packages()) - {"stepcell", *sys.stdlib_module_names},
        packages_distributions(),
    )
    assert {"numpy", "aiohttp"} <= imported
    # An extra that is not installed here is known by its name alone.
    assert not [
        name for name in imported if declared.isdisjoint(map(canonicalize_name, providers.get(name, [name])))
    ]
