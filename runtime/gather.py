"""Picking rows from each sample of a batch, in operators that ONNX can export."""

import mindspore as ms
from mindspore import Tensor, ops


def take(values: Tensor, indices: Tensor) -> Tensor:
    """(N, A, ...), (N, K) or (K,) -> (N, K, ...), each image's own rows.

    `ops.gather` with `batch_dims` would do, but has no ONNX form. A gather along axis 1 transposes its gradient twice.
    """
    batch, count = values.shape[0], values.shape[1]
    rows = ops.reshape(values, (batch * count,) + values.shape[2:])
    starts = ops.arange(batch, dtype=ms.int32).reshape(batch, 1) * count
    return ops.gather(rows, indices + starts, 0)
