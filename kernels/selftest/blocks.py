"""Pooling, the kernels that move values about, GELU, random numbers, attention and IMDN's block."""

import math

import numpy as np

from stepcell.kernels.layouts import Product
from stepcell.kernels.selftest.chains import convolved, framed, padded, taps
from stepcell.kernels.selftest.trial import Array, Trial
from stepcell.kernels.stages import Stage


def max_pool(trial: Trial) -> None:
    window = padded(3, 2)
    settings = window.pool_settings

    def pooled(x: Array) -> Array:
        frame = framed(x, window, -np.inf)
        return np.max([frame[at] for _, _, at in taps(window, *window.output_size(x.shape))], 0)

    x = trial.rng.permutation(np.prod(trial.shape)).reshape(trial.shape) / 1024  # without ties
    trial.differentiable("MaxPool", pooled, [x], [settings])
    x.flat[::7] = np.nan
    trial.expect(trial.call("MaxPool", [x, settings], pooled(x).shape)[0], pooled(x))


def pixel_shuffle(trial: Trial) -> None:
    n, c, h, w = trial.shape
    x = trial.noise(n, 4 * c, h, w)
    y = x.reshape(n, c, 2, 2, h, w).transpose(0, 1, 4, 2, 5, 3).reshape(n, c, 2 * h, 2 * w)
    trial.expect(trial.call("PixelShuffle", [x], y.shape)[0], y)
    trial.expect(trial.call("PixelShuffleGrad", [y, x], x.shape)[0], x)


def channels(trial: Trial) -> None:
    n, c, h, w = trial.shape
    x, fine, wide = trial.noise(n, c, h, w), trial.noise(n, c, 2 * h, 2 * w), trial.noise(n, c + 2, h, w)
    trial.differentiable("AddEnlarged", lambda a, b: a + b.repeat(2, 2).repeat(2, 3), [fine, x], [[0]])
    trial.differentiable("Join", lambda a, b: np.hstack([a[:, 1:3], b]), [wide, x], [[1, 3, 0, 999]])
    trial.differentiable("Contrast", _contrast, [x], [[0.1]])


def _contrast(x: Array) -> Array:
    return x.mean((2, 3), keepdims=True) + np.sqrt(x.var((2, 3), keepdims=True) + 0.1)


def gelu(trial: Trial) -> None:
    erf = np.vectorize(math.erf)
    x = trial.noise(*trial.shape, spread=3)
    trial.differentiable("Gelu", lambda x: x * (1 + erf(x / math.sqrt(2))) / 2, [x], [[0]])


def uniform(trial: Trial) -> None:
    def scrambled(words: Array) -> Array:
        for _ in range(2):
            words = (words ^ words >> 16) * np.uint32(0x45D9F3B)
        return words ^ words >> 16

    key, count = trial.rng.integers(2**32, size=2, dtype=np.uint32), int(np.prod(trial.shape))
    stream = scrambled(scrambled(key[:1]) ^ key[1:])
    bits = scrambled(scrambled(np.arange(count, dtype=np.uint32)) ^ stream) >> 9
    trial.expect(trial.call("Uniform", [key.view(np.float32), bits], [count])[0], (bits + 0.5) / 2**23, 0)


def _layers(
    trial: Trial, product: Product, slope: float, *shapes: tuple[int, ...]
) -> tuple[list[Array], list[float]]:
    """The weights and the settings of layers without a bias."""
    stages = [Stage(0, product, padded(shape[-1] if shape[2:] else 1), slope=slope) for shape in shapes]
    rows = [
        value for stage, shape in zip(stages, shapes, strict=True) for value in stage.settings((1, shape[0]))
    ]
    return [trial.noise(*shape, spread=math.prod(shape[1:]) ** -0.5) for shape in shapes], rows


def attention(trial: Trial) -> None:
    (n, depth, count, _), heads = trial.shape, 2
    width = heads * depth
    weights, rows = _layers(trial, Product.DENSE, 1, *[(width, width)] * 4)
    inputs = [trial.noise(n, tokens, width) for tokens in (trial.outputs, count, count)]
    bias = trial.noise(n, 1, 1, count)
    queries, keys, values = (
        (x.astype(float) @ w.T).reshape(n, -1, heads, depth).swapaxes(1, 2)
        for x, w in zip(inputs, weights, strict=False)
    )
    shares = np.exp(queries @ keys.swapaxes(2, 3) * 0.2 + bias)
    mixed = shares / shares.sum(3, keepdims=True) @ values
    expected = mixed.swapaxes(1, 2).reshape(n, -1, width) @ weights[3].T
    [found] = trial.call("Attend", [*inputs, bias, *weights, [heads, 0.2, width, *rows]], expected.shape)
    trial.expect(found, expected)


def distillation(trial: Trial) -> None:
    n, c, h, w = trial.shape
    kept, wide = -(-c // 4), -(-c // 4) * 4
    shapes = [(wide, wide, 3, 3), *[(wide, wide - kept, 3, 3)] * 2, (kept, wide - kept, 3, 3)]
    shapes += [(2, wide, 1, 1), (wide, 2, 1, 1), (wide, wide, 1, 1)]
    weights, rows = _layers(trial, Product.CONVOLUTION, 0.5, *shapes)

    def layer(number: int, x: Array, skip: Array | float = 0) -> Array:
        z = convolved(x, weights[number], padded(shapes[number][-1])) + skip
        return np.maximum(z, 0.5 * z)

    x = rest = trial.noise(n, wide, h, w)
    parts = []
    for number in range(4):
        part, rest = np.split(layer(number, rest), [kept], 1)
        parts.append(part)
    joined = np.hstack(parts)
    expected = layer(6, joined / (1 + np.exp(-layer(5, layer(4, _contrast(joined))))), x)
    trial.expect(trial.call("Distil", [x, *weights, [kept, 0.1, *rows]], x.shape)[0], expected)


CHECKS = max_pool, pixel_shuffle, channels, gelu, uniform, attention, distillation
