"""Each kernel against the stock cell, in values and gradients."""

import copy

import mindspore as ms
import numpy as np
import pytest
from beside_stock import assert_same_as_stock, noise, results
from hypothesis import assume, example, given
from hypothesis import strategies as st
from mindspore import Tensor, nn

from stepcell.kernels.fastpath import accelerate
from stepcell.runtime.blocks import Channelwise

threads = st.integers(1, 5)
batches = st.integers(1, 4)
channels = st.sampled_from([1, 2, 3, 7, 8, 9, 16, 17, 33, 70])
sizes = st.tuples(st.integers(1, 23), st.integers(1, 23))
windows = st.tuples(st.integers(1, 5), st.integers(1, 5))
strides = st.tuples(st.integers(1, 3), st.integers(1, 3))
paddings = st.tuples(*[st.integers(0, 3)] * 4)
ACTIVATIONS = {
    "none": lambda count: nn.Identity(),
    "relu": lambda count: nn.ReLU(),
    "leaky": lambda count: nn.LeakyReLU(0.3),
    "prelu": nn.PReLU,
    "shared prelu": lambda count: nn.PReLU(),
}


def padded(padding):
    return {"pad_mode": "same"} if padding is None else {"pad_mode": "pad", "padding": padding}


@given(batches, channels.filter(lambda c: c >= 8), channels, sizes, paddings, st.booleans(), threads)
@example(2, 130, 150, (5, 6), (1, 1, 1, 1), True, 3)  # a small map, with several blocks of channels
@example(3, 70, 20, (31, 45), (1, 1, 1, 1), False, 2)  # several chunks a thread, across images
@example(1, 8, 8, (6, 300), (1, 1, 1, 1), False, 1)  # one strip is longer than a chunk
@example(2, 8, 9, (9, 1001), (1, 1, 2, 0), True, 3)  # rows are cut into pieces
def test_winograd_convolution(batch, cin, cout, size, padding, bias, threads):
    assume(size[0] + sum(padding[:2]) >= 3 and size[1] + sum(padding[2:]) >= 3)
    assert_same_as_stock(
        lambda: nn.Conv2d(cin, cout, 3, pad_mode="pad", padding=padding, has_bias=bias),
        noise((batch, cin, *size)),
        threads,
    )


@given(batches, channels, channels, sizes, windows, strides, strides, st.none() | paddings, threads)
@example(2, 30, 200, (33, 29), (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), 2)  # more than a block on every side
@example(2, 17, 33, (12, 9), (1, 1), (2, 3), (1, 1), (0, 0, 0, 0), 3)  # a strided shortcut
@example(2, 17, 33, (12, 9), (1, 1), (2, 2), (1, 1), (0, 1, 0, 2), 3)  # which reads padding
def test_direct_convolution(batch, cin, cout, size, window, stride, dilation, padding, threads):
    size = [length + (k - 1) * d for length, k, d in zip(size, window, dilation, strict=True)]
    assert_same_as_stock(
        lambda: nn.Conv2d(cin, cout, window, stride, dilation=dilation, has_bias=True, **padded(padding)),
        noise((batch, cin, *size)),
        threads,
    )


@given(batches, channels, sizes, windows, strides, strides, st.none() | paddings, threads)
def test_depthwise_convolution(batch, count, size, window, stride, dilation, padding, threads):
    size = [length + (k - 1) * d for length, k, d in zip(size, window, dilation, strict=True)]
    options = {"dilation": dilation, "group": count, "has_bias": True, **padded(padding)}
    assert_same_as_stock(
        lambda: nn.Conv2d(count, count, window, stride, **options), noise((batch, count, *size)), threads
    )


@given(batches, channels, channels, sizes, st.booleans(), threads)
@example(2, 600, 50, (21, 23), True, 3)  # several blocks of pixels, one of them across two images
def test_pointwise_convolution(batch, cin, cout, size, bias, threads):
    assert_same_as_stock(lambda: nn.Conv2d(cin, cout, 1, has_bias=bias), noise((batch, cin, *size)), threads)


@given(st.lists(st.integers(1, 12), max_size=3), channels, channels, st.booleans(), threads)
@example([40], 600, 70, True, 3)
@example([], 9, 3, False, 1)
def test_dense_layers(rows, inputs, outputs, training, threads):
    def make():
        return nn.SequentialCell([nn.Dense(inputs, outputs), nn.ReLU(), nn.Dense(outputs, 5, has_bias=False)])

    assert_same_as_stock(make, noise((*rows, inputs)), threads, training)


@given(batches, channels, sizes, st.integers(1, 4), threads)
def test_pixel_shuffle(batch, count, size, side, threads):
    assert_same_as_stock(lambda: nn.PixelShuffle(side), noise((batch, count * side**2, *size)), threads)


@given(st.sampled_from([3, 20]), windows, strides, st.integers(1, 2), paddings, st.integers(3, 32))
def test_threads_share_one_images_gradient(cin, window, stride, dilation, padding, threads):
    assert_same_as_stock(
        lambda: nn.Conv2d(cin, 5, window, stride, dilation=dilation, **padded(padding)),
        noise((1, cin, 61, 47)),
        threads,
    )


def test_transposed_depthwise_convolution():
    assert_same_as_stock(
        lambda: nn.Conv2dTranspose(9, 9, 4, 2, "pad", 1, group=9, has_bias=True), noise((2, 9, 5, 7)), 2
    )


