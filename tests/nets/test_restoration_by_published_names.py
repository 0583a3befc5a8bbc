"""Networks without a reference that can be installed, against their papers in NumPy, by the authors' names."""

import attrs
import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor
from numpy_layers import (
    Weights,
    bilinear,
    join,
    leaky_relu,
    nearest,
    noise,
    per_channel,
    relu,
    seeded,
    sigmoid,
    warp,
)
from scipy import ndimage

import stepcell
from stepcell import EditingConfig, resolve
from stepcell.losses.editing import L1, Frequency, RestorationLoss
from stepcell.nets.architectures import architecture
from stepcell.nets.restoration.discriminator import SpectralConv, UNetDiscriminator, unet_names
from stepcell.nets.restoration.mimo import MIMOUNet
from stepcell.nets.video.deformable import DeformableConv
from stepcell.nets.video.ifrnet import IFRNet
from stepcell.runtime.errors import InputError
from stepcell.runtime.state import load_state, state_of
from stepcell.trainers.editing.weights import discriminator_weights
from stepcell.weights.formats.pytorch import write_pytorch
from stepcell.weights.published import state_dict, their_names


def opened(folder, name, network, **gains):
    """The model that a file of seeded weights gives, and those weights."""
    names, ours = their_names(architecture(name).published[0], network), seeded(network, gains=gains).arrays
    arrays = {names[path]: np.float32(array) for path, array in ours.items()}
    model = stepcell.load(write_pytorch(folder / "net.pth", arrays), mode="pynative")
    np.testing.assert_equal(state_dict(model.network, model.config)[1], arrays)
    return model.network, Weights(arrays)


def assert_close(found, expected):
    np.testing.assert_allclose(found.asnumpy(), expected, atol=1e-4 * expected.std(), rtol=1e-5)


def mimo_unet(w, image):
    def layer(own, x, stride=1):
        return own["main.0"].conv(x, stride)

    def stage(own, x):
        for block in (own["layers", n, "main"] for n in range(2)):
            x = x + layer(block[1], relu(layer(block[0], x)))
        return x

    images = [image[..., ::step, ::step] for step in (1, 2, 4)]
    encoded = [stage(w["Encoder.0"], relu(layer(w["feat_extract.0"], image)))]
    for level, number in ((1, 2), (2, 1)):
        shallow, x = images[level], relu(layer(w["feat_extract", level], encoded[-1], 2))
        for n in range(4):
            shallow = relu(layer(w[f"SCM{number}.main", n], shallow))
        shallow = layer(w[f"SCM{number}.conv"], join(images[level], shallow))
        encoded.append(stage(w["Encoder", level], x + layer(w[f"FAM{number}.merge"], x * shallow)))
    x, outputs = stage(w["Decoder.0"], encoded[2]), []
    for n, level in enumerate((1, 0)):
        outputs.insert(0, images[level + 1] + layer(w["ConvsOut", n], x))
        fused = join(*(nearest(features, images[level].shape[2:]) for features in encoded))
        fused = layer(w["AFFs", level, "conv.1"], relu(layer(w["AFFs", level, "conv.0"], fused)))
        x = relu(w["feat_extract", 3 + n, "main.0"].conv_transpose(x, 2, 1))
        x = stage(w["Decoder", n + 1], relu(layer(w["Convs", n], join(x, fused))))
    return [image + layer(w["feat_extract.5"], x), *outputs]


def test_mimo_unet_and_its_loss_at_three_sizes(tmp_path):
    network, w = opened(tmp_path, "mimo", MIMOUNet(width=4, depth=2), body=0.5)
    image, target = noise(2, 3, 8, 12), noise(2, 3, 8, 12, seed=1)
    outputs = mimo_unet(w, image)
    assert w.used == set(w.arrays)
    assert_close(network(Tensor(image)), outputs[0])
    gaps = [output - bilinear(target, output.shape[2:]) for output in outputs]
    loss = RestorationLoss(network, {"l1": L1(), "frequency": Frequency()}, {"l1": 1, "frequency": 0.1})
    assert {name: float(term) for name, term in loss(Tensor(image), Tensor(target)).items()} == pytest.approx(
        {
            "l1": sum(abs(gap).mean() for gap in gaps),
            "frequency": 0.1 * sum(abs(np.fft.fft2(gap).copy().view(float)).mean() for gap in gaps),
        },
        rel=1e-4,
    )


def ifrnet(w, pair, side):
    def prelu(own, x):
        return leaky_relu(x, per_channel(own.get("weight"), x))

    def layer(own, x, stride=1):
        return prelu(own[1], own[0].conv(x, stride))

    def decode(level, *inputs):
        own = w[f"decoder{level}.convblock"]
        x = first = layer(own[0], join(*inputs))
        for n in (1, 3):
            x = layer(own[1, f"conv{n}"], x)
            x[:, -side:] = layer(own[1, f"conv{n + 1}"], x[:, -side:])
        return own[2].conv_transpose(prelu(own["1.prelu"], first + own["1.conv5"].conv(x)), 2, 1)

    def warped(level):
        return [warp(x, flow, True) for x, flow in zip(levels[level], np.split(flows, 2, 1), strict=True)]

    mean = pair.mean((1, 2, 3), keepdims=True)
    levels = [np.split(pair - mean, 2, 1)]
    for own in (w[f"encoder.pyramid{n}"] for n in (1, 2, 3, 4)):
        levels.append([layer(own[1], layer(own[0], x, 2)) for x in levels[-1]])
    out = decode(4, *levels[4], np.full_like(levels[4][0][:, :1], 0.5))
    flows = out[:, :4]
    for level in (3, 2, 1):
        out = decode(level, out[:, 4:], *warped(level), flows)
        flows = out[:, :4] + 2 * bilinear(flows, out.shape[2:])
    (earlier, later), share = warped(0), sigmoid(out[:, 4:5])
    return share * earlier + (1 - share) * later + mean + out[:, 5:]


