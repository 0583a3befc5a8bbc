"""DETR's matching and loss, against SciPy and a plain reference, and its padding mask."""

import mindspore as ms
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mindspore import Tensor, nn
from scipy.optimize import linear_sum_assignment
from scipy.special import expit, log_softmax

from stepcell.losses.set_prediction import Hungarian, SetLoss, VarifocalSetLoss
from stepcell.nets.detection.detr import DETR

SIZES = np.array([[32, 24], [16, 24]], np.int32)


class Patches(nn.Cell):
    """A backbone whose cells see their own pixels only."""

    strides, channels = (8,), (6,)

    def __init__(self):
        super().__init__()
        self.embed = nn.Conv2d(3, 6, 8, 8, pad_mode="valid")

    def construct(self, x):
        return (self.embed(x),)


@pytest.fixture(scope="module")
def network():
    ms.set_seed(0)
    return DETR(Patches(), 3, width=8, heads=2, hidden=8, encoders=1, decoders=2, queries=4, dropout=0.0)


@given(st.integers(0, 10**6), st.integers(1, 9), st.integers(1, 9))
def test_the_matching_is_scipys(seed, rows, columns):
    costs = np.random.default_rng(seed).standard_normal((3, rows, columns), np.float32)
    found = np.stack([x.asnumpy() for x in Hungarian()(Tensor(costs))], 1)
    np.testing.assert_array_equal(found, [linear_sum_assignment(table) for table in costs])


def test_the_matching_compiles_and_survives_nan():
    costs, hungarian = np.random.default_rng(0).random((2, 3, 5), np.float32), Hungarian()

    @ms.jit
    def match(costs):
        return hungarian(costs)

    for table in (costs, -costs):
        assert match(Tensor(table))[1].asnumpy().tolist() == [
            linear_sum_assignment(t)[1].tolist() for t in table
        ]
    assert len(set(match(Tensor(costs * np.nan))[1].asnumpy()[0])) == 3


def pair_terms(guess, box):
    """The paper's box terms for a centre and size against corners."""
    ours = np.concatenate([guess[:2] - guess[2:] / 2, guess[:2] + guess[2:] / 2])
    shared = (np.minimum(ours[2:], box[2:]) - np.maximum(ours[:2], box[:2])).clip(0).prod()
    hull = (np.maximum(ours[2:], box[2:]) - np.minimum(ours[:2], box[:2])).prod()
    union = guess[2:].prod() + (box[2:] - box[:2]).prod() - shared
    l1 = np.abs(guess - np.concatenate([(box[:2] + box[2:]) / 2, box[2:] - box[:2]])).sum()
    return np.array([5 * l1, 2 * (1 - shared / union + (hull - union) / hull)])


def papers_terms(logits, guesses, boxes, labels, idle_weight):
    entropies, weights, distances = [], [], []
    for log_chances, guessed, truth, names in zip(
        log_softmax(logits, -1), guesses, boxes, labels, strict=True
    ):
        truth, names = truth[names > 0], names[names > 0] - 1
        pairs = np.array([[pair_terms(guess, box) for box in truth] for guess in guessed]).reshape(4, -1, 2)
        queries, objects = linear_sum_assignment(pairs.sum(2) - np.exp(log_chances[:, names]))
        wanted = np.full(4, 3)
        wanted[queries] = names[objects]
        entropies += list(-log_chances[np.arange(4), wanted])
        weights += list(np.where(wanted == 3, idle_weight, 1))
        distances += list(pairs[queries, objects])
    return np.array([np.average(entropies, weights=weights), *np.mean(distances, 0)])


@pytest.mark.parametrize(("counts", "idle_weight"), [((3, 1), 0.1), ((2, 0), 1.0), ((6, 4), 0.1)])
def test_the_loss_is_the_papers(network, counts, idle_weight):
    rng, slots = np.random.default_rng(sum(counts)), max(counts)
    images = Tensor(rng.standard_normal((2, 3, 24, 32), np.float32))
    labels = (rng.integers(1, 4, (2, slots)) * (np.arange(slots) < np.array(counts)[:, None])).astype(
        np.int32
    )
    shares = np.sort(rng.random((2, slots, 2, 2)), 2).reshape(2, slots, 4) * (labels > 0)[..., None]
    boxes = Tensor(shares * np.tile(SIZES, 2)[:, None], ms.float32)
    loss = SetLoss(network, objects=np.minimum(counts, 4).mean(), idle_weight=idle_weight)
    terms = loss(images, boxes, Tensor(labels), Tensor(np.zeros((2, 1, 4), np.float32)), Tensor(SIZES))
    earlier, last = (
        papers_terms(*(x.asnumpy() for x in network.head(states)), shares, labels, idle_weight)
        for states in network.states(images, Tensor(SIZES))
    )
    assert [float(term) for term in terms.values()] == pytest.approx([*last, earlier.sum()], rel=1e-4)


def test_the_varifocal_term_is_the_papers(network):
    """Query 2 is near the only object, of class 1. The last logit belongs to no class."""
    logits = np.random.default_rng(0).standard_normal((1, 4, 4), np.float32)
    guesses, box = np.full((1, 4, 4), 0.1, np.float32), np.array([[[0.4, 0.4, 0.8, 0.8]]], np.float32)
    guesses[0, 2] = 0.6, 0.6, 0.4, 0.2  # an IoU of a half
    arrays = logits, guesses, box, np.array([[2]], np.int32), np.zeros((1, 1, 4), np.float32)
    [[found, *_]] = VarifocalSetLoss(network, objects=1.0).terms(*map(Tensor, arrays)).asnumpy()
    p = expit(logits[0, :, :3])
    costs = -0.75 * p**2 * np.log(1 - p)
    costs[2, 1] = -0.5 * (0.5 * np.log(p[2, 1]) + 0.5 * np.log(1 - p[2, 1]))
    assert found == pytest.approx(costs.sum(), rel=1e-4)


def test_queries_in_a_crowd_are_not_taught_to_be_background(network):
    images, empty = Tensor(np.ones((2, 3, 24, 32), np.float32)), Tensor(np.zeros((2, 1, 4), np.float32))
    loss, labels = SetLoss(network, objects=1.0), Tensor(np.zeros((2, 1), np.int32))
    assert float(loss(images, empty, labels, empty, Tensor(SIZES))["class"]) > 0
    assert float(loss(images, empty, labels, empty + Tensor([0.0, 0, 32, 24]), Tensor(SIZES))["class"]) == 0


def test_padding_changes_nothing(network):
    images, size = np.random.default_rng(0).standard_normal((1, 3, 40, 48), np.float32), Tensor(SIZES[:1])
    boxes, scores = (x.asnumpy() for x in network(Tensor(images[..., :24, :32].copy()), size))
    padded_boxes, padded_scores = (x.asnumpy() for x in network(Tensor(images), size))
    np.testing.assert_allclose(padded_scores, scores, atol=1e-5)
    np.testing.assert_allclose(padded_boxes * [48, 40, 48, 40], boxes * [32, 24, 32, 24], atol=1e-4)
