"""Moved to `formats`."""

from stepcell.datasets.labels.formats.yolo import *  # noqa: F403
