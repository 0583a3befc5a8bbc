"""The face networks compute what the model zoo's ResNet, InsightFace's IResNet and MobileFaceNet do."""

from functools import partial

import pytest
from numpy_layers import assert_computes, noise, relu, seeded, sigmoid

from stepcell.nets.face.mobilefacenet import MobileFaceNet
from stepcell.nets.face.resnet import FaceNet, Style

STYLES = {
    "base": Style(),
    "beta": Style(se=False, pre_bn=False),
    "iresnet": Style(se=False, prelu=True, insightface=True),
    "iresnet with se": Style(prelu=True, insightface=True),
}


def face_net(w, image, style, blocks):
    def activated(w, x):
        return w.prelu(x) if style.prelu else relu(x)

    def block(w, x, stride):
        y = w["norm"].batch_norm(x) if style.pre_bn else x
        y = w["branch.1"].conv_bn(activated(w["branch.0.2"], w["branch.0"].conv_bn(y)), stride)
        if style.se:
            hidden = activated(w["se.gate.1"], w["se.gate.0"].dense(y.mean((2, 3))))
            y = y * sigmoid(w["se.gate.2"].dense(hidden))[..., None, None]
        return y + (w["shortcut"].conv_bn(x, 2) if stride == 2 else x)

    x = activated(w["stem.2"], w["stem"].conv_bn(image))
    for stage in range(4):
        for i in range(blocks):
            x = block(w["stages", stage, i], x, 1 if i else 2)
    x = w["head.norm"].batch_norm(x) if style.pre_bn else x
    x = w["head.out"].standardise(w["head.dense"].dense(x.reshape(len(x), -1)))
    return x + w["head.out"].get("beta") if style.insightface else x


@pytest.mark.parametrize(
    ("name", "depth", "training"),
    [("base", 18, False), ("beta", 9, False), ("iresnet", 18, True), ("iresnet with se", 9, False)],
)
def test_face_net(name, depth, training):
    # Dropout must be off outside training.
    sizes = {"size": (20, 34), "width": 4, "embedding": 6, "dropout": 0 if training else 0.5}
    network, reference = FaceNet(depth, STYLES[name], **sizes), partial(face_net, style=STYLES[name])
    images = 2 * noise(4, 3, 20, 34) - 1
    assert_computes(
        network, partial(reference, blocks=depth // 9), seeded(network), images, training=training
    )


def mobile_face_net(w, image):
    def unit(w, x, stride=1):
        return w[2].prelu(w.conv_bn(x, stride))

    x = unit(w["stem.1"], unit(w["stem.0"], image, 2))
    for i in range(15):
        branch, halves = w["blocks", i, "branch"], i in (0, 5, 12)
        y = branch[2].conv_bn(unit(branch[1], unit(branch[0], x), 2 if halves else 1))
        x = y if halves else x + y
    x = (unit(w["head.0"], x) * w["head.1.0"].get("weight")[:, 0]).sum((2, 3), keepdims=True)
    return w["head.2"].conv_bn(w["head.1.1"].batch_norm(x))[..., 0, 0]


def test_mobile_face_net():
    network = MobileFaceNet(size=(40, 20), width=4, embedding=6)
    assert_computes(network, mobile_face_net, seeded(network), 2 * noise(3, 3, 40, 20) - 1)


def test_mobile_face_net_has_the_published_size():
    assert (
        sum(weight.size for weight in MobileFaceNet().trainable_params()) == 999_552
    )  # the paper's 0.99 million
