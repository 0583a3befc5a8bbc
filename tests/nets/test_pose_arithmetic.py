"""ResNet, PoseResNet and OmniPose compute what their papers describe."""

from functools import partial

import numpy as np
import pytest
from numpy_layers import assert_computes, conv, join, noise, relu, seeded
from numpy_resnet import bottleneck, resnet

from stepcell.nets.backbones.resnet import ResNet
from stepcell.nets.pose.omnipose import OmniPose
from stepcell.nets.pose.pose_resnet import PoseResNet

CORNER, EDGE, CENTRE = 0.10700, 0.11311, 0.11957  # of the Gaussian with sigma 3
GAUSSIAN = np.array([[CORNER, EDGE, CORNER], [EDGE, CENTRE, EDGE], [CORNER, EDGE, CORNER]])


@pytest.mark.parametrize(("depth", "stages", "training"), [(18, 4, False), (34, 2, True), (50, 2, False)])
def test_resnet(depth, stages, training):
    network, reference = ResNet(depth, 4, stages=stages), partial(resnet, depth=depth, stages=stages)
    image = noise(
        2, 3, 38, 43
    )  # after the stem, one side is odd and one even, which paddings treat differently
    assert_computes(network, reference, seeded(network), image, training=training)


def test_pose_resnet():
    def reference(w, image):
        x = resnet(w["backbone"], image)[-1]
        for i in range(3):
            x = relu(w["upsample", i, 1].batch_norm(w["upsample", i, 0].conv_transpose(x, 2, 1)))
        return w["maps"].conv(x)

    network = PoseResNet(ResNet(18, 2), 3, 6)
    assert_computes(network, reference, seeded(network), noise(2, 3, 32, 64))


def dense(w, x, stride=1):
    return w.conv_bn(x, stride)


def separable(w, x, stride=1, dilation=1):
    return w[3].batch_norm(w[2].conv(relu(w[0].conv(x, stride, dilation=dilation))))


def brought(w, x, octaves, conv3):
    """A branch at the size of the one that is `octaves` coarser."""
    if octaves > 0:
        for i in range(octaves - 1):
            x = relu(conv3(w[i], x, 2))
        return conv3(w[octaves - 1], x, 2)
    x = w[0].conv_bn(x)
    for i in range(1, 1 - octaves):
        x = relu(w[i, 1].batch_norm(w[i, 0].conv_transpose(x, 2, 1, 1)))
    return conv(x, np.tile(GAUSSIAN / GAUSSIAN.sum(), (x.shape[1], 1, 1, 1)))


def module(w, inputs, outputs, conv3):
    branches = []
    for i, x in enumerate(inputs):
        for block in (w["branches", i, 0], w["branches", i, 1]):
            x = relu(x + conv3(block["branch.1"], relu(conv3(block["branch.0"], x))))
        branches.append(x)
    fused = []
    for i in range(outputs):
        others = [j for j in range(len(branches)) if j != i]
        paths = [
            brought(w["fusions", i, "paths", k], branches[j], i - j, conv3) for k, j in enumerate(others)
        ]
        fused.append(relu(branches[i] + sum(paths)))
    return fused


def waterfall(w, x, stem):
    cascade = [x]
    for i, dilation in enumerate((1, 6, 12, 18)):
        cascade.append(relu(separable(w["cascade", i], cascade[-1], dilation=dilation)))
    context = relu(w["context"].conv_bn(x.mean((2, 3), keepdims=True)))
    merged = relu(w["merge"].conv_bn(join(*cascade[1:], np.broadcast_to(context, x.shape))))
    x = join(merged, relu(w["detail"].conv_bn(stem)))
    return relu(w["refine.1"].conv_bn(relu(w["refine.0"].conv_bn(x))))


def omnipose(w, image, conv3):
    """Two stages, of one module and two, with two blocks on each branch."""
    stem = relu(w["stem.1"].conv_bn(relu(w["stem.0"].conv_bn(image, 2)), 2))
    stem = bottleneck(w["stem.3"], bottleneck(w["stem.2"], stem))
    branches = [relu(conv3(w["finest"], stem)), relu(conv3(w["stages.0.coarser"], stem, 2))]
    branches = module(w["stages.0.exchanges.0"], branches, 2, conv3)
    branches.append(relu(conv3(w["stages.1.coarser"], branches[-1], 2)))
    branches = module(w["stages.1.exchanges.0"], branches, 3, conv3)
    [finest] = module(w["stages.1.exchanges.1"], branches, 1, conv3)
    return w["maps"].conv(waterfall(w["waterfall"], finest, stem))


@pytest.mark.parametrize("conv3", [dense, separable])
def test_omnipose(conv3):
    network = OmniPose(3, 8, stem_width=4, modules=(1, 2), blocks=2, separable=conv3 is separable)
    # The maps are wider than the largest dilation.
    assert_computes(network, partial(omnipose, conv3=conv3), seeded(network), noise(2, 3, 32, 96))
