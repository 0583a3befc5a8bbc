"""The losses of denoising, pose and faces around a network, and those of restoration at their edges."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn
from numpy_layers import log_softmax, noise, seeded

from stepcell.datasets.pose.geometry import heat_maps
from stepcell.losses.denoising import DenoisingLoss
from stepcell.losses.editing import Charbonnier, DiscriminatorLoss, NegativePSNR
from stepcell.losses.margin import IdentityLoss, Margin, MarginSoftmax
from stepcell.losses.pose import JointCrossEntropy, JointMSE

GIVEN, TARGET = noise(2, 2, 3, 4, 5)


def mixing():
    return nn.Conv2d(3, 3, 1, has_bias=True)


def terms(loss, *batch):
    return {name: float(term) for name, term in loss(*map(Tensor, batch)).items()}


def test_denoising_is_the_mean_square_against_the_clean_image():
    loss = DenoisingLoss(mixing())
    restored = seeded(loss)["network"].conv(GIVEN)
    assert terms(loss, GIVEN, TARGET) == pytest.approx({"mse": np.square(restored - TARGET).mean()}, 1e-5)


def test_pose_weighs_each_joints_error_before_squaring_it():
    loss, weights = JointMSE(mixing()), np.float32([[1, 0, 1.5], [0.5, 1, 0]])
    errors = weights[..., None, None] * (seeded(loss)["network"].conv(GIVEN) - TARGET)
    assert terms(loss, GIVEN, TARGET, weights) == pytest.approx({"heat_maps": np.mean(errors**2) / 2}, 1e-5)


class OwnLogits(nn.Cell):
    gaussian_area = 2 * np.pi * 1.5**2

    def logits(self, images):
        return images


def test_a_flat_map_costs_the_log_of_its_pixels_and_the_target_itself_a_gaussians_entropy():
    points, loss = np.float32([[11.3, 8.6], [5, 5]]), JointCrossEntropy(OwnLogits())
    targets, weights = (x[None] for x in heat_maps(points, np.array([True, False]), (20, 24), 1.5))
    for logits, expected in [
        (np.zeros_like(targets), np.log(20 * 24)),
        (np.log(targets + 1e-30), np.log(2 * np.pi * np.e * 1.5**2)),
    ]:  # The unlabelled joint halves the mean.
        assert terms(loss, logits, targets, weights) == pytest.approx({"heat_maps": expected / 2}, 1e-3)


def test_identity_is_the_margin_softmax_of_the_networks_embeddings():
    loss = IdentityLoss(nn.Dense(5, 4), MarginSoftmax(7, 4, Margin(1, 0.3, 0.2), scale=8))
    w, faces, labels = seeded(loss), noise(3, 5), np.int32([6, 0, 2])
    vectors = w["network"].dense(faces), w["classifier"].get("weight")[:7]
    embeddings, classes = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in vectors)
    cosines = embeddings @ classes.T
    cosines[range(3), labels] = np.cos(np.arccos(cosines[range(3), labels]) + 0.3) - 0.2
    expected = -log_softmax(8 * cosines)[range(3), labels].mean()
    assert terms(loss, faces, labels) == pytest.approx({"identity": expected}, 1e-4)


@pytest.mark.parametrize(("term", "least"), [(Charbonnier, 1e-6), (NegativePSNR, -80)])
def test_a_perfect_output_costs_what_the_epsilon_says(term, least):
    assert float(term()(Tensor(GIVEN), Tensor(GIVEN))) == pytest.approx(least, rel=1e-4)


def test_the_discriminators_loss_does_not_reach_the_generator():
    loss = DiscriminatorLoss(mixing(), mixing())
    weights = [loss.network.weight, loss.discriminator.weight]
    gradients = ms.grad(lambda: loss(Tensor(GIVEN), Tensor(TARGET))["discriminator"], None, weights)()
    assert [gradient.asnumpy().any() for gradient in gradients] == [False, True]
