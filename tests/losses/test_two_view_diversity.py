"""`diversity` is a barrier: next to nothing while the heads differ, and a push apart once they are alike."""

import mindspore as ms
import numpy as np
from mindspore import nn

from stepcell.losses.two_view import ViewTerms
from stepcell.nets.detection.domain_heads import instance_views

RNG = np.random.default_rng(0)
FEATURES, SHARED, *OWN = RNG.normal(size=(5, 64, 64)).astype(np.float32)


def diversity_before_and_after_a_step(spread):
    terms = ViewTerms(instance_views(64))
    weights = [view.encoder.weight for view in terms.views]
    for view, own in zip(terms.views, OWN, strict=True):
        view.encoder.weight.set_data(ms.Tensor(np.sqrt(1 - spread**2) * SHARED + spread * own))
    batch = ms.Tensor(FEATURES), ms.ops.zeros((64, 1)), ms.Tensor(1 / 32, ms.float32)
    before, grads = ms.value_and_grad(lambda: terms(*batch)[2], None, weights)()
    nn.SGD(weights, 100.0)(grads)
    return float(before), float(terms(*batch)[2])


def test_unrelated_heads_are_left_alone():
    """Each of three pairs in two domains has a mean squared distance of 2."""
    before, after = diversity_before_and_after_a_step(1.0)
    np.testing.assert_allclose(-np.log([before, after]), 12, atol=0.5)


def test_heads_that_have_become_alike_are_pushed_apart():
    before, after = diversity_before_and_after_a_step(0.1)
    assert before > 0.8
    assert after < 0.9 * before
