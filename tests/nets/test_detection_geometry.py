"""Anchors, box coding, NMS, RoIAlign, sampling and the second view, against plain references."""

import itertools
import math
from pathlib import Path
from unittest import mock

import mindspore as ms
import numpy as np
import pytest
from box_formats import HEIGHT, WIDTH, write_coco
from hypothesis import given
from hypothesis import strategies as st
from mindspore import Tensor, ops
from pycocotools import mask
from scipy import fft

from stepcell.datasets.detection.canvas import Canvas
from stepcell.datasets.detection.frequency import band_weights, perturb
from stepcell.datasets.detection.samples import (
    Augmentation,
    DetectionSamples,
    DetectionTrainingSamples,
    usual_aspect,
)
from stepcell.datasets.labels.annotations import collect
from stepcell.datasets.labels.formats.coco import read_coco
from stepcell.losses.detection import BoxSampler
from stepcell.metrics.boxes import suppress
from stepcell.nets.detection.boxes import decode, encode, grid_anchors, overlaps
from stepcell.nets.detection.domain_heads import ReverseGradient
from stepcell.nets.detection.roi_align import PyramidRoIAlign
from stepcell.nets.detection.rpn import Proposals

seeds = st.integers(0, 10**6).map(np.random.default_rng)
PLAIN = ((0.0,) * 3, (1.0,) * 3)


def random_boxes(rng, *shape, side=64):
    corners = np.sort(rng.uniform(0, side - 2, (*shape, 2, 2)), -2) + [[0], [2]]
    return corners.reshape(*shape, 4).astype(np.float32)


def iou(first, second, crowd=False):
    first, second = (np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]) for boxes in (first, second))
    return mask.iou(first.astype(float), second.astype(float), [crowd] * len(second))


def greedy_nms(boxes, scores, overlap):
    table, kept = iou(boxes, boxes), []
    for i in np.argsort(-scores):
        if all(table[i, j] <= overlap for j in kept):
            kept.append(i)
    return kept


def test_anchors_go_by_row_column_and_ratio():
    expected = []
    for row, column, ratio in itertools.product(range(2), range(3), (0.5, 1, 2)):
        x, y, w, h = 8 * column + 4, 8 * row + 4, 64 / math.sqrt(ratio), 64 * math.sqrt(ratio)
        expected.append([x - w / 2, y - h / 2, x + w / 2, y + h / 2])
    np.testing.assert_allclose(grid_anchors((2, 3), 8, 64, (0.5, 1, 2)), expected, rtol=1e-6)


def test_box_coding_in_closed_form():
    deltas = encode(Tensor([[10.0, 0, 30, 10]]), Tensor([[0.0, 0, 10, 20]])).asnumpy()
    np.testing.assert_allclose(deltas, [[1.5, -0.25, math.log(2), math.log(0.5)]], atol=1e-5)


@given(seeds)
def test_decoding_undoes_encoding(rng):
    boxes, references = map(Tensor, random_boxes(rng, 2, 9))
    np.testing.assert_allclose(
        decode(encode(boxes, references), references).asnumpy(), boxes.asnumpy(), atol=1e-3
    )


@given(seeds, st.booleans(), st.booleans())
def test_overlaps_equal_pycocotools(rng, of_row, on_cpu):
    rows, columns = random_boxes(rng, 2, 7), random_boxes(rng, 2, 4)
    rows[0, 0] = columns[0, 0] = 0  # empty slots
    expected = [iou(a, b, of_row) for a, b in zip(rows, columns, strict=True)]
    with mock.patch("stepcell.nets.detection.boxes._has_exact_iou", lambda: on_cpu):
        found = overlaps(Tensor(rows), Tensor(columns), of_row)
    np.testing.assert_allclose(found.asnumpy(), expected, atol=1e-5)


@given(seeds)
def test_the_final_nms_is_greedy_within_each_class(rng):
    boxes, scores = random_boxes(rng, 30, 2), rng.random((30, 2))
    expected = [scores[i, c] for c in range(2) for i in greedy_nms(boxes[:, c], scores[:, c], 0.3)]
    best = sorted((score for score in expected if score > 0.2), reverse=True)[:20]
    assert suppress(boxes, scores, 0.2, 0.3, 20).scores.tolist() == best


