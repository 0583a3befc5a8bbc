"""The networks' sizes, and the margin softmax against plain NumPy."""

import mindspore as ms
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepcell.losses.margin import Margin, MarginSoftmax, Shard, initial_rows
from stepcell.nets.face.resnet import FaceNet, Style
from stepcell.trainers.face.config import MARGINS

CLASSES, LENGTH = 37, 8
LABELS = np.int32([0, 36, 5, 5, 20, 17])
EMBEDDINGS = np.random.default_rng(0).normal(size=(6, LENGTH)).astype(np.float32)
IRESNET = Style(se=False, prelu=True, insightface=True)


@pytest.mark.parametrize(
    ("depth", "style", "embedding", "count"),
    [
        (50, Style(), 512, 43_812_844),
        (100, Style(), 512, 65_527_988),
        (50, Style(se=False, pre_bn=False), 256, 37_149_376),
        (100, Style(se=False, pre_bn=False), 256, 58_698_944),
        (18, IRESNET, 512, 24_025_600),
        (34, IRESNET, 512, 34_139_328),
        (50, IRESNET, 512, 43_590_848),
        (100, IRESNET, 512, 65_156_160),
    ],
)
def test_published_parameter_counts(depth, style, embedding, count):
    with ms.nn.utils.no_init_parameters():
        network = FaceNet(depth, style, embedding=embedding)
    frozen_scale = embedding if style.insightface else 0  # InsightFace counts it
    assert sum(np.prod(p.shape) for p in network.trainable_params()) + frozen_scale == count


def test_any_width_and_input_size():
    network = FaceNet(9, Style(prelu=True), size=(37, 20), width=3, embedding=5)
    assert network(ms.ops.ones((2, 3, 37, 20))).shape == (2, 5)


def plain_loss(x, weights, labels, a, m, b, scale=30):
    x, weights = (v / np.linalg.norm(v, axis=1, keepdims=True) for v in (x, weights))
    logits, true = x @ weights.T, (np.arange(len(x)), labels)
    logits[true] = np.cos(a * np.arccos(logits[true]) + m) - b
    return np.mean(np.logaddexp.reduce(scale * logits, axis=1) - scale * logits[true])


def gradients(head, x, labels=LABELS):
    loss, (dx, (dw,)) = ms.value_and_grad(head, 0, [head.weight])(ms.Tensor(x), ms.Tensor(labels))
    return float(loss), dx.asnumpy(), dw.asnumpy()


@pytest.mark.parametrize("terms", [*MARGINS.values(), (1.2, 0.1, 0.1)])
def test_loss_and_gradients_ignore_the_padding(terms):
    head = MarginSoftmax(CLASSES, LENGTH, Margin(*terms), scale=30)
    x, weights = np.float64(EMBEDDINGS), np.float64(head.weight.asnumpy()[:CLASSES])
    loss, dx, dw = gradients(head, EMBEDDINGS)
    assert loss == pytest.approx(plain_loss(x, weights, LABELS, *terms), rel=1e-5)
    rng = np.random.default_rng(1)
    u, v = rng.normal(0, 1e-6, x.shape), rng.normal(0, 1e-8, weights.shape)
    change = plain_loss(x + u, weights + v, LABELS, *terms) - plain_loss(x - u, weights - v, LABELS, *terms)
    assert (dx * u).sum() + (dw[:CLASSES] * v).sum() == pytest.approx(change / 2, rel=1e-3)
    assert dw.shape == (48, LENGTH) and not dw[CLASSES:].any()


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", MARGINS)
def test_finite_at_cosines_of_one_and_minus_one(name, dtype):
    head = MarginSoftmax(4, 4, Margin(*MARGINS[name]))
    head.weight.set_data(ms.Tensor(np.eye(16, 4, dtype=np.float32)))
    x = np.array([[1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 60_000]], dtype)
    loss, dx, dw = gradients(head, x, np.int32([0, 1, 2]))
    assert np.isfinite(dx).all() and np.isfinite(dw).all()
    # A softmax that takes log(p + 1e-24) stops at 55 for each sample, and loses the worst ones' gradient.
    assert 140 / 3 < loss < 100 and dw[2].any()


@pytest.mark.parametrize("terms", [(1, 0.5, 0), (1.35, 0, 0), (4, 1, 0.2), (0.9, 0.1, 0.15)])
def test_the_margin_falls_all_the_way(terms):
    bent = Margin(*terms)(ms.Tensor(np.cos(np.linspace(0, np.pi, 100)), ms.float32)).asnumpy()
    assert (np.diff(bent) < 0).all()


def test_arcface_past_the_turn_is_insightfaces():
    assert float(Margin(m=0.5)(ms.Tensor([-0.9]))[0]) == pytest.approx(-0.9 - 0.5 * np.sin(0.5))


@pytest.mark.parametrize(("rate", "used"), [(0.25, 12), (0.01, 6), (0.9, CLASSES)])
def test_partial_fc_is_the_softmax_over_the_true_classes_and_a_fresh_sample(rate, used):
    head = MarginSoftmax(CLASSES, LENGTH, Margin(m=0.5), scale=4, sample_rate=rate)
    samples = []
    for _ in range(2):
        loss, _, dw = gradients(head, EMBEDDINGS)
        samples.append(np.flatnonzero(dw.any(axis=1)).tolist())
        assert len(samples[-1]) == used and set(LABELS) <= set(samples[-1])
        weights, labels = head.weight.asnumpy()[samples[-1]], np.searchsorted(samples[-1], LABELS)
        assert loss == pytest.approx(plain_loss(EMBEDDINGS, weights, labels, 1, 0.5, 0, scale=4), rel=1e-5)
    assert samples[0] != samples[1] or used == CLASSES


@given(st.integers(1, 10_000), st.integers(1, 5))
def test_shards_are_equal_parts_of_one_matrix_with_the_padding_last(classes, count):
    shards = [initial_rows(Shard(index, count).rows(classes), classes, 2, 0) for index in range(count)]
    joined = np.stack(shards).reshape(-1, 2)
    assert len(joined) % (16 * count) == 0 and len(joined) < classes + 16 * count
    assert np.array_equal(joined[:classes], initial_rows(range(classes), classes, 2, 0))
    assert joined[:classes].any(axis=1).all() and not joined[classes:].any()
