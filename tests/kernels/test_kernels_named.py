"""The cells that name a kernel of their own, against their `construct`."""

import mindspore as ms
import numpy as np
import pytest
from beside_stock import Operators, assert_same_as_stock, noise, without_and_with
from hypothesis import given
from hypothesis import strategies as st
from mindspore import Tensor, nn

from stepcell.kernels.fastpath import accelerate
from stepcell.losses.detection import BoxSampler
from stepcell.nets.attention import Attend, Attention
from stepcell.nets.detection.boxes import grid_anchors
from stepcell.nets.detection.roi_align import PyramidRoIAlign
from stepcell.nets.detection.rpn import Proposals
from stepcell.nets.restoration.imdn import Contrast
from stepcell.nets.restoration.nafnet import ChannelNorm, Gate
from stepcell.nets.restoration.windows import WindowAttention
from stepcell.runtime.blocks import AddEnlarged, Join
from stepcell.runtime.randomness import Uniform

threads, batches, seeds = st.integers(1, 5), st.integers(1, 3), st.integers(0, 999)
channels = st.sampled_from([4, 7, 16, 17, 35])
sizes = st.tuples(st.integers(1, 23), st.integers(1, 23))


class Feeding(nn.Cell):
    def __init__(self, cell, feed):
        super().__init__()
        self.cell, self.feed = cell, feed

    def construct(self, x):
        return self.cell(*self.feed(x))


def both_ways(cell, *inputs, threads=2):
    """The outputs without the kernel and with it, from the same random numbers."""

    def run():
        for key in (p for p in cell.get_parameters() if p.name.endswith("key")):
            key.set_data(Tensor(2**40 + 7, ms.int64))
        return Operators(cell, *inputs)

    stock, fast = without_and_with(cell, threads, run)
    assert "Custom" in fast.names and len(fast.names) < len(stock.names)
    return stock.output, fast.output


def boxes(shape, seed, side=60):
    corners = np.random.default_rng(seed).uniform(0, side, (*shape, 2, 2))
    return np.sort(corners, -2).reshape(*shape, 4).astype(np.float32)


@given(batches, channels, sizes, sizes, threads)
def test_add_enlarged(batch, count, size, more, threads):
    def make():
        return Feeding(AddEnlarged(), lambda x: (x, x[:, :, : size[0], : size[1]] * 2))

    assert_same_as_stock(make, noise((batch, count, *np.add(size, more) - 1)), threads)


@given(batches, channels, sizes, st.sampled_from([[(2, None)], [(0, 3), (0, None), (1, 2)]]), threads)
def test_join(batch, count, size, spans, threads):
    def make():
        return Feeding(Join(*spans), lambda x: [x * (i + 2) for i in range(len(spans))])

    assert_same_as_stock(make, noise((batch, count, *size)), threads)


@given(batches, channels, sizes, threads)
def test_contrast(batch, count, size, threads):
    assert_same_as_stock(Contrast, noise((batch, count, size[0] + 2, size[1])), threads)


@given(batches, channels, st.integers(1, 4), st.integers(1, 3), st.booleans(), seeds, threads)
def test_roi_align(batch, count, bins, samples, aligned, seed, threads):
    rois = Tensor(boxes((batch, 9), seed, 80) - 8)

    def make():
        pool = PyramidRoIAlign([(15, 17), (8, 9)], [4, 8], 12, bins, samples, aligned)
        return Feeding(pool, lambda x: ((x, 2 * x[:, :, :8, :9], x[:, :, :1]), rois))

    assert_same_as_stock(make, noise((batch, count, 15, 17)), threads)


def test_a_box_that_is_not_finite_pools_nan():
    pool, rois = (
        PyramidRoIAlign([(5, 5)], [4]),
        Tensor([[[np.nan] * 4, [0, 0, 9, 9], [0, 0, np.inf, 9]]], ms.float32),
    )
    accelerate(pool, 1)
    pooled = pool((Tensor(noise((1, 3, 5, 5))),), rois).asnumpy()
    assert np.isnan(pooled[0]).all() and np.isfinite(pooled[1]).all()


