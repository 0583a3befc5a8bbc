"""Runs every kernel of a compiled library on odd shapes, without MindSpore, and saves the outputs.

Usage: kernel_calls.py LIBRARY OUT.npz
"""

import ctypes
import sys

import numpy as np


def call(library, name, inputs, output_shapes):
    outputs = [np.full(shape, np.nan, np.float32) for shape in output_shapes]
    arrays = [np.array(array, np.float32) for array in inputs] + outputs
    count = len(arrays)
    shapes = [(ctypes.c_int64 * array.ndim)(*array.shape) for array in arrays]
    code = getattr(library, name)(
        count,
        (ctypes.c_void_p * count)(*[array.ctypes.data for array in arrays]),
        (ctypes.c_int * count)(*[array.ndim for array in arrays]),
        (ctypes.c_void_p * count)(*map(ctypes.addressof, shapes)),
        (ctypes.c_char_p * count)(*[b"float32"] * count),
        None,
        None,
    )
    assert code == 0, name
    return outputs


def run_case(library, rng):
    library.set_threads(int(rng.integers(1, 5)))
    n, (c, k) = rng.integers(1, 4), rng.choice([1, 3, 8, 9, 17, 35, 70, 200], 2)
    size, stride = (3, 1) if rng.random() < 0.5 else (rng.integers(1, 5), rng.integers(1, 4))
    pad = rng.integers(size)
    h, w = rng.integers(size, 40 if c * k < 1000 else 10, 2)
    out = [(length + 2 * pad - size) // stride + 1 for length in (h, w)]
    x, dx, weight, y, pooled = map(
        rng.standard_normal, [(n, c, h, w), (n, c, h, w), (k, c, size, size), (n, k, *out), (n, c, *out)]
    )
    conv, pool = [stride, stride, 1, 1, pad, pad], [size, size, stride, stride, pad, pad]
    filters = rng.standard_normal((c, 1, size, size))  # depthwise
    norm = [x, *rng.random((5, c)), [0.1, 0.1]]
    for name, inputs, shapes in [
        ("Convolve", [x, weight, rng.random(k), conv], [y.shape]),
        ("ConvolveNorm", [x, weight, rng.random(k), conv, *rng.random((5, k)), [0.1, 0.1]], [y.shape]),
        ("Deconvolve", [y, weight, rng.random(c), conv], [x.shape]),
        ("ConvolveGrad", [y, weight, x, conv], [x.shape]),
        ("DeconvolveGrad", [x, weight, y, conv], [y.shape]),
        ("WeightGrad", [x, weight, y, conv], [weight.shape]),
        ("Convolve", [x, filters, rng.random(c), conv], [pooled.shape]),
        ("ConvolveGrad", [pooled, filters, x, conv], [x.shape]),
        ("WeightGrad", [x, filters, pooled, conv], [filters.shape]),
        ("BiasGrad", [y, np.zeros(k)], [k]),
        ("BatchNorm", norm, [x.shape, c, c, c, c]),
        ("FrozenNorm", norm, [x.shape]),
        ("BatchNormGrad", [*norm, dx], [x.shape, c, c, c]),
        ("FrozenNormGrad", [*norm, dx], [x.shape, c, c, c]),
        ("Activate", [x, [0.2]], [x.shape]),
        ("ActivateGrad", [x, [0.2], dx], [x.shape, 1]),
        ("MaxPool", [x, pool], [pooled.shape]),
        ("MaxPoolGrad", [x, pool, pooled], [x.shape]),
    ]:
        yield from call(library, name, inputs, shapes)


def run_all(path):
    library, rng = ctypes.CDLL(str(path)), np.random.default_rng(0)
    return [output for _ in range(40) for output in run_case(library, rng)]


if __name__ == "__main__":
    np.savez(sys.argv[2], *run_all(sys.argv[1]))
