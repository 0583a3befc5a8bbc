"""Every use of MindSpore's private API, so that a new release of it breaks one module and its tests."""

from typing import Any

from mindspore import nn
from mindspore.graph.api import _pynative_executor

_CALL_WRAPPERS = (
    "_forward_pre_hook",
    "_forward_hook",
    "_backward_pre_hook",
    "_backward_hook",
    "_recompute_cell",
    "_shard_fn",
    "has_bprop",
)


def abandon_gradient() -> None:
    """A failure inside an uncompiled gradient leaves MindSpore recording one, which ruins every later step."""
    _pynative_executor.set_grad_flag(False)
    _pynative_executor.clear_res()


def is_wrapped(cell: nn.Cell) -> bool:
    """Whether calling the cell does more than its `construct`: hooks, recomputation, a gradient of its own."""
    return any(getattr(cell, name) for name in _CALL_WRAPPERS)


def children(cell: nn.Cell) -> dict[str, nn.Cell]:
    """Unlike `name_cells()`, with a child under each of its names."""
    return dict(cell._cells)


def replace_child(parent: nn.Cell, name: str, child: nn.Cell) -> None:
    """Unlike `setattr`, without renaming the child's parameters."""
    parent._cells[name] = child
    if isinstance(parent, nn.SequentialCell):
        parent.cell_list = list(parent._cells.values())


def checkpoint_message() -> Any:
    """An empty protobuf message of the kind that a `.ckpt` file holds."""
    from mindspore.train.checkpoint_pb2 import Checkpoint

    return Checkpoint()
