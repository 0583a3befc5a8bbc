"""A MindSpore training library for vision: one train step, five tasks, and runs that are never lost.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that the command line starts
without MindSpore.
"""

from pathlib import Path

import lazy_loader

if not Path(__path__[0], "runtime").is_dir():  # A checkout without links: the folders are at its top.
    __path__.insert(0, str(Path(__file__).resolve().parents[2]))

from stepcell.runtime.process.environment import prepare

prepare()

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
