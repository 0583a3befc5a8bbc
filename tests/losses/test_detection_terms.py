"""Every term of detection, plain and with two views, against NumPy: in value, and in where its gradient goes.

The samplers have room for every candidate, so that nothing is left to chance.
"""

import attrs
import mindspore as ms
import numpy as np
import numpy_detector as plain
import pytest
from numpy_layers import binary_cross_entropy, log_softmax, noise, relu, sigmoid

from stepcell.losses.detection import BoxSampler, DetectionLoss
from stepcell.losses.two_view import TwoViewLoss
from stepcell.runtime.state import state_of

ANCHORS, EMPTY = np.vstack(plain.ANCHORS), [0, 0, 0, 0]
IMAGES, SECOND = 4 * noise(2, 2, 3, plain.HEIGHT, plain.WIDTH) - 2
BOXES = np.float32(
    [
        [[3.2, 2.6, 17.1, 10.3], [21.4, 2.2, 35.3, 29.1], [7.3, 12.1, 38.6, 28.4], [43.1, 20.2, 45.3, 23.1]],
        [[29.2, 11.3, 37.4, 25.6], [1.3, 3.2, 26.7, 19.4], EMPTY, EMPTY],
    ]
)
LABELS = np.int32([[2, 1, 3, 1], [3, 2, 0, 0]])
CROWDS = np.float32([[EMPTY], [[0.4, 17.3, 29.6, 32]]])
RESCUE, BETA, WEIGHT = 0.3, 0.4, 0.3


class Held:
    """Stops gradients: after `rewind`, each call gives what the same call gave in the first pass."""

    def __init__(self):
        self.first, self.replay = [], None

    def __call__(self, value):
        if self.replay is not None:
            return next(self.replay)
        self.first.append(value)
        return value

    def rewind(self):
        self.replay = iter(self.first)
        return self


def smooth_l1(gap, beta):
    return np.where(abs(gap) < beta, gap**2 / (2 * beta), abs(gap) - beta / 2).sum()


def outside_crowds(boxes, crowds):
    return plain.shared_area(boxes, crowds).max(1) <= plain.area(boxes) / 2


def rpn_terms(logits, deltas, boxes, crowds, inside_only):
    table = plain.iou(ANCHORS, boxes)
    usable = ((ANCHORS >= 0) & (ANCHORS <= plain.CORNER)).all(1) | (not inside_only)
    positive = (table.max(1) >= 0.7) | ((table == table.max(0)) & (table > RESCUE)).any(1)
    negative = ~positive & (table.max(1) < 0.3) & outside_crowds(ANCHORS, crowds)
    gaps = deltas - plain.encode(boxes[table.argmax(1)], ANCHORS)
    wrong = binary_cross_entropy(logits, positive)[usable & (positive | negative)].sum()
    return wrong / len(ANCHORS), smooth_l1(gaps[usable & positive], 1 / 9) / len(ANCHORS)


def detection_terms(w, images, inside_only, hold):
    """Each image's four terms, the finest level, and each image's pooled RoIs."""
    levels, logits, deltas = plain.first_stage(w, images)
    terms, features = [], []
    for n in range(len(images)):
        own = LABELS[n % 2] > 0
        boxes, labels, crowds = np.float64(BOXES[n % 2, own]), LABELS[n % 2, own], CROWDS[n % 2]
        rois = np.vstack([hold(plain.propose(logits[n], deltas[n])), boxes])
        rois = rois[(plain.iou(rois, boxes).max(1) >= 0.5) | outside_crowds(rois, crowds)]
        table = plain.iou(rois, boxes)
        classes = labels[table.argmax(1)] * (table.max(1) >= 0.5)
        features.append(plain.roi_align(levels, n, rois))
        scores, moves = plain.box_head(w["head"], features[-1])
        rows, targets = np.arange(len(rois)), plain.encode(boxes[table.argmax(1)], rois) / plain.DELTA_STD
        distance = smooth_l1((moves[rows, classes - 1] - targets)[classes > 0], BETA)
        head = -log_softmax(scores)[rows, classes].mean(), distance / len(rois)
        terms.append([*rpn_terms(logits[n], deltas[n], boxes, crowds, inside_only), *head])
    return np.array(terms), levels[0], features


def named(terms):
    return dict(zip(("rpn_class", "rpn_box", "roi_class", "roi_box"), terms, strict=True))


def row_means(x):
    return x.reshape(len(x), -1).mean(1)


def standardised(x):
    axes = tuple(range(1, x.ndim))
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def image_view(w, x, reverse):
    code = relu(w["encoder"].conv_bn(x))
    logits = w["classifier.2"].conv(relu(w["classifier.0"].conv(reverse(code, 0.1))))
    return code, w["decoder"].conv_bn(code), logits


def instance_view(w, x, reverse):
    code = w["encoder"].dense(x)
    logits = w["classifier.2"].dense(relu(w["classifier.0"].dense(reverse(code, 0.2))))
    return code, w["decoder"].dense(code), logits


