"""Picking rows from each sample of a batch, in operators that ONNX can export."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops


def take(values: Tensor, indices: Tensor) -> Tensor:
    """(N, A, ...), (N, K) -> (N, K, ...), each image's own rows.

    `ops.gather` with `batch_dims` would do, but is exported to ONNX without them, and without a word.
    """
    batch, count = values.shape[0], values.shape[1]
    rows = ops.reshape(values, (batch * count,) + values.shape[2:])
    return ops.gather(rows, indices + _starts(batch, count), 0)


@ops.constexpr
def _starts(batch: int, count: int) -> Tensor:
    """Computed outside the graph: a comprehension inside it compiles for 0.1 s an item."""
    return Tensor(np.arange(batch)[:, None] * count, ms.int32)
