"""Usage: python -m benchmarks.parity [AREA...]

Each area's file has three steps. `record` runs the references and saves their weights and outputs. `compare` opens
those files as a user would, and exports them again. `reload` gives the exported files back to the references.
"""

import importlib
import os
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

TOLERANCE = 1e-4
ROOT = Path(__file__).resolve().parents[2]
AREAS = [
    module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]) if module.name[0] != "_"
]
# From before MindSpore is imported, which caps the instruction set and the threads, and so changes PyTorch's rounding.
ENVIRONMENT = dict(os.environ)


def with_pytorch(area: str, step: str, folder: str) -> None:
    """PyTorch has an environment of its own: it needs NumPy 2, and MindSpore NumPy 1."""
    code = f"import sys, pathlib, benchmarks.parity.{area} as area; area.{step}(pathlib.Path(sys.argv[1]))"
    subprocess.run(
        [ROOT / ".venv-bench/bin/python", "-c", code, folder], check=True, cwd=ROOT, env=ENVIRONMENT
    )


def main(areas: list[str]) -> int:
    differences = {}
    for area in areas or AREAS:
        with tempfile.TemporaryDirectory() as folder:
            with_pytorch(area, "record", folder)
            differences |= importlib.import_module(f"benchmarks.parity.{area}").compare(Path(folder))
            with_pytorch(area, "reload", folder)
    print("| Case | Largest difference |\n|---|---|")
    for case, difference in differences.items():
        print(f"| {case} | {difference:.1e}{'' if difference <= TOLERANCE else ', too large'} |")
    return int(not all(difference <= TOLERANCE for difference in differences.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
