"""Pooling, the kernels that move values about, GELU, LayerNorm, attention and random numbers."""

import math
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stepcell.kernels.selftest.chains import framed, padded, taps
from stepcell.kernels.selftest.trial import Array, Trial
from stepcell.kernels.stages import Chain, Stage, Window


def pooled(x: Array, window: Window) -> Array:
    frame = framed(x, window, -np.inf)
    return np.max([frame[at] for _, _, at in taps(window, *window.output_size(x.shape))], 0)


def max_pool(trial: Trial) -> None:
    window = padded(3, 2)
    settings = window.pool_settings
    x = trial.rng.permutation(np.prod(trial.shape)).reshape(trial.shape) / 1024  # without ties
    trial.differentiable("MaxPool", lambda x: pooled(x, window), [x], [settings])
    x.flat[::7] = np.nan
    trial.expect(trial.call("MaxPool", [x, settings], pooled(x, window).shape)[0], pooled(x, window))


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
    trial.differentiable("Contrast", contrast, [x], [[0.1]])
    trial.differentiable("Gate", lambda x: x[:, :c] * x[:, c:], [trial.noise(n, 2 * c, h, w)], [[0]])
    trial.differentiable("WeighChannels", weighed, [x, trial.noise(c, c, 1, 1), trial.noise(c)], [[c]])


def weighed(x: Array, w: Array, bias: Array) -> Array:
    return np.asarray(x * (x.mean((2, 3)) @ w[:, :, 0, 0].T + bias)[:, :, None, None])


def contrast(x: Array) -> Array:
    return x.mean((2, 3), keepdims=True) + np.sqrt(x.var((2, 3), keepdims=True) + 0.1)


def exact_gelu(x: Array) -> Array:
    return np.asarray(x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2)


def gelu(trial: Trial) -> None:
    trial.differentiable("Gelu", exact_gelu, [trial.noise(*trial.shape, spread=3)], [[0]])


def normalised(x: Array, axis: int, epsilon: float) -> Array:
    return np.asarray((x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + epsilon))


def layer_norm(trial: Trial) -> None:
    x = trial.noise(*trial.shape)
    for axis, shape in (1, (-1, 1, 1)), (3, (-1,)):
        weights = trial.noise(2, x.shape[axis]).reshape(2, *shape)
        settings = [0.1, axis == 3, x.shape[axis]]
        trial.differentiable("LayerNorm", partial(_layer_norm, axis), [x, *weights], [settings])


def _layer_norm(axis: int, x: Array, gamma: Array, beta: Array) -> Array:
    return np.asarray(normalised(x, axis, 0.1) * gamma + beta)


def chained(trial: Trial) -> None:
    """A kernel as a stage of a chain: x + LayerNorm(x)."""
    x, count = trial.noise(*trial.shape), trial.shape[3]
    kernel: Any = SimpleNamespace(
        name="LayerNorm", settings=(0.1, 1, count), shape=lambda _, x: x, fits=lambda *_: True
    )
    chain = Chain((Stage(0, unary=kernel, unary_weights=2), Stage(1, skip=0)), True, False)
    weights, dy = trial.noise(2, count), trial.noise(*x.shape)
    given = [x, chain.table(x.shape), *weights, kernel.settings]
    y, saved = trial.call("RunChain", given, x.shape, [chain.saved_size([x.shape] * 2)])
    trial.expect(y, x + _layer_norm(3, x, *weights))
    grads = trial.call("ChainGrad", [*given, y, saved, dy], x.shape, [count], [count])
    trial.expect_gradients(grads, lambda x, *rest: x + _layer_norm(3, x, *rest), [x, *weights], dy)


def attended(heads: int, mask: ArrayLike, *given: Array) -> Array:
    """From queries, keys and values (N, tokens, width), and a bias. The logits' scale is 0.2."""
    queries, keys, values = (x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) for x in given[:3])
    shares = np.exp(queries @ keys.swapaxes(2, 3) * 0.2 + given[3] + mask)
    return np.asarray(shares / shares.sum(3, keepdims=True) @ values).swapaxes(1, 2).reshape(given[0].shape)


def attention(trial: Trial) -> None:
    (n, depth, _, count), heads = trial.shape, 2
    inputs = [trial.noise(n, tokens, heads * depth) for tokens in (trial.outputs, count, count)]
    bias, mask = trial.noise(1, heads, trial.outputs, count), trial.noise(n, 1, 1, count)
    trial.differentiable("Attend", partial(attended, heads, mask), [*inputs, bias], [mask, [heads, 0.2]])


def uniform(trial: Trial) -> None:
    def scrambled(words: Array) -> Array:
        for _ in range(2):
            words = (words ^ words >> 16) * np.uint32(0x45D9F3B)
        return words ^ words >> 16

    key, count = trial.rng.integers(2**32, size=2, dtype=np.uint32), int(np.prod(trial.shape))
    stream = scrambled(scrambled(key[:1]) ^ key[1:])
    bits = scrambled(scrambled(np.arange(count, dtype=np.uint32)) ^ stream) >> 9
    trial.expect(trial.call("Uniform", [key.view(np.float32), bits], [count])[0], (bits + 0.5) / 2**23, 0)


CHECKS = max_pool, pixel_shuffle, channels, gelu, layer_norm, chained, attention, uniform
