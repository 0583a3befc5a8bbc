"""Memory for work beside MindSpore's operators. It comes from MindSpore's pool, which keeps its pages."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import mindspore as ms
import numpy as np
from numpy.typing import NDArray

watcher: ContextVar[Callable[[Any], None] | None] = ContextVar("watcher", default=None)
"""Is told of each array, since a dispatch mode is not."""


def allocate(floats: int) -> NDArray[np.float32]:
    array = ms.mint.empty((floats,), dtype=ms.float32).asnumpy()
    if tell := watcher.get():
        tell(array)
    return array
