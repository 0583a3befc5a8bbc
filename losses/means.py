"""The mean of a large tensor."""

from mindspore import Tensor


def mean_of(x: Tensor) -> Tensor:
    """`x.mean()` of a float32 tensor. On a CPU, that and its gradient take twenty times as long."""
    return x.reshape(-1, x.shape[-1]).sum(1).sum() / x.size
