"""Switches a built network to the CPU kernels, in place."""

import ctypes
import functools
import logging
from collections.abc import Callable
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from stepcell.kernels import cells
from stepcell.kernels.build import BuildError, build_library
from stepcell.kernels.operators import Operators, Pair, Window

logger = logging.getLogger(__name__)


def accelerate(cell: nn.Cell, threads: int) -> None:
    """Makes the stock cells under `cell` run the C++ kernels, on `threads` threads in the whole process.

    Call it before the first run. Parameters and their paths stay, and each cell remains an instance of its
    class. Subclasses, and cells with settings that no kernel covers, are left alone; so is everything when
    the kernels cannot be built. A second call changes only the thread count.
    """
    loaded = _load()
    if loaded is None:
        return
    library, operators = loaded
    library.set_threads(threads)
    tree = [child for _, child in cell.cells_and_names()]
    for child in tree:
        if type(child) in _REWIRERS and _is_float32(child):
            _REWIRERS[type(child)](child, operators)
    for child in tree:
        if type(child).construct is nn.SequentialCell.construct:
            _fuse(child)


@functools.cache
def _load() -> tuple[ctypes.CDLL, Operators] | None:
    try:
        path = build_library()
        return ctypes.CDLL(str(path)), Operators(path)
    except (BuildError, OSError) as error:
        logger.warning(
            "Using the slower stock operators: the fast kernels could not be built (%s). "
            "They need a C++17 compiler, as c++ or $CXX.",
            error,
        )
        return None


def _is_float32(cell: nn.Cell) -> bool:
    cast = getattr(cell, "fp16", False) or getattr(cell, "bf16", False)  # set by Cell.to_float
    return not cast and all(parameter.dtype == ms.float32 for parameter in cell.get_parameters())


def _become(cell: nn.Cell, kind: type[nn.Cell], **attributes: Any) -> None:
    cell.__class__ = kind
    for name, value in attributes.items():
        setattr(cell, name, value)


def _floats(*values: float) -> Tensor:
    return Tensor(values, ms.float32)


def _pair(value: int | tuple[int, ...]) -> Pair:
    return (value, value) if isinstance(value, int) else (value[-2], value[-1])


def _convolution(cell: nn.Conv2d | nn.Conv2dTranspose, operators: Operators) -> None:
    transposed = isinstance(cell, nn.Conv2dTranspose)
    depthwise = 1 < cell.group == cell.in_channels == cell.out_channels
    if cell.group > 1 and not depthwise:
        return
    if transposed and (cell.pad_mode == "valid" or any(_pair(cell.output_padding))):
        return
    padding = (cell.padding,) * 4 if isinstance(cell.padding, int) else cell.padding
    padding = None if cell.pad_mode.lower() == "same" else padding
    window = Window(cell.kernel_size, _pair(cell.stride), _pair(cell.dilation), padding, depthwise)
    _become(
        cell,
        cells.FastConv2dTranspose if transposed else cells.FastConv2d,
        kernel=operators.convolve(window, transposed),
        settings=_floats(*window.stride, *window.dilation, *window.corner),
        no_bias=_floats(*[0] * cell.out_channels),
    )


def _batch_norm(cell: nn.BatchNorm2d, operators: Operators) -> None:
    _become(
        cell,
        cells.FastBatchNorm2d,
        batch_kernel=operators.batch_norm,
        frozen_kernel=operators.frozen_norm,
        assign=ops.Assign(),
        settings=_floats(cell.eps, cell.momentum),
        no_slope=_floats(1),
    )


def _prelu(cell: nn.PReLU, operators: Operators) -> None:
    _become(cell, cells.FastPReLU, kernel=operators.activate)


def _leaky_relu(cell: nn.LeakyReLU, operators: Operators) -> None:
    if cell.alpha <= 1:
        _become(cell, cells.FastLeakyReLU, kernel=operators.activate, w=_floats(cell.alpha))


def _max_pool(cell: nn.MaxPool2d, operators: Operators) -> None:
    size, (top, left) = _pair(cell.kernel_size), _pair(cell.padding if cell.use_pad else 0)
    if cell.use_pad:
        unusual = cell.return_indices or cell.max_pool.ceil_mode or _pair(cell.max_pool.dilation) != (1, 1)
        if unusual or top >= size[0] or left >= size[1]:
            return
    padding = None if cell.pad_mode.lower() == "same" else (top, top, left, left)
    window = Window(size, _pair(cell.stride), (1, 1), padding)
    settings = _floats(*size, *window.stride, *window.corner)
    _become(cell, cells.FastMaxPool2d, kernel=operators.max_pool(window), settings=settings)


_REWIRERS: dict[type[nn.Cell], Callable[[Any, Operators], None]] = {
    nn.Conv2d: _convolution,
    nn.Conv2dTranspose: _convolution,
    nn.BatchNorm2d: _batch_norm,
    nn.PReLU: _prelu,
    nn.LeakyReLU: _leaky_relu,
    nn.MaxPool2d: _max_pool,
}


def _fuse(sequence: nn.SequentialCell) -> None:
    """Joins each BatchNorm to the activation after it, in the list that the sequence runs."""
    steps: list[nn.Cell] = []
    for cell in sequence.cell_list:
        activation = type(cell) in (nn.ReLU, cells.FastPReLU, cells.FastLeakyReLU)
        if activation and steps and type(steps[-1]) is cells.FastBatchNorm2d and not _hooked(steps[-1], cell):
            steps[-1] = cells.NormActivation(steps[-1], cell, _floats(0) if type(cell) is nn.ReLU else cell.w)
        else:
            steps.append(cell)
    sequence.cell_list[:] = steps


def _hooked(*neighbours: nn.Cell) -> bool:
    """A hook runs only when its own cell is called."""
    kinds = ("_forward_pre_hook", "_forward_hook", "_backward_pre_hook", "_backward_hook")
    return any(getattr(cell, kind) for cell in neighbours for kind in kinds)
