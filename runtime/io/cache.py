"""Where the cache is."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    """The cache's folder for one kind of file, such as "models". It may not exist yet."""
    return Path(os.environ.get("STEPCELL_CACHE") or user_cache()) / name


def user_cache() -> Path:
    """The cache's default place. Compiled kernels stay there even where STEPCELL_CACHE moves the data."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stepcell"
