"""The requirements in setup.cfg."""

from configparser import ConfigParser

from commands import ROOT
from packaging.requirements import Requirement
from packaging.version import Version

_SETUP = ConfigParser()
_SETUP.read(ROOT / "setup.cfg", encoding="utf-8")


def _parsed(text):
    return [Requirement(line) for line in text.splitlines() if line and not line.startswith("stepcell[")]


BASE = _parsed(_SETUP["options"]["install_requires"])
EXTRAS = {name: _parsed(text) for name, text in _SETUP["options.extras_require"].items()}


def lower_bound(requirement):
    bounds = [Version(clause.version) for clause in requirement.specifier if clause.operator in (">=", "~=")]
    return max(bounds, default=None)