@given(
    batches,
    st.integers(1, 90),
    st.integers(1, 90),
    st.sampled_from([0.3, 0.7]),
    st.booleans(),
    seeds,
    threads,
)
def test_proposals(batch, per_level, count, overlap, limited, seed, threads):
    anchors = [grid_anchors((32 // s, 48 // s), s, 2 * s, (0.5, 1, 2)) for s in (4, 8, 16)]
    logits, deltas = (Tensor(noise((batch, 378, *last), seed) / 2) for last in [(), (4,)])
    limits = Tensor([[[40 - 9 * n, 20] * 2] for n in range(batch)], ms.float32) if limited else None
    cell = Proposals(anchors, (32, 48), per_level, count, overlap)
    for expected, found in zip(*both_ways(cell, logits, deltas, limits, threads=threads), strict=True):
        np.testing.assert_allclose(found.asnumpy(), expected.asnumpy(), atol=1e-4)


@given(batches, st.integers(1, 300), st.integers(1, 64), st.sampled_from([None, 0.0, 0.3]), seeds, threads)
def test_box_sampler(batch, total, count, rescue, seed, threads):
    candidates, truth, crowds = (boxes((batch, n), seed + i) for i, n in enumerate((total, 5, 2)))
    truth[-1, seed % 5 :], crowds[:, -1] = 0, 0  # empty slots
    usable = np.random.default_rng(seed).random((batch, total)[seed % 2 :]) < 0.8
    inputs = map(Tensor, (candidates, usable.astype(np.float32), truth, crowds))
    stock, fast = both_ways(BoxSampler(count, 0.25, 0.5, 0.3, rescue), *inputs, threads=threads)
    assert [(x.dtype, x.shape) for x in fast] == [(x.dtype, x.shape) for x in stock]

    def filled(outputs):  # in no order: `TopK` has one of its own for ties
        images = np.stack([x.asnumpy() for x in outputs], 2).tolist()
        return [sorted(slot for slot in image if slot[2]) for image in images]

    assert filled(fast) == filled(stock)


@given(batches, st.integers(1, 70), st.integers(1, 70), channels, st.booleans(), threads)
def test_attention(batch, queries, keys, depth, masked, threads):
    inputs = [
        Tensor(3 * noise((batch, count, 2 * depth), i)) for i, count in enumerate((queries, keys, keys))
    ]
    bias = np.where(noise((batch, 1, 1, keys)) * np.arange(keys) > 0, np.float32(-1e4), np.float32(0))
    stock, fast = both_ways(
        Attention(2 * depth, 2), *inputs, Tensor(bias) if masked else None, threads=threads
    )
    np.testing.assert_allclose(fast.asnumpy(), stock.asnumpy(), atol=3e-4)


# After a softmax of one value, MindSpore's uncompiled gradient of any other is wrong.
@given(batches, st.integers(2, 40), st.sampled_from([1, 5, 40]), st.booleans(), threads)
def test_the_gradients_of_attention(batch, tokens, depth, masked, threads):
    mask = Tensor(noise((batch, 1, 1, tokens))) if masked else None

    def make():
        return Feeding(Attend(2 * depth, 2), lambda x: (x[:, :37] / 2, x / 3, x, mask, None))

    assert_same_as_stock(make, noise((batch, tokens, 2 * depth)), threads)


@given(batches, st.sampled_from([2, 3, 7]), st.booleans(), threads)
def test_attention_in_windows(batch, window, shifted, threads):
    mask = Tensor(noise((3, 1, window**2, window**2))) if shifted else None

    def make():
        return Feeding(WindowAttention(6, 2, window), lambda x: (x / 3, mask))

    assert_same_as_stock(make, noise((batch * 3 * window**2, 6)), threads)


@given(batches, st.sampled_from([5, 16, 35]), sizes, threads)
def test_norms_over_channels(batch, width, size, threads):
    assert_same_as_stock(lambda: ChannelNorm(width), 5 + noise((batch, width, *size)), threads)
    assert_same_as_stock(lambda: nn.LayerNorm((width,), epsilon=1e-5), noise((batch, *size, width)), threads)


@given(batches, channels, sizes, threads)
def test_gate(batch, width, size, threads):
    assert_same_as_stock(Gate, noise((batch, 2 * width, *size)), threads)


@pytest.mark.parametrize("shape", [(1,), (3, 37), (2, 5, 16)])
def test_uniform_numbers_are_the_same_to_the_bit(shape):
    stock, fast = both_ways(Uniform(), shape)
    np.testing.assert_array_equal(fast.asnumpy(), stock.asnumpy())


def test_a_subclass_and_a_call_by_name_run_as_written():
    class Rougher(Contrast):
        pass

    cells, x = nn.CellList([Rougher(), Contrast()]), Tensor(noise((1, 2, 3, 3)))
    accelerate(cells, 1)
    assert len(Operators(cells[0], x).names) > 1
    np.testing.assert_allclose(cells[1](x=x).asnumpy(), cells[1](x).asnumpy(), atol=1e-6)