@given(batches, channels, channels, sizes, windows, strides, st.none() | paddings, threads)
@example(2, 9, 17, (7, 5), (3, 3), (1, 1), (1, 1, 1, 1), 2)  # by Winograd
def test_transposed_convolution(batch, cin, cout, size, window, stride, padding, threads):
    if padding is not None:
        assume(
            max(padding[:2]) < min(window[0], size[0] / 2) and max(padding[2:]) < min(window[1], size[1] / 2)
        )
    assert_same_as_stock(
        lambda: nn.Conv2dTranspose(cin, cout, window, stride, has_bias=True, **padded(padding)),
        noise((batch, cin, *size)),
        threads,
    )


@pytest.mark.parametrize(
    ("training", "use_batch"), [(True, None), (False, None), (True, False), (False, True)]
)
@given(batches, channels, sizes, st.sampled_from(sorted(ACTIVATIONS)), threads)
def test_batch_norm_with_activation(training, use_batch, batch, count, size, activation, threads):
    assume(batch * size[0] * size[1] > 4)

    def make():
        norm = nn.BatchNorm2d(count, eps=1e-3, momentum=0.8, use_batch_statistics=use_batch)
        return nn.SequentialCell([norm, ACTIVATIONS[activation](count)])

    assert_same_as_stock(make, 3 + noise((batch, count, *size)), threads, training)


@given(
    batches, channels, st.lists(st.integers(1, 9), max_size=3), st.sampled_from(["leaky", "prelu"]), threads
)
def test_activation_at_any_rank(batch, count, size, activation, threads):
    assert_same_as_stock(lambda: ACTIVATIONS[activation](count), noise((batch, count, *size)), threads)


@given(batches, channels, sizes, windows, strides, st.sampled_from(["same", "valid", "pad"]), threads)
def test_max_pool(batch, count, size, window, stride, mode, threads):
    padding = (window[0] // 2, window[1] // 2) if mode == "pad" else 0
    x = noise((batch, count, size[0] + window[0] - 1, size[1] + window[1] - 1))
    assert_same_as_stock(lambda: nn.MaxPool2d(window, stride, mode, padding), x, threads)


def test_max_pool_gives_a_tie_to_one_input():
    assert_same_as_stock(lambda: nn.MaxPool2d(3, 2), np.maximum(noise((2, 3, 9, 9)) - 1, 0), 1)


def test_batch_norm_keeps_its_precision_far_from_zero():
    x = 1000 + noise((8, 2, 40, 40))
    norm = nn.BatchNorm2d(2).set_train()
    accelerate(norm, 1)
    exact = x.astype(np.float64)
    exact = (exact - exact.mean((0, 2, 3), keepdims=True)) / exact.std((0, 2, 3), keepdims=True)
    np.testing.assert_allclose(norm(Tensor(x)).asnumpy(), exact, atol=1e-3)


@given(
    channels, sizes, st.sampled_from([1, 3]), st.booleans(), st.booleans(), st.sampled_from([*ACTIVATIONS])
)
def test_a_convolution_takes_in_what_follows_it(count, size, window, depthwise, norm, activation):
    def make():
        conv = nn.Conv2d(count, count, window, group=count if depthwise else 1, has_bias=not norm)
        return nn.SequentialCell([conv, *[nn.BatchNorm2d(count)] * norm, ACTIVATIONS[activation](count)])

    assert_same_as_stock(make, noise((2, count, *size)), 2, training=False)


@pytest.mark.parametrize("threads", [1, 3, 8, 32])
def test_one_image_on_any_number_of_threads(threads):
    def make():
        first = [
            nn.Conv2d(3, 20, 3),
            nn.BatchNorm2d(20),
            nn.PReLU(20),
            nn.Conv2d(20, 20, 3),
            nn.MaxPool2d(2, 2),
        ]
        rest = [nn.Conv2d(20, 20, 3, group=20), nn.Conv2d(20, 40, 3, 2), nn.Conv2dTranspose(40, 9, 4, 2)]
        return nn.SequentialCell(first + rest)

    assert_same_as_stock(make, noise((1, 3, 37, 29)), threads)


class Gated(nn.Cell):
    """Each form of Channelwise: for each image, for all, and with one of its two parts."""

    def __init__(self, count):
        super().__init__()
        self.gate, self.apply_to = ms.Parameter(noise((1, count, 1, 1))), Channelwise()

    def construct(self, x):
        mean = x.mean((2, 3), True)
        x = self.apply_to(self.apply_to(x, mean, -mean), self.gate)
        return self.apply_to(self.apply_to(x, None, mean), mean, self.gate)


@given(batches, channels, sizes, threads)
def test_channelwise(batch, count, size, threads):
    assert_same_as_stock(lambda: Gated(count), noise((batch, count, *size)), threads)


def test_results_repeat_bit_for_bit_on_several_threads():
    cell = nn.SequentialCell([nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.PReLU(), nn.Conv2d(16, 8, 3, 2)])
    accelerate(cell.set_train(), 4)
    runs = [results(copy.deepcopy(cell), noise((6, 8, 30, 30))) for _ in range(5)]
    for run in runs[1:]:
        for first, again in zip(runs[0], run, strict=True):
            np.testing.assert_array_equal(again, first)
