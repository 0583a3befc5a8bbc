"""Runs every kernel of a compiled library on odd shapes, without MindSpore, and saves the outputs.

Usage: kernel_calls.py LIBRARY OUT.npz
"""

import ctypes
import sys

import numpy as np

from stepcell.kernels.stages import Chain, Norm, Product, Stage, Window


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


def run_chain(library, rng, x, stages, weights):
    """Forward, keeping and not, and both backward kernels."""
    state = [rng.random(stage.features) + 0.5 for stage in stages if stage.norm for _ in range(2)] or [[0]]
    for keeps in (True, False)[: 1 if any(stage.norm == Norm.LIVE for stage in stages) else 2]:
        chain = Chain(tuple(stages), keeps, False)
        shapes, given = chain.shapes(x.shape), [x, chain.table(x.shape), *weights, *state]
        y, kept = call(library, "RunChain", given, [shapes[-1], max(1, chain.kept(shapes))])
        given += [y, kept, rng.standard_normal(y.shape)]
        first = shapes[0] if chain.leads else x.shape
        yield y
        yield from call(library, "ChainGrad", given, [first, *map(np.shape, weights)])
    yield from call(library, "ChainInputGrad", given, [first])


def run_layers(library, rng):
    n, (c, k) = int(rng.integers(1, 4)), rng.choice([1, 3, 8, 9, 17, 35, 70, 200], 2).tolist()
    size, stride = [(3, 1), (3, 1), (1, 1), rng.integers(1, [5, 4]).tolist()][rng.integers(4)]
    pad = int(rng.integers((size + 1) // 2))
    h, w = rng.integers(size, 40 if c * k < 1000 else 10, 2).tolist()
    window = Window((size, size), (stride, stride), (1, 1), (pad,) * 4)
    x, noise = rng.standard_normal((n, c, h, w)), rng.standard_normal
    # Slopes near 1, or rounding would decide on which side of a kink a gradient is taken.
    norm = {"norm": Norm(rng.integers(1, 3)) if h * w > 99 else Norm.FROZEN, "epsilon": 0.1, "momentum": 0.1}
    slopes = np.full(c, 1 - 1e-6)
    conv = Stage(0, Product.CONVOLUTION, window, (c, k), biased=True)
    filters = noise((k, c, size, size))
    for stages, weights in [
        ([conv._replace(features=k, **norm)], [filters, *noise((3, k))]),
        ([Stage(0, Product.TRANSPOSED, window, (c, k))], [noise((c, k, size, size))]),
        ([conv._replace(channels=(c, c), slopes=c)], [noise((c, 1, size, size)), noise(c), slopes]),
        ([Stage(0, Product.DENSE, channels=(w, k), biased=True)], [noise((k, w)), noise(k)]),
        (
            [Stage(0, features=c, **norm), Stage(1, Product.CONVOLUTION, channels=(c, c), skip=0)],
            [*noise((2, c)), noise((c, c, 1, 1))],
        ),
        ([Stage(0, features=c, **norm), conv._replace(source=1)], [*noise((2, c)), filters, noise(k)]),
    ]:
        yield from run_chain(library, rng, x, stages, weights)
        # Only for the sanitizer: at another width, other products are rounded.
        list(run_chain(library, rng, x, [stage._replace(bfloat16=True) for stage in stages], weights))
    out, pool = window.output_size(x.shape), [size, size, stride, stride, pad, pad]
    yield from call(library, "ConvolveGrad", [noise((n, k, *out)), filters, x, window.settings], [x.shape])
    yield from call(library, "MaxPool", [x, pool], [(n, c, *out)])
    yield from call(library, "MaxPoolGrad", [x, pool, noise((n, c, *out))], [x.shape])


def run_others(library, rng):
    n, c, h, w = rng.integers(1, [4, 9, 30, 30]).tolist()
    packed, spread, coarse = map(rng.random, [(n, 4 * c, h, w), (n, c, 2 * h, 2 * w), (n, c, h, w)])
    logits, tensors = rng.random((n, h)), [packed, coarse]
    settings = [[[0, 0.1], [1, 0]], 0.5, [0.1, 0.2]]
    boxes = np.sort(rng.integers(-9, 70, (n, h, 2, 2)), 2).reshape(n, h, 4)
    pooling, rules = (
        [packed.reshape(n, 4 * c, -1), boxes, [[0.5, h, w, 0]], [3, 2, 1, 1]],
        [8, 2, 0.51, 0.31, 0.11, 0.51],
    )
    yield from call(library, "AddEnlargedGrad", [spread, coarse, [0], spread], [spread.shape, coarse.shape])
    yield from call(library, "JoinGrad", [packed, [1, 1 + c], coarse], [packed.shape])
    for name, inputs, shape in [
        ("PixelShuffle", [packed], spread.shape),
        ("PixelShuffleGrad", [spread, packed], packed.shape),
        ("AddEnlarged", [spread, coarse, [0]], spread.shape),
        ("Join", [packed, coarse, [1, 3, 0, 99]], (n, 2 + c, h, w)),
        ("Contrast", [coarse, [0.1]], (n, c)),
        ("ContrastGrad", [coarse, [0.1], rng.random((n, c))], coarse.shape),
        ("RoIAlign", pooling, (n * h, 36 * c)),
        ("RoIAlignGrad", [*pooling, rng.random((n * h, 36 * c))], (n, 4 * c, h * w)),
        ("SampleBoxes", [boxes, rng.random((n, h)), boxes[:, :3], boxes[:, -1:], rules], (4, n, min(h, 8))),
        (
            "Propose",
            [logits, 0 * boxes, boxes[0], logits[0] / 2, [50] * 4, [0], [9, 0.51, 4, 0, h, h]],
            (n, 9, 5),
        ),
        ("Uniform", [[1, 2], coarse], coarse.shape),
        ("Squares", tensors, 2),
        ("Pack", tensors, packed.size + coarse.size),
        ("Unpack", [rng.random(packed.size + coarse.size), *tensors], 1),
        ("Momentum", [*settings, 0.9, *tensors * 3], 1),
        ("Adam", [*settings, 0.9, 0.99, 0.9, 0.99, 1e-8, 1, *tensors * 4], 1),
    ]:
        yield from call(library, name, inputs, [shape])


def run_blocks(library, rng):
    n, c, h, w = rng.integers(1, [3, 9, 40, 40]).tolist()

    def layers(product, *shapes):
        stages = [Stage(0, product, Window(shape[2:] or (1, 1))) for shape in shapes]
        rows = [
            value for stage, shape in zip(stages, shapes, strict=True) for value in stage.row((1, shape[0]))
        ]
        return [rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:])) for shape in shapes], rows

    weights, rows = layers(Product.DENSE, *[(6 * c, 6 * c)] * 4)
    queries, keys, bias = map(rng.random, [(n, h, 6 * c), (n, w, 6 * c), (n, w)])
    yield from call(
        library, "Attend", [queries, keys, keys, bias, *weights, [2, 1, 6 * c, *rows]], [queries.shape]
    )
    refine = [(4 * c, 4 * c, 3, 3), (4 * c, 3 * c, 3, 3), (4 * c, 3 * c, 3, 3), (c, 3 * c, 3, 3)]
    weights, rows = layers(
        Product.CONVOLUTION, *refine, (2, 4 * c, 1, 1), (4 * c, 2, 1, 1), (4 * c, 4 * c, 1, 1)
    )
    x = rng.random((n, 4 * c, h, w))
    yield from call(library, "Distil", [x, *weights, [c, 0.1, *rows]], [x.shape])


def run_case(library, rng):
    library.set_threads(int(rng.integers(1, 5)))
    return [*run_layers(library, rng), *run_others(library, rng), *run_blocks(library, rng)]


def run_all(path):
    library, rng = ctypes.CDLL(str(path)), np.random.default_rng(0)
    return [output for _ in range(24) for output in run_case(library, rng)]


if __name__ == "__main__":
    np.savez(sys.argv[2], *run_all(sys.argv[1]))
