"""Pairing serves denoising too, and lives in `datasets.paired`."""

from stepcell.datasets.paired.layouts import Layout
from stepcell.datasets.paired.parts import Part, find_parts

__all__ = ["Layout", "Part", "find_parts"]
