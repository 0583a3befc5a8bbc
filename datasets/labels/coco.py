"""Moved to `formats`."""

from stepcell.datasets.labels.formats.coco import *  # noqa: F403
