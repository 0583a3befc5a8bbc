"""Builds the top-level folders as packages of `stepcell`, without the links in src/stepcell: a zip file has none."""

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

FOLDERS = ("datasets", "kernels", "losses", "metrics", "nets", "runtime", "trainers", "weights")


class Build(build_py):
    def find_package_modules(self, package: str, package_dir: str) -> list[tuple[str, str, str]]:
        """`package_dir` can name only folders, and cli.py is a file."""
        found = super().find_package_modules(package, package_dir)
        if package != "stepcell":
            return found
        return [*(module for module in found if module[1] != "cli"), (package, "cli", "cli.py")]


setup(
    packages=[
        "stepcell",
        *(f"stepcell.{name}" for name in find_packages(include=[f"{f}*" for f in FOLDERS])),
    ],
    package_dir={"stepcell": "src/stepcell", **{f"stepcell.{folder}": folder for folder in FOLDERS}},
    cmdclass={"build_py": Build},
)
