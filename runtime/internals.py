"""Every use of MindSpore's private API, so that a new release of it breaks one module and its tests."""

import ctypes
import os
import re
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import MethodDescriptorType
from typing import Any
from unittest import mock

from mindspore import Tensor, get_context, nn
from mindspore._c_expression import MSContext
from mindspore.graph.api import _JitExecutor, _pynative_executor
from mindspore.ops._primitive_cache import _PRIM_CACHE
from mindspore.ops.operations.math_ops import NPUClearFloatStatusV2, NPUGetFloatStatusV2
from mindspore.ops.primitive import Primitive, _run_op
from mindspore.train.callback import _InternalCallbackParam

CallbackParameters = _InternalCallbackParam
"""The dict with attributes that a `RunContext` insists on."""

_BUSY_THREAD = re.compile(rb"\((Actor|Kernel)Thread_\d+\) R")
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
    """Stop recording a gradient. A failure inside an uncompiled one leaves it on, and ruins every later step."""
    _pynative_executor.set_grad_flag(False)
    _pynative_executor.clear_res()


def failed_to_compile(error: Exception) -> bool:
    """Whether an `ms.jit` function raised `error` while it was compiled, so that none of it has run."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is _JitExecutor.compile.__code__ for frame, _ in frames)


def records_gradient() -> bool:
    """Whether uncompiled operators are being recorded for a gradient."""
    return bool(_pynative_executor.grad_flag())


def forget_kernels() -> None:
    """Drop the kernels that uncompiled operators keep for every shape: about 1 MB for each size of image."""
    if not records_gradient():  # it would drop the gradient that is being recorded
        _pynative_executor.clear_res()


def await_idle_threads(seconds: float = 1.0) -> None:
    """Wait for MindSpore's threads: they spin for milliseconds after an operator, and hold a lock as they stop."""
    deadline = time.monotonic() + seconds
    for status in Path("/proc/self/task").glob("*/stat"):
        with suppress(OSError):  # a thread that has ended
            while _BUSY_THREAD.search(status.read_bytes()) and time.monotonic() < deadline:
                time.sleep(0.001)


def restart_threads() -> bool:
    """Start MindSpore's threads in a forked child, whose operators would else hang. False if it cannot be done.

    MindSpore has the function for this, `ActorMgr::ChildAfterFork`, and does not call it.
    """
    if get_context("device_target") != "CPU":  # A card's driver does not follow into a fork.
        return False
    try:
        core = ctypes.CDLL("libmindspore_core.so", os.RTLD_NOLOAD | os.RTLD_LAZY)
        manager = ctypes.c_char.in_dll(core, "_ZN9mindspore8ActorMgr8actorMgrE")
        core["_ZN9mindspore8ActorMgr14ChildAfterForkEv"](ctypes.byref(manager))
    except (OSError, ValueError, AttributeError):
        return False
    return True


def has_run_graph() -> bool:
    """Whether this process has the thread that hands over a graph's results, which a fork cannot restart."""
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # a thread that has ended
            if name.read_bytes().strip() == b"frontend_queue":
                return True
    return False


def operator_arguments(operator: Any) -> dict[str, Any]:
    """The arguments that the operator's class was called with."""
    return dict(operator.init_attrs)


def is_wrapped(cell: nn.Cell) -> bool:
    """Whether calling the cell does more than its `construct`: hooks, recomputation, a gradient of its own."""
    return any(getattr(cell, name) for name in _CALL_WRAPPERS)


def lasting(func: Any, args: Any) -> Callable[..., Any]:
    """What a dispatch mode was given, to be called later. For a `Primitive`, its `func` points into the stack."""
    return _run_op if isinstance(args[0], Primitive) else func


def prepare_call(cell: nn.Cell) -> None:
    """What a cell does at its first uncompiled call, which changes its attributes."""
    if not (cell._init_flag or cell._is_check_and_refresh):
        cell._init_check()
        cell._self_check()


def checkpoint_message() -> Any:
    """An empty protobuf message of the kind that a `.ckpt` file holds."""
    from mindspore.train.checkpoint_pb2 import Checkpoint

    return Checkpoint()


def plugin_errors() -> list[str]:
    """Why back ends failed to load when MindSpore was imported."""
    return MSContext.get_instance().load_plugin_error().splitlines()


def saturates() -> bool:
    """Whether an overflow gives the largest number in place of infinity: on a 910A, and on a 910B if asked."""
    has = MSContext.get_instance().ascend_soc_supports_feature
    asked = os.environ.get("MS_ASCEND_CHECK_OVERFLOW_MODE") == "SATURATION_MODE"
    return get_context("device_target") == "Ascend" and (
        has("amp_loss_scale_train_classic_target") or (has("train_hq_dtype_line") and asked)
    )


def status_operators() -> tuple[Any, Any]:
    """The operators that clear and read the overflow register of such a card."""
    return NPUClearFloatStatusV2(), NPUGetFloatStatusV2()


def stop_sinking(dataset: Any) -> None:
    """Stop sending the data set to the device. `data_sink` would repeat it for ever."""
    dataset.__transfer_dataset__.stop_send()
    dataset.__transfer_dataset__.release()


def tensors_in(value: Any) -> list[Tensor]:
    """Those among an operator's arguments or results, as a dispatch mode gets them, at any depth."""
    if isinstance(value, tuple | list):
        return [tensor for part in value for tensor in tensors_in(part)]
    return [value] if isinstance(value, Tensor) else []


def set_note(tensor: Tensor, note: Any) -> None:
    """Attach a value to a tensor. An attribute would be lost: a dispatch mode gets new Python objects."""
    tensor._set_user_data("stepcell", note)


def note_of(tensor: Tensor) -> Any:
    return tensor._get_user_data("stepcell")


def bare_shape(tensor: Tensor) -> tuple[int, ...]:
    """The tensor's real shape, even while `Tensor.shape` is patched."""
    return tensor._shape


def native_tensor_methods() -> list[str]:
    """The public methods and the operators that `Tensor` has from C++."""
    return [
        name
        for name, method in vars(Tensor.__base__).items()
        if isinstance(method, MethodDescriptorType)
        and name not in vars(Tensor)
        and (name.startswith("__") or not name.startswith("_"))
    ]


def fresh_primitives() -> Any:
    """A block in which functions such as `ops.interpolate` neither reuse earlier primitives nor leave theirs."""
    return mock.patch.dict(_PRIM_CACHE, clear=True)
