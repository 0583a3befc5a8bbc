"""Moved to `formats`."""

from stepcell.datasets.labels.formats.voc import *  # noqa: F403
