"""Faster R-CNN and its parts compute what their papers describe."""

import numpy as np
import numpy_detector as plain
import pytest
from mindspore import Tensor, nn
from numpy_layers import assert_computes, log_softmax, noise, seeded

from stepcell.nets.detection.boxes import decode
from stepcell.nets.detection.faster_rcnn import BoxHead
from stepcell.nets.detection.fpn import FeaturePyramid
from stepcell.nets.detection.rpn import RpnHead

STAGES = [noise(2, 4, *size) - 0.5 for size in ((9, 13), (5, 7), (3, 4))]


class OnLevels(nn.Cell):
    def __init__(self, part):
        super().__init__()
        self.part = part

    def construct(self, *levels):
        return self.part(levels)


@pytest.mark.parametrize(
    ("build", "reference"),
    [(lambda: FeaturePyramid([4] * 3, 5), plain.pyramid), (lambda: RpnHead(4, 3), plain.rpn)],
    ids=["pyramid", "rpn head"],
)
def test_on_levels_of_odd_sizes(build, reference):
    network = OnLevels(build())
    assert_computes(network, lambda w, *levels: reference(w["part"], levels), seeded(network), *STAGES)


def test_box_head():
    network = BoxHead(10, 8, 3)
    assert_computes(network, plain.box_head, seeded(network), noise(5, 10) - 0.5)


def test_decoding_bounds_the_growth():
    box = decode(Tensor([[0.0, 0, 100, 0]]), Tensor([[-8.0, -8, 8, 8]])).asnumpy()
    np.testing.assert_allclose(box, [[-500, -8, 500, 8]], rtol=1e-4)


def test_faster_rcnn():
    def reference(w, images):
        levels, logits, deltas = plain.first_stage(w, images)
        boxes, scores = [], []
        for n in range(len(images)):
            rois = plain.propose(logits[n], deltas[n])
            classes, moves = plain.box_head(w["head"], plain.roi_align(levels, n, rois))
            boxes.append(plain.decode(moves * plain.DELTA_STD, rois[:, None]) / plain.CORNER)
            scores.append(np.exp(log_softmax(classes))[:, 1:])
        return np.array(boxes), np.array(scores)

    network = plain.tiny_detector()
    images = 4 * noise(2, 3, plain.HEIGHT, plain.WIDTH) - 2
    assert_computes(network, reference, plain.seeded_detector(network), images)


def test_a_slot_without_a_proposal_scores_nothing():
    network = plain.tiny_detector()
    seeded(network, gains={"rpn.deltas.": 0})
    same = [np.tile(np.float32([4, 4, 20, 20]), (len(level), 1)) for level in plain.ANCHORS]
    network.proposals = plain.Proposals(same, (plain.HEIGHT, plain.WIDTH), 2, 5)
    _, scores = network(Tensor(noise(1, 3, plain.HEIGHT, plain.WIDTH)))
    assert (scores.asnumpy()[0].sum(1) > 0).tolist() == [True, True, True, False, False]  # one for each level
