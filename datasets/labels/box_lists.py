"""Moved to `formats`."""

from stepcell.datasets.labels.formats.box_lists import *  # noqa: F403
