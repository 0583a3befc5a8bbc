"""Layers in plain NumPy and float64, with PyTorch's conventions, to hold a network to its description.

Use: assert_computes(network, lambda w, x: relu(w["stem.0"].conv(x)), seeded(network), noise(2, 3, 8, 9))
"""

import attrs
import numpy as np
from mindspore import Tensor
from numpy.lib.stride_tricks import sliding_window_view

from stepcell.runtime.state import load_state, state_of


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).random(shape, np.float32)


def seeded(network, seed=0, gains=None):
    """Fill all that trains, and BatchNorm's statistics, with seeded values, and return them.

    None is 0 or 1, since a gate that starts shut hides the branch behind it. Fixed tensors stay as they are.
    `gains` multiplies the tensors whose paths hold one of its keys.
    """
    rng, state, arrays = np.random.default_rng(seed), state_of(network), {}
    for path in sorted(state):
        part, _, name = path.rpartition(".")
        shape = tuple(state[path].shape)
        if not (state[path].requires_grad or name.startswith("moving_")):
            continue
        if name == "weight" and len(shape) > 1:
            values = rng.normal(0, (1.5 / np.prod(shape[1:])) ** 0.5, shape)
        elif name == "moving_variance":  # small, so that a wrong epsilon shows
            values = rng.uniform(0.03, 0.05, shape)
        elif name == "gamma":
            values = rng.uniform(0.7, 1.3, shape) * (0.2 if f"{part}.moving_variance" in state else 1)
        else:  # mostly positive, so that few ReLUs of a tiny network are dead
            values = rng.uniform(0.05, 0.3, shape) * rng.choice([-1, 1, 1], shape)
        arrays[path] = np.float32(values * np.prod([by for key, by in (gains or {}).items() if key in path]))
    load_state(network, arrays)
    return Weights({path: values.astype(float) for path, values in arrays.items()})


@attrs.frozen
class Weights:
    """The tensors under one attribute path, and the layers that they make. `w["body", 0]` goes further in."""

    arrays: dict
    training: bool = False
    prefix: str = ""
    used: set = attrs.field(factory=set)

    def __getitem__(self, parts):
        parts = parts if isinstance(parts, tuple) else (parts,)
        return attrs.evolve(self, prefix=self.prefix + "".join(f"{part}." for part in parts))

    def get(self, name):
        self.used.add(self.prefix + name)
        return self.arrays[self.prefix + name]

    def biased(self, x):
        return x + per_channel(self.get("bias"), x) if f"{self.prefix}bias" in self.arrays else x

    def conv(self, x, stride=1, padding=None, dilation=1):
        return self.biased(conv(x, self.get("weight"), stride, padding, dilation))

    def conv_transpose(self, x, stride, padding, output_padding=0):
        return self.biased(conv_transpose(x, self.get("weight"), stride, padding, output_padding))

    def dense(self, x):
        return self.biased(x @ self.get("weight").T)

    def prelu(self, x):
        return leaky_relu(x, per_channel(self.get("w"), x))

    def standardise(self, x, eps=1e-5):
        """BatchNorm without its scale and shift."""
        mean, variance = self.get("moving_mean"), self.get("moving_variance")
        if self.training:
            axes = (0, *range(2, x.ndim))
            mean, variance = x.mean(axes), x.var(axes)
        return (x - per_channel(mean, x)) / np.sqrt(per_channel(variance, x) + eps)

    def affine(self, x):
        return x * per_channel(self.get("gamma"), x) + per_channel(self.get("beta"), x)

    def batch_norm(self, x, eps=1e-5):
        return self.affine(self.standardise(x, eps))

    def conv_bn(self, x, stride=1):
        return self[1].batch_norm(self[0].conv(x, stride))


def assert_computes(network, reference, weights, *inputs, training=False):
    """`network(*inputs)` equals `reference(weights, *inputs)`, which reads every one of the weights."""
    weights = attrs.evolve(weights, training=training, used=set())
    found = network.set_train(training)(*map(Tensor, inputs))
    expected = reference(weights, *(x.astype(float) for x in inputs))
    assert weights.used == set(weights.arrays)
    pairs = zip(found, expected, strict=True) if isinstance(found, tuple | list) else [(found, expected)]
    for output, wanted in pairs:
        assert output.shape == wanted.shape and wanted.std() > 1e-3
        np.testing.assert_allclose(output.asnumpy(), wanted, 1e-5, 1e-4 * wanted.std())