@given(seeds, st.sampled_from([30, 2864]))
def test_proposals_are_the_best_survivors_of_each_level(rng, limit):
    anchors = [random_boxes(rng, 40), random_boxes(rng, 10)]
    logits = np.stack([rng.permutation(50) for _ in range(2)]).astype(np.float32)
    with mock.patch("stepcell.nets.detection.rpn.NMS_LIMIT", limit):
        outputs = Proposals(anchors, (64, 64), 25, 24, 0.3)(Tensor(logits), ops.zeros((2, 50, 4)))
    for scores, boxes, filled in zip(logits, *(x.asnumpy() for x in outputs), strict=True):
        kept = []
        for level in (np.arange(40), np.arange(40, 50)):
            best = level[np.argsort(-scores[level])[:25]]
            kept += best[greedy_nms(np.vstack(anchors)[best], scores[best], 0.3)].tolist()
        expected = np.vstack(anchors)[sorted(kept, key=lambda i: -scores[i])[:24]]
        np.testing.assert_allclose(boxes[filled > 0], expected, atol=1e-3)


def test_no_suppression_of_the_papers_size_has_more_boxes_than_ascend_takes():
    anchors = [grid_anchors((768 // s, 1280 // s), s, 8 * s, (0.5, 1, 2)) for s in (4, 8, 16, 32, 64)]
    proposals, sizes = Proposals(anchors, (768, 1280), 2000, 2000), []
    logits = Tensor(np.random.default_rng(0).standard_normal((1, 245_520), np.float32))
    with mock.patch("stepcell.nets.detection.rpn.NMS_LIMIT", 10_000):
        expected = Proposals(anchors, (768, 1280), 2000, 2000)(logits, ops.zeros((1, 245_520, 4)))
    nms = proposals.nms
    vars(proposals)["nms"] = lambda rows: sizes.append(len(rows)) or nms(rows)
    for found, due in zip(proposals(logits, ops.zeros((1, 245_520, 4))), expected, strict=True):
        np.testing.assert_array_equal(found.asnumpy(), due.asnumpy())
    assert sum(sizes) == 8720 and max(sizes) <= 2864


def roi_align_matrix(box, shape, stride, bins, samples):
    """(bins, bins, H, W) RoIAlign as a linear map, sample by sample as He et al. define it."""
    x1, y1, x2, y2 = box / stride - 0.5
    matrix = np.zeros((bins, bins, *shape))
    for i, j in np.ndindex(bins * samples, bins * samples):
        y = np.clip(y1 + (i + 0.5) * (y2 - y1) / (bins * samples), 0, shape[0] - 1)
        x = np.clip(x1 + (j + 0.5) * (x2 - x1) / (bins * samples), 0, shape[1] - 1)
        tents = [
            np.maximum(1 - abs(np.arange(side) - spot), 0) for side, spot in zip(shape, (y, x), strict=True)
        ]
        matrix[i // samples, j // samples] += np.outer(*tents) / samples**2
    return matrix


@pytest.mark.parametrize(("samples", "compiled"), [(1, False), (2, True)])
def test_roi_align_in_value_and_gradient(samples, compiled):
    rng, shapes, strides = np.random.default_rng(0), [(16, 17), (8, 9)], (4, 8)
    levels = [rng.standard_normal((2, 3, *shape)).astype(np.float32) for shape in shapes]
    boxes, upstream = random_boxes(rng, 2, 6), rng.standard_normal((2, 6, 3, 3, 3)).astype(np.float32)
    boxes[0, :2] = [[0, 0, 68, 64], [0, 0, 3, 2]]
    values, gradients = np.zeros_like(upstream), [np.zeros_like(level) for level in levels]
    for n, r in np.ndindex(2, 6):
        k = int(np.sqrt((boxes[n, r, 2:] - boxes[n, r, :2]).prod()) >= 2 * 12)
        matrix = roi_align_matrix(boxes[n, r], shapes[k], strides[k], 3, samples)
        values[n, r] = np.einsum("ijhw,chw->ijc", matrix, levels[k][n])
        gradients[k][n] += np.einsum("ijhw,ijc->chw", matrix, upstream[n, r])

    pool, rois, weights = (
        PyramidRoIAlign(shapes, strides, 12, 3, samples),
        Tensor(boxes),
        Tensor(upstream.reshape(12, -1)),
    )
    np.testing.assert_allclose(
        pool(tuple(map(Tensor, levels)), rois).asnumpy(), values.reshape(12, -1), atol=1e-5
    )

    def total(fine, coarse):
        return (pool((fine, coarse), rois) * weights).sum()

    differentiate = ms.jit(ms.grad(total, (0, 1))) if compiled else ms.grad(total, (0, 1))
    for _ in range(2):  # some of MindSpore's gradients go wrong only from the second call on
        for found, expected in zip(differentiate(*map(Tensor, levels)), gradients, strict=True):
            np.testing.assert_allclose(found.asnumpy(), expected, atol=1e-5)


@given(seeds, st.integers(0, 5))
def test_the_sampler_keeps_its_quotas_and_ignores_crowds(rng, objects):
    candidates, boxes, crowds = (random_boxes(rng, 1, count) for count in (60, 5, 1))
    boxes[0, objects:], usable = 0, rng.random((1, 60)) < 0.8
    sampler = BoxSampler(16, 0.25, positive=0.4, negative=0.2, rescue=0.0)
    outputs = sampler(Tensor(candidates), Tensor(usable, ms.float32), Tensor(boxes), Tensor(crowds))
    drawn, matches, filled, positive = (x.asnumpy()[0] for x in outputs)

    table = iou(candidates[0], boxes[0])
    good = (table.max(1) >= 0.4) | ((table > table.max(0) - 1e-7) & (table > 0)).any(1)
    bad = ~good & (table.max(1) < 0.2) & (iou(candidates[0], crowds[0], crowd=True)[:, 0] <= 0.5)
    good, bad = good & usable[0], bad & usable[0]
    assert len(set(drawn)) == 16
    assert good[drawn[positive > 0]].all() and bad[drawn[filled > positive]].all()
    assert positive.sum() == min(good.sum(), 4) and filled.sum() == min(positive.sum() + bad.sum(), 16)
    assert (matches == table.argmax(1)[drawn])[positive > 0].all()


def test_gradient_reversal():
    x, reverse = Tensor([1.5, -2.0]), ReverseGradient(0.25)
    assert reverse(x).asnumpy().tolist() == [1.5, -2]
    assert ms.grad(lambda x: reverse(x).sum())(x).asnumpy().tolist() == [-0.25, -0.25]


def test_the_second_views_bands():
    weights = band_weights(400, 601)
    expected = {
        (0, 0): 1,
        (1, 2): 0.05,
        (3, 0): 0.01,
        (280, 9): 0.01,
        (0, 340): 0.15,
        (5, 400): 0.3,
        (0, 401): 0.5,
    }
    assert {place: weights[place] for place in expected} == pytest.approx(expected)
    assert band_weights(50, 50)[0, 0] == 1


def test_the_second_view_scales_each_channels_spectrum():
    image = np.random.default_rng(0).integers(40, 60, (31, 45, 3), np.uint8)
    noise = np.random.default_rng(3).standard_normal(3, np.float32)
    spectra = [
        fft.dctn(image[..., c].astype(float)) * (1 + band_weights(31, 45) * noise[c]) for c in range(3)
    ]
    expected = np.dstack([fft.idctn(spectrum) for spectrum in spectra]).clip(0, 255)
    np.testing.assert_allclose(perturb(image, np.random.default_rng(3)), expected, atol=0.51)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return read_coco(write_coco(tmp_path_factory.mktemp("coco")) / "annotations/instances_train2017.json")


@given(rng=seeds)
def test_boxes_follow_their_pixels_through_augmentation_in_both_views(scenes, rng):
    samples = DetectionTrainingSamples(
        scenes, Canvas(96, 128, *PLAIN), Augmentation(0.5, 0.5, 0.7, 2.5), two_view=True
    )
    image, boxes, labels, crowds, second = samples.sample(2, rng)
    for box, label in zip(boxes, labels, strict=True):
        rows, columns = np.nonzero(image[label - 1] > 0.6)
        np.testing.assert_allclose(
            box, [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=0.9
        )
    assert not crowds.any() and (second != image).any()
    assert not second[:, ~image.any(0)].any()


def test_slots_hold_the_fullest_image(scenes):
    count, labels = 300, np.arange(300) % 3
    boxes, crowd = random_boxes(np.random.default_rng(0), count), np.arange(count) < 2
    full = collect(
        Path(),
        files=scenes.files,
        sizes=scenes.sizes,
        owners=[1] * count,
        boxes=boxes,
        labels=labels,
        crowd=crowd,
        classes="abc",
    )
    samples = DetectionSamples(full, Canvas(HEIGHT, WIDTH, *PLAIN))
    _, kept, classes, crowds, _ = samples.sample(1, None)
    np.testing.assert_array_equal(np.vstack([crowds, kept]), boxes)
    assert (classes == labels[2:] + 1).all() and not samples.sample(0, None)[2].any()


@pytest.mark.parametrize(
    ("sizes", "shape"),
    [([(640, 480)], (240, 320)), ([(1080, 1920)], (320, 192)), ([(640, 480), (480, 640)] * 5, (320, 320))],
)
def test_the_canvas_suits_the_images(sizes, shape):
    found = collect(Path(), files=["a"] * len(sizes), sizes=sizes, owners=[], boxes=[], labels=[], classes=[])
    canvas = Canvas.of(320, usual_aspect(found), *PLAIN)
    assert (canvas.height, canvas.width) == shape
