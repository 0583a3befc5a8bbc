"""Products of matrices."""

import math
import string
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
from mindspore import ops

from stepcell.nets.imported.operators.elementwise import greater, maximum
from stepcell.nets.imported.values import (
    Operand,
    Shape,
    Value,
    broadcast,
    call,
    cast,
    require,
    reshape,
    select,
    swapped,
    take,
    transpose,
)


def matmul(a: Operand, b: Operand, *, out: Shape) -> Operand:
    """As NumPy's."""
    require(a.shape[-1], "a product over nothing")
    a, b = reshape(a, (1, *a.shape)) if a.ndim == 1 else a, reshape(b, (*b.shape, 1)) if b.ndim == 1 else b
    if b.ndim == 2:
        return reshape(call(ops.MatMul(), reshape(a, (-1, a.shape[-1])), b), out)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (reshape(broadcast(x, batch + x.shape[-2:]), (math.prod(batch), *x.shape[-2:])) for x in (a, b))
    return reshape(call(ops.BatchMatMul(), a, b), out)


def along(x: Operand, shape: Shape, axis: int, matrix: Any) -> Operand:
    """`x` of that shape, with each line along the axis multiplied by a constant (new length, old length)."""
    last = swapped(attrs.evolve(x, shape=shape) if isinstance(x, Value) else x, axis, -1, len(shape))
    y = matmul(last, np.ascontiguousarray(matrix.T, np.float32), out=(*last.shape[:-1], len(matrix)))
    return swapped(y, axis, -1, len(shape))


def _gemm(
    a: Operand,
    b: Operand,
    c: Operand = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if a.ndim == 2 and all(a.shape):
        y = call(ops.MatMul(bool(transA), bool(transB)), a, b)
    else:
        a, b = (
            swapped(a, -1, -2, a.ndim) if transA and a.ndim > 1 else a,
            transpose(b, (1, 0)) if transB else b,
        )
        y = matmul(a, b, out=(*a.shape[:-1], b.shape[1]))
    y = y if alpha == 1 else y * alpha
    return y if c is None else y + (c if beta == 1 else c * beta)


def _dense(x: Operand, weight: Operand, bias: Operand = None, *, out: Shape) -> Operand:
    return reshape(_gemm(reshape(x, (-1, x.shape[-1])), weight, bias, transB=1), out)


def _einsum(*operands: Operand, out: Shape, equation: str) -> Operand:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    names = given.split(",")
    spare = max(x.ndim - len(own.replace("...", "")) for x, own in zip(operands, names, strict=True))
    if not arrow:
        wanted = "..." + "".join(sorted(name for name in given if name.isalpha() and given.count(name) == 1))
    wanted = wanted.replace("...", string.digits[:spare])
    terms = [
        (x, own.replace("...", string.digits[spare - (x.ndim - len(own) + 3) : spare]))
        for x, own in zip(operands, names, strict=True)
    ]
    require(all(len(set(own)) == len(own) for _, own in terms), "a diagonal")
    x, own = terms.pop(0)
    for place, (other, theirs) in enumerate(terms or [(np.ones((), x.dtype), "")]):
        x, own = _contracted(
            x, own, other, theirs, wanted + "".join(later for _, later in terms[place + 1 :])
        )
    return reshape(transpose(x, [own.index(name) for name in wanted]), out)


def _contracted(a: Operand, ours: str, b: Operand, theirs: str, kept: str) -> tuple[Operand, str]:
    """The product of two tensors with named axes, summed over those that are not `kept`; and the names of its own."""
    sizes: dict[str, int] = {}
    for name, length in zip(ours + theirs, a.shape + b.shape, strict=True):
        sizes[name] = max(length, sizes.get(name, 0))
    summed = [name for name in sizes if name not in kept]
    shared, rows, columns = (
        [name for name in sizes if name in kept and (name in ours, name in theirs) == sides]
        for sides in ((True, True), (True, False), (False, True))
    )

    def matrices(x: Operand, own: str, *groups: list[str]) -> Operand:
        order = [name for group in groups for name in group]
        x = transpose(x, [own.index(name) for name in order if name in own])
        lengths = iter(x.shape)
        x = reshape(x, [next(lengths) if name in own else 1 for name in order])
        x = broadcast(x, tuple(sizes[name] for name in order))
        return reshape(x, [math.prod(sizes[name] for name in group) for group in groups])

    names = [*shared, *rows, *columns]
    y = call(
        ops.BatchMatMul(),
        matrices(a, ours, shared, rows, summed),
        matrices(b, theirs, shared, summed, columns),
    )
    return reshape(y, [sizes[name] for name in names]), "".join(names)


def _attention(
    *inputs: Operand,
    out: Shape,
    scale: Any = None,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softcap: float = 0,
) -> Operand:
    queries, keys, values, mask, *past = *inputs, None
    require(all(x is None for x in past), "a cache")
    if is_packed := queries.ndim == 3:
        queries, keys, values = (
            transpose(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))
            for x, heads in ((queries, q_num_heads), (keys, kv_num_heads), (values, kv_num_heads))
        )
    if (sharing := queries.shape[1] // keys.shape[1]) > 1:
        heads = np.arange(queries.shape[1]) // sharing
        keys, values = (
            attrs.evolve(take(x, heads, 1), shape=(*queries.shape[:2], *x.shape[2:])) for x in (keys, values)
        )
    shape, lowest = (*queries.shape[:3], keys.shape[2]), np.float32(-1e30)
    logits = matmul(queries, swapped(keys, 2, 3, 4), out=shape) * (scale or queries.shape[3] ** -0.5)
    if softcap:
        logits = call(ops.Tanh(), logits / softcap) * softcap
    if mask is not None:
        require(mask.shape[-1] == shape[-1], "a mask that is shorter than the keys")
        logits = select(mask, logits, lowest, shape) if mask.dtype == bool else maximum(logits + mask, lowest)
    if is_causal:
        logits = select(np.tri(shape[2], shape[3], dtype=bool), logits, lowest, shape)
    shares = call(ops.Softmax(3), logits)
    if mask is not None:  # A query that may see nothing gives 0.
        shares = shares * cast(greater(logits, lowest), np.float32)
    y = matmul(attrs.evolve(shares, shape=shape), values, out=(*shape[:3], values.shape[3]))
    return reshape(swapped(y, 1, 2, 4), out) if is_packed else y


OPERATORS: dict[str, Callable[..., Any]] = {
    "Attention": _attention,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "MatMul": matmul,
    "stepcell.Dense": _dense,
}