def over_domains(values, owners):
    """The mean within each image, then within each domain; the two domains add."""
    means = [values[owners == image].mean() for image in range(4)]
    return np.mean(means[:2]) + np.mean(means[2:])


def level_terms(w, view, features, owners, hold):
    """The domain, reconstruction and diversity terms, and each row's probability of the second domain."""

    def reverse(x, strength):
        fixed = hold(x)
        return fixed - strength * (x - fixed)

    x = standardised(features)
    target, second = hold(x), np.reshape(owners >= 2, (-1, *[1] * (x.ndim - 1)))
    codes, rebuilt, logits = zip(*(view(w["views", i], x, reverse) for i in range(3)), strict=True)
    a, b, c = map(standardised, codes)
    domain = sum(row_means(binary_cross_entropy(own, second)) for own in logits)
    error = sum(row_means((own - target) ** 2) for own in rebuilt)
    distance = row_means((a - b) ** 2 + (a - c) ** 2 + (b - c) ** 2)
    domain, error, distance = (over_domains(term, owners) for term in (domain, error, distance))
    return np.array([domain, error, np.exp(-distance)]), row_means(np.mean(sigmoid(np.array(logits)), 0))


def two_view_terms(w, hold):
    images = np.float64([*IMAGES, *SECOND])
    terms, level, pooled = detection_terms(w["detection.network"], images, False, hold)
    owners = np.repeat(range(4), list(map(len, pooled)))
    whole, of_image = level_terms(w["image_level"], image_view, level, np.arange(4), hold)
    embedded = relu(w["embed.0"].dense(np.vstack(pooled)))
    parts, of_roi = level_terms(w["instance_level"], instance_view, embedded, owners, hold)
    more = dict(zip(("domain", "reconstruction", "diversity"), whole + parts, strict=True))
    more["consistency"] = over_domains((of_roi - hold(of_image)[owners]) ** 2, owners)
    return named(terms[:2].mean(0) + terms[2:].mean(0)) | {name: WEIGHT * term for name, term in more.items()}


def detection_loss(inside_only):
    network = plain.tiny_detector()
    anchors = BoxSampler(len(ANCHORS), 0.5, positive=0.7, negative=0.3, rescue=RESCUE)
    rois = BoxSampler(plain.PROPOSALS + BOXES.shape[1], 1.0, positive=0.5, negative=0.5)
    return DetectionLoss(network, network.proposals, anchors, rois, inside_only, BETA)


def assert_terms_and_gradients(loss, reference, batch, parts):
    """Gradients are those of the sum of the terms' logarithms, in which a small term counts as a large one.

    They are compared with finite differences, along a random direction within each of the `parts`.
    """
    weights, hold = attrs.evolve(plain.seeded_detector(loss), training=True), Held()
    expected, batch = reference(weights, hold), [ms.Tensor(x) for x in batch]
    assert weights.used == set(weights.arrays) and min(expected.values()) > 0
    trained = {path: tensor for path, tensor in state_of(loss.set_train()).items() if tensor.requires_grad}

    def total():
        terms = loss(*batch)
        assert {name: float(term) for name, term in terms.items()} == pytest.approx(expected, rel=2e-4, abs=0)
        return sum(ms.ops.log(term) for term in terms.values())

    def moved(direction, by):
        arrays = weights.arrays | {path: weights.arrays[path] + by * step for path, step in direction.items()}
        return np.log(list(reference(attrs.evolve(weights, arrays=arrays), hold.rewind()).values())).sum()

    gradients = dict(zip(trained, ms.grad(total, None, list(trained.values()))(), strict=True))
    rng = np.random.default_rng(0)
    for part in parts:
        direction = {path: rng.normal(size=tensor.shape) for path, tensor in trained.items() if part in path}
        slope = sum((gradients[path].asnumpy() * step).sum() for path, step in direction.items())
        assert slope != 0, part
        assert slope == pytest.approx((moved(direction, 1e-8) - moved(direction, 0)) / 1e-8, rel=1e-3), part


@pytest.mark.parametrize("inside_only", [False, True])
def test_the_four_terms(inside_only):
    def reference(w, hold):
        return named(detection_terms(w["network"], np.float64(IMAGES), inside_only, hold)[0].mean(0))

    parts = [] if inside_only else ["backbone.", "neck.", "rpn.deltas.", "rpn.logits.", "head."]
    assert_terms_and_gradients(detection_loss(inside_only), reference, (IMAGES, BOXES, LABELS, CROWDS), parts)


def test_the_eight_terms_of_two_views():
    loss = TwoViewLoss(detection_loss(False), plain.CHANNELS, WEIGHT)
    parts = ["neck.", "embed."]
    parts += [
        f"{level}_level.views.0.{part}" for level in ("image", "instance") for part in ("enc", "dec", "cla")
    ]
    assert_terms_and_gradients(loss, two_view_terms, (IMAGES, BOXES, LABELS, CROWDS, SECOND), parts)
