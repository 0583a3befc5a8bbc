"""The last part of a tensor's name, which MindSpore and PyTorch spell differently for the same stock layer."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

Value = TypeVar("Value")
IN_PYTORCH = {"gamma": "weight", "beta": "bias", "w": "weight", "embedding_table": "weight"}
IN_PYTORCH |= {"moving_mean": "running_mean", "moving_variance": "running_var"}


def with_pytorch_leaves(tensors: Mapping[str, Value]) -> dict[str, Value]:
    """Of arrays, or of their shapes. A `gamma` that is no norm's, such as a block's own scale, keeps its name."""

    def renamed(name: str, value: Value) -> str:
        layer, dot, leaf = name.rpartition(".")
        is_vector = len(value if isinstance(value, tuple) else np.shape(value)) == 1  # type: ignore[arg-type]
        if leaf in ("gamma", "beta"):
            is_stock = is_vector and f"{layer}.gamma" in tensors and f"{layer}.beta" in tensors
        else:
            is_stock = leaf in IN_PYTORCH and (is_vector or leaf == "embedding_table")
        return (
            f"{layer}.{IN_PYTORCH[leaf]}" if dot and is_stock and f"{layer}.weight" not in tensors else name
        )

    return {renamed(name, value): value for name, value in tensors.items()}
