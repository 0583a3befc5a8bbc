"""Pairing serves denoising too, and lives in `datasets.paired`."""

from stepcell.datasets.paired.clips import Clip, readable_clips, refuse, size_text, sound_clips
from stepcell.datasets.paired.matching import by_folder, match
from stepcell.datasets.paired.names import words

__all__ = ["Clip", "by_folder", "match", "readable_clips", "refuse", "size_text", "sound_clips", "words"]
