"""A MindSpore training library for vision: one train step, five tasks, and runs that are never lost.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that the command line starts
without MindSpore.
"""

import lazy_loader

from stepcell.runtime.environment import prepare

prepare()

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
