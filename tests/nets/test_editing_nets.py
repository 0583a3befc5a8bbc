"""The restoration networks and losses, against published counts and plain NumPy."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn
from numpy.lib.stride_tricks import sliding_window_view

from stepcell.datasets.imaging.bicubic import resize
from stepcell.losses import editing as losses
from stepcell.nets.restoration.enlarge import Bicubic, Nearest
from stepcell.nets.restoration.fsrcnn import FSRCNN
from stepcell.nets.restoration.mimo import MIMOUNet
from stepcell.nets.restoration.nafnet import ChannelNorm, NAFNet
from stepcell.nets.restoration.parts import Inpainter
from stepcell.nets.restoration.rrdb import RRDB
from stepcell.nets.restoration.swinir import SwinIR
from stepcell.nets.video.basicvsr import BasicVSR
from stepcell.nets.video.spynet import SPyNet, warp

TINY = {
    FSRCNN: {"width": 4, "depth": 1, "residual": True},
    RRDB: {"width": 4, "depth": 1, "residual": True},
    NAFNet: {"width": 4, "depth": 1, "levels": 2},
    MIMOUNet: {"width": 4, "depth": 1},
    SwinIR: {"width": 4, "depth": 1, "blocks": 2, "heads": 2, "upsampler": "lightweight", "residual": True},
    BasicVSR: {"width": 4, "depth": 1, "levels": 2, "flow_width": 2, "residual": True},
}


def noise(*shape, seed=0):
    return np.random.default_rng(seed).random(shape, np.float32)


def run(cell, *arrays):
    return cell(*map(Tensor, arrays)).asnumpy()


@pytest.mark.parametrize(
    ("network", "count"),
    [(FSRCNN, 12_809), (RRDB, 16_697_987), (NAFNet, 17_111_907), (SPyNet, 1_440_300), (BasicVSR, 6_291_311)],
)
def test_the_defaults_have_the_published_parameter_count(network, count):
    assert sum(parameter.size for parameter in network().trainable_params()) == count


@pytest.mark.parametrize("scale", [1, 2, 3, 4])
@pytest.mark.parametrize("network", TINY)
def test_a_new_residual_network_is_nearly_bicubic_at_any_size(network, scale):
    x = noise(1, 2, 3, 7, 9) if network is BasicVSR else noise(2, 3, 7, 9)
    ms.set_seed(0)
    error = np.abs(run(network(3, 3, scale, **TINY[network]), x) - resize(x, scale))
    assert 0 < error.max() < 0.05


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_enlargement_in_the_graph_equals_numpy(scale):
    x = noise(2, 4, 5, 6)
    np.testing.assert_allclose(run(Bicubic(3, scale), x), resize(x[:, :3], scale), atol=1e-6)
    np.testing.assert_array_equal(run(Nearest(scale), x), x.repeat(scale, 2).repeat(scale, 3))


@pytest.mark.parametrize("scale", [1, 2, 3, 4])
def test_the_deconvolution_stamps_its_kernel_at_every_pixel(scale):
    x, weight, bias = noise(1, 3, 4, 5), noise(3, 2, 9, 9, seed=1), noise(2)
    layer = FSRCNN(1, 2, scale, width=3).enlarge
    layer.weight.set_data(Tensor(weight))
    layer.bias.set_data(Tensor(bias))
    canvas = np.zeros((2, 4 * scale + 9, 5 * scale + 9))
    for row, column in np.ndindex(4, 5):
        top, left = row * scale, column * scale
        canvas[:, top : top + 9, left : left + 9] += np.tensordot(x[0, :, row, column], weight, 1)
    expected = canvas[:, 4:-5, 4:-5] + bias[:, None, None]
    np.testing.assert_allclose(run(layer, x)[0], expected, rtol=1e-5)


def test_channel_norm_standardises_each_pixel():
    x = noise(2, 6, 3, 4)
    expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
    np.testing.assert_allclose(run(ChannelNorm(6), x), expected, atol=1e-5)


def test_a_flow_fetches_from_the_right_and_from_below():
    x = noise(1, 2, 6, 8)
    flow = np.broadcast_to(np.array([2, 1], np.float32).reshape(1, 2, 1, 1), x.shape).copy()
    expected = np.zeros_like(x)
    expected[..., :-1, :-2] = x[..., 1:, 2:]
    np.testing.assert_allclose(run(warp, x, flow), expected, atol=1e-5)


@pytest.mark.parametrize("size", [(2, 2), (5, 3), (4, 8)])
def test_the_gradient_of_a_warp_equals_finite_differences_at_any_size(size, capfd):
    x, flow = noise(2, 3, *size), 0.2 + 0.6 * noise(2, 2, *size, seed=1)
    for _ in range(2):
        found = ms.grad(lambda moved: warp(Tensor(x), moved).sum())(Tensor(flow)).asnumpy()
    for axis, nudge in enumerate(np.eye(2, dtype=np.float32).reshape(2, 2, 1, 1) / 10):
        expected = (run(warp, x, flow + nudge) - run(warp, x, flow - nudge)).sum(1) * 5
        np.testing.assert_allclose(found[:, axis], expected, atol=1e-4)
    assert "ERROR" not in capfd.readouterr().err


class KnownFlow(nn.Cell):
    """The flow between frames that hold one bright pixel each."""

    def construct(self, reference, neighbour):
        here, there = (x.asnumpy()[:, 0].max(1).argmax(1) for x in (reference, neighbour))
        flow = np.zeros((len(here), 2, *reference.shape[2:]), np.float32)
        flow[:, 0] = (there - here)[:, None, None]
        return Tensor(flow)


class Add(nn.Cell):
    def construct(self, x):
        return x.sum(1, keepdims=True)


def test_basicvsr_gives_the_same_frames_in_training_and_one_by_one():
    network, clips = BasicVSR(**TINY[BasicVSR]), noise(2, 3, 3, 7, 9)
    together, one_by_one = (run(network.set_train(mode), clips) for mode in (True, False))
    np.testing.assert_allclose(one_by_one, together, atol=1e-6)


def test_basicvsr_aligns_every_frame_from_both_directions():
    places = [[1, 2, 5], [6, 4, 3]]
    clips = np.eye(8, dtype=np.float32)[places].reshape(2, 3, 1, 1, 8).repeat(2, 3)
    network = BasicVSR(1, 1, 1, width=1, depth=1, levels=1, flow_width=1)
    network.flow = KnownFlow()
    network.backwards.body = network.forwards.body = network.head = Add()
    # Each frame's pixel collects the three of its clip, itself once more, and the skip.
    np.testing.assert_allclose(run(network, clips), 5 * clips, atol=1e-5)


def test_the_inpainter_keeps_known_pixels_and_cannot_see_into_holes():
    holes = (noise(1, 1, 8, 8) > 0.7).astype(np.float32)
    image = noise(1, 3, 8, 8, seed=1)
    network = Inpainter(NAFNet(4, 3, **TINY[NAFNet]))
    output = run(network, np.concatenate([image, holes], 1))
    np.testing.assert_array_equal(output * (1 - holes), image * (1 - holes))
    np.testing.assert_array_equal(output, run(network, np.concatenate([image * (1 - holes), holes], 1)))


def softplus(x):
    return np.log1p(np.exp(x))


def test_the_terms_have_their_closed_forms_and_weights():
    output, target = noise(2, 3, 1, 4, 4), noise(2, 3, 1, 4, 4, seed=1)
    gap = output - target
    expected = {
        "l1": np.abs(gap).mean(),
        "mse": np.square(gap).mean(),
        "charbonnier": np.sqrt(gap**2 + 1e-12).mean(),
        "psnr": (10 * np.log10(np.square(gap).mean((2, 3, 4)) + 1e-8)).mean(),
        "adversarial": softplus(-output).mean(),
    }
    terms = {name: kind() for name, kind in losses.PIXEL_LOSSES.items() if name in expected}
    terms["adversarial"] = losses.Adversarial(nn.Identity())
    weights = dict(zip(terms, [1, 2, 3, 0.5, 0.1], strict=True))
    found = losses.RestorationLoss(nn.Identity(), terms, weights)(Tensor(output), Tensor(target))
    assert {name: float(term) for name, term in found.items()} == pytest.approx(
        {name: weights[name] * value for name, value in expected.items()}, rel=1e-5
    )
    critic = losses.DiscriminatorLoss(nn.Identity(), nn.Identity())(Tensor(output), Tensor(target))
    assert float(critic["discriminator"]) == pytest.approx((softplus(-target) + softplus(output)).mean())


def test_the_census_term_compares_each_pixel_with_its_neighbours():
    def signs(image):
        grey = image.mean(1)
        gaps = sliding_window_view(grey, (7, 7), (1, 2)) - grey[:, 3:-3, 3:-3, None, None]
        return gaps / np.sqrt(0.81 + gaps**2)

    output, target = noise(2, 3, 9, 10), noise(2, 3, 9, 10, seed=1)
    gaps = (signs(output) - signs(target)) ** 2
    expected = (gaps / (0.1 + gaps)).mean() * 3 * 4 / 90
    assert run(losses.Census(), output, target) == pytest.approx(expected, rel=1e-5)


class TwoStages(nn.Cell):
    def construct(self, x):
        return x, x * x


def test_the_perceptual_term_compares_normalised_features_of_grey_images_too():
    output, target = noise(2, 1, 4, 4), noise(2, 1, 4, 4, seed=1)
    mean, std = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.3, 0.4])
    a, b = ((x - mean[:, None, None]) / std[:, None, None] for x in (output, target))
    expected = (np.abs(a - b).mean() + np.abs(a * a - b * b).mean()) / 2
    assert run(losses.Perceptual(TwoStages(), mean, std), output, target) == pytest.approx(expected, rel=1e-5)