def per_channel(values, x):
    return np.reshape(values, (-1, *[1] * (x.ndim - 2)))


def relu(x):
    return np.maximum(x, 0)


def leaky_relu(x, slope):
    return np.where(x > 0, x, slope * x)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def log_softmax(x):
    return x - np.logaddexp.reduce(x, -1, keepdims=True)


def binary_cross_entropy(logits, truth):
    return truth * np.logaddexp(0, -logits) + (1 - truth) * np.logaddexp(0, logits)


def join(*maps):
    return np.concatenate(maps, 1)


def windows(x, side, stride, padding, fill=0.0):
    """(N, C, H, W) -> (N, C, rows, columns, side, side)."""
    x = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)], constant_values=fill)
    return sliding_window_view(x, (side, side), (2, 3))[:, :, ::stride, ::stride]


def conv(x, kernel, stride=1, padding=None, dilation=1):
    """The kernel is (out, in / groups, k, k). The default padding keeps the size at stride 1."""
    side, groups = dilation * (kernel.shape[2] - 1) + 1, x.shape[1] // kernel.shape[1]
    seen = windows(x, side, stride, side // 2 if padding is None else padding)[..., ::dilation, ::dilation]
    parts = zip(np.split(seen, groups, 1), np.split(kernel, groups), strict=True)
    return join(*(np.tensordot(a, b, ([1, 4, 5], [1, 2, 3])).transpose(0, 3, 1, 2) for a, b in parts))


def conv_transpose(x, kernel, stride, padding, output_padding=0):
    """Each pixel stamps the kernel (in, out, k, k) on a canvas, whose rim is then cut off."""
    side = kernel.shape[2]
    height, width = ((length - 1) * stride + side + output_padding for length in x.shape[2:])
    canvas = np.zeros((len(x), kernel.shape[1], height, width))
    for row, column in np.ndindex(x.shape[2:]):
        top, left = row * stride, column * stride
        canvas[..., top : top + side, left : left + side] += np.tensordot(x[..., row, column], kernel, 1)
    return canvas[..., padding : height - padding, padding : width - padding]


def max_pool(x, side, stride, padding=0):
    return windows(x, side, stride, padding, -np.inf).max((4, 5))


def average_pool(x, side):
    return windows(x, side, side, 0).mean((4, 5))


def pixel_shuffle(x, scale):
    n, c, h, w = x.shape
    out = np.zeros((n, c // scale**2, h * scale, w * scale))
    for phase, (row, column) in enumerate(np.ndindex(scale, scale)):
        out[..., row::scale, column::scale] = x[:, phase :: scale**2]
    return out


def nearest(x, size):
    rows, columns = (np.arange(new) * old // new for new, old in zip(size, x.shape[2:], strict=True))
    return x[:, :, rows][..., columns]


def tents(spots, length, clamp=True):
    """(*spots.shape, length) bilinear weights of a line's pixels. Unless clamped, there are zeros outside."""
    spots = np.clip(spots, 0, length - 1) if clamp else spots
    return relu(1 - abs(spots[..., None] - np.arange(length)))


def bilinear(x, size, align_corners=False):
    rows, columns = (
        tents(
            np.linspace(0, old - 1, new) if align_corners else (np.arange(new) + 0.5) * old / new - 0.5, old
        )
        for new, old in zip(size, x.shape[2:], strict=True)
    )
    return rows @ x @ columns.T


def warp(x, flow, clamp=False):
    """Each pixel is fetched from `flow` (N, 2, H, W) further right and further down."""
    rows, columns = np.indices(x.shape[2:])
    down, across = tents(rows + flow[:, 1], x.shape[2], clamp), tents(columns + flow[:, 0], x.shape[3], clamp)
    return np.einsum("nijh,nijw,nchw->ncij", down, across, x)
