"""The pose networks and their loss."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

from stepcell.losses.pose import JointMSE
from stepcell.nets.backbones.resnet import ResNet
from stepcell.nets.blocks import conv_bn
from stepcell.nets.pose.omnipose import Fusion, OmniPose, doubling, gaussian_modulation
from stepcell.nets.pose.pose_resnet import PoseResNet


def trainable(*cells):
    return sum(parameter.size for cell in cells for parameter in cell.trainable_params())


@pytest.mark.parametrize(
    ("depth", "count"), [(18, 15_376_721), (50, 33_999_697), (101, 52_991_825), (152, 68_635_473)]
)
def test_pose_resnet_has_the_published_size(depth, count):
    assert trainable(PoseResNet(ResNet(depth), 17)) == count


def test_omnipose_w48_has_the_published_size():
    network = OmniPose(17)
    unused = [Fusion([48, 96, 192, 384], target, conv_bn) for target in (1, 2, 3)]
    assert trainable(network) == 65_807_981
    assert trainable(network, *unused) == 68_119_757
    assert trainable(network.waterfall, network.maps) == 71_597
    kernels = [p for cell in (network, *unused) for p in cell.untrainable_params() if p.ndim == 4]
    assert sum(kernel.size for kernel in kernels) == 21_600


@pytest.mark.parametrize("separable", [False, True])
def test_every_weight_of_omnipose_reaches_the_heat_maps(separable):
    ms.set_seed(0)
    network = OmniPose(3, 8, stem_width=4, modules=(1, 1, 1), blocks=1, separable=separable).set_train()
    images = ms.Tensor(np.random.default_rng(0).standard_normal((3, 3, 64, 32), np.float32))
    weights = network.trainable_params()
    grads = ms.grad(lambda x: ((network(x) - ms.ops.ones((3, 3, 16, 8))) ** 2).sum(), None, weights)(images)
    assert [w.name for w, grad in zip(weights, grads, strict=True) if not grad.asnumpy().any()] == []


def test_the_modulation_is_the_published_gaussian():
    kernel = gaussian_modulation(2).weight.asnumpy()[1, 0]
    assert (kernel[1, 1], kernel[0, 1], kernel[0, 0]) == pytest.approx((0.11957, 0.11311, 0.107), abs=1e-5)


def test_doubling_is_pytorchs_transposed_convolution_with_output_padding():
    layer = doubling(1)[0]
    x = np.random.default_rng(0).standard_normal((3, 4), np.float32)
    full = np.zeros((7, 9))
    for (row, column), value in np.ndenumerate(x):
        full[2 * row : 2 * row + 3, 2 * column : 2 * column + 3] += value * layer.weight.asnumpy()[0, 0]
    np.testing.assert_allclose(layer(ms.Tensor(x[None, None])).asnumpy()[0, 0], full[1:, 1:], atol=1e-5)


def test_the_loss_is_half_the_weighted_mean_square():
    maps, targets = np.random.default_rng(0).random((2, 2, 3, 4, 4), np.float32)
    weights = np.array([[1, 0, 1], [0, 0, 1]], np.float32)
    terms = JointMSE(nn.Identity())(*map(ms.Tensor, (maps, targets, weights)))
    expected = 0.5 * np.square(maps - targets)[weights > 0].sum() / maps.size
    assert float(terms["heat_maps"]) == pytest.approx(expected, rel=1e-5)
