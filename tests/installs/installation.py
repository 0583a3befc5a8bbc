"""The built wheel in a new virtual environment, far from the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from commands import ROOT
from declared import BASE

UV = (sys.executable, "-m", "uv", "--no-python-downloads")


class Installation:
    """Without extras. `resolution` is uv's: `highest`, or `lowest-direct` for the bounds in setup.cfg."""

    def __init__(self, folder, python_version, resolution):
        self.folder, self.python = folder, folder / "venv" / "bin" / "python"
        self.variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.variables |= {"STEPCELL_CACHE": str(folder / "cache"), "NO_PROXY": "127.0.0.1"}
        self.variables |= {"STEPCELL_REQUIRE_KERNELS": "1"}
        self.run(*UV, "venv", "--python", _interpreter(python_version), folder / "venv")
        # uv lowers only what it is given, not what a wheel requires.
        lowered = BASE if resolution == "lowest-direct" else []
        self.install("--resolution", resolution, self._build_wheel(), *lowered)

    def install(self, *arguments):
        self.run(*UV, "pip", "install", "--python", self.python, "--only-binary", ":all:", *arguments)

    def versions(self):
        listed = json.loads(self.run(*UV, "pip", "list", "--python", self.python, "--format", "json"))
        return {package["name"]: package["version"] for package in listed}

    def stepcell(self, *arguments):
        return self.run(self.python.with_name("stepcell"), *arguments)

    def run(self, *command, **variables):
        """What the command prints. Its failure fails the test."""
        done = subprocess.run(
            list(map(str, command)),
            capture_output=True,
            text=True,
            env=self.variables | variables,
            cwd=self.folder,
            timeout=1200,
        )
        assert done.returncode == 0, f"exit code {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done.stdout

    def _build_wheel(self):
        """From a copy, because setuptools writes into the source and packs what an earlier build has left."""
        junk = shutil.ignore_patterns(".*", "runs", "build", "dist", "*.egg-info", "__pycache__")
        source = shutil.copytree(ROOT, self.folder / "source", symlinks=True, ignore=junk)
        self.run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", self.folder, source)
        shutil.rmtree(source)
        return next(self.folder.glob("*.whl"))


def _interpreter(version):
    found = subprocess.run([*UV, "python", "find", "--system", version], capture_output=True, text=True)
    if found.returncode:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"needs python{version} on the PATH ({found.stderr.strip()})")
    return found.stdout.strip()