def test_ifrnet(tmp_path):
    network, w = opened(tmp_path, "ifrnet", IFRNet(width=4, kernel=7), **{".2.weight": 0.3})
    pair = noise(2, 6, 16, 32)
    assert_close(network(Tensor(pair)), ifrnet(w, pair, 4))
    assert w.used == set(w.arrays)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_sharp_ifrnet_moves_by_half_a_pixel_as_cubic_interpolation_does(axis):
    network, frame = IFRNet(1, width=2, levels=2, sharp=True), noise(1, 1, 12, 12)
    state = {path: np.zeros(tensor.shape) for path, tensor in state_of(network).items()}
    state["decoders.0.2.bias"][[1 - axis, 3 - axis]] = 0.5
    load_state(network, state)
    expected = ndimage.correlate1d(frame, np.array([-3, 19, 19, -3]) / 32, 2 + axis, origin=-1)
    found = network(Tensor(join(frame, frame))).asnumpy()
    np.testing.assert_allclose(found[..., 2:-2, 2:-2], expected[..., 2:-2, 2:-2], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "sizes", "count"),
    [
        ("mimo", {}, 6_807_171),
        ("mimo", {"depth": 20}, 16_107_651),
        ("ifrnet", {}, 4_959_692),
        ("swinir", {}, 11_900_199),
        ("basicvsrpp", {}, 7_322_927),
    ],
)
def test_published_sizes(name, sizes, count):
    assert sum(parameter.size for parameter in architecture(name).cell(**sizes).trainable_params()) == count


def test_the_unet_discriminator_from_real_esrgans_file(tmp_path):
    network = UNetDiscriminator(3, 2)
    arrays = {unet_names()[path]: np.float32(array) for path, array in seeded(network).arrays.items()}
    normalised = dict(arrays)
    for n in range(1, 9):
        weight = arrays[f"conv{n}.weight_orig"]
        vectors, values, _ = np.linalg.svd(weight.reshape(len(weight), -1), full_matrices=False)
        arrays[f"conv{n}.weight_u"], normalised[f"conv{n}.weight"] = vectors[:, 0].copy(), weight / values[0]
    file = str(write_pytorch(tmp_path / "netD.pth", arrays))
    network = UNetDiscriminator(3, 2)
    settings = {"adversarial": True, "discriminator": {"name": "unet", "width": 2}}
    config = resolve(EditingConfig, settings | {"discriminator_weights": file})
    load_state(network, discriminator_weights(config, network))

    def layer(n, x, *stride):
        return leaky_relu(Weights(normalised)[f"conv{n}"].conv(x, *stride), 0.2)

    image = noise(1, 3, 16, 8)
    skips = [layer(0, image)]
    for n in (1, 2, 3):
        skips.append(layer(n, skips[-1], 2, 1))
    x = skips.pop()
    for n in (4, 5, 6):
        x = layer(n, bilinear(x, skips[-1].shape[2:])) + skips.pop()
    assert_close(network(Tensor(image)), Weights(arrays)["conv9"].conv(layer(8, layer(7, x))))
    wider = attrs.evolve(config.discriminator, width=4)
    with pytest.raises(InputError, match=r"discriminator\.width"):
        discriminator_weights(attrs.evolve(config, discriminator=wider), UNetDiscriminator(3, 4))


def test_training_follows_the_largest_singular_value():
    layer, x = SpectralConv(3, 3, 1).set_train(), Tensor(np.ones((1, 3, 1, 1), np.float32))
    load_state(layer, {"conv.weight": np.diag([1, 8, 2]).reshape(3, 3, 1, 1), "u": np.ones(3)})
    outputs = [layer(x).asnumpy().ravel() for _ in range(4)]
    assert outputs[0][1] > 1.01
    np.testing.assert_allclose(outputs[-1], [1 / 8, 1, 2 / 8], rtol=1e-4)


def test_deformable_convolution_and_its_gradients():
    layer = DeformableConv(4, 3, groups=2)
    w = seeded(layer)

    def in_numpy(x, offsets, mask):
        out = per_channel(w.get("bias"), x)
        for index, (group, row, column) in enumerate(np.ndindex(2, 3, 3)):
            flow = offsets[:, [2 * index + 1, 2 * index]] + per_channel([column - 1, row - 1], x)
            own = slice(2 * group, 2 * group + 2)
            taps = warp(x[:, own], flow) * mask[:, index, None]
            out = out + np.einsum("oc,nchw->nohw", w.get("weight")[:, own, row, column], taps)
        return out

    inputs = [noise(2, 4, 5, 3), 4 * noise(2, 36, 5, 3) - 2, noise(2, 18, 5, 3)]
    assert_close(layer(*map(Tensor, inputs)), in_numpy(*inputs))
    for _ in range(2):
        found = ms.grad(lambda *given: (layer(*given) ** 2).sum(), (0, 1, 2))(*map(Tensor, inputs))
    for n, gradient in enumerate(found):
        nudge = 1e-7 * (noise(*inputs[n].shape, seed=1) - 0.5).astype(float)
        ends = [
            [x + sign * nudge if i == n else x.astype(float) for i, x in enumerate(inputs)]
            for sign in (1, -1)
        ]
        change = ((in_numpy(*ends[0]) ** 2).sum() - (in_numpy(*ends[1]) ** 2).sum()) / 2
        assert (gradient.asnumpy() * nudge).sum() == pytest.approx(change, rel=1e-3)
