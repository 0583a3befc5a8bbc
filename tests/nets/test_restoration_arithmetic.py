"""Each restoration network computes what its paper describes."""

from functools import partial

import numpy as np
import pytest
from numpy_layers import (
    assert_computes,
    average_pool,
    bilinear,
    join,
    leaky_relu,
    nearest,
    noise,
    per_channel,
    pixel_shuffle,
    relu,
    seeded,
    warp,
)

from stepcell.nets.restoration.discriminator import PatchDiscriminator
from stepcell.nets.restoration.dncnn import DnCNN
from stepcell.nets.restoration.fsrcnn import FSRCNN
from stepcell.nets.restoration.nafnet import NAFNet
from stepcell.nets.restoration.parts import Inpainter
from stepcell.nets.restoration.rrdb import RRDB
from stepcell.nets.video.basicvsr import BasicVSR
from stepcell.nets.video.spynet import SPyNet

STEPS = {1: [], 2: [2], 3: [3], 4: [2, 2]}


def bicubic(x, scale):
    """MATLAB's enlargement, whose borders mirror."""

    def matrix(length):
        gap = abs((np.arange(length * scale)[:, None] + 0.5) / scale - 0.5 - np.arange(-2, length + 2))
        near, far = 1.5 * gap**3 - 2.5 * gap**2 + 1, -0.5 * gap**3 + 2.5 * gap**2 - 4 * gap + 2
        return np.where(gap <= 1, near, far * (gap < 2)) @ np.pad(
            np.eye(length), [(2, 2), (0, 0)], "symmetric"
        )

    return matrix(x.shape[-2]) @ x @ matrix(x.shape[-1]).T


def as_correction(reference, scale):
    """The `residual` form of a network."""
    return lambda w, x: bicubic(x, scale) + reference(w, x - 0.5)


def dncnn(w, noisy, batch_norm):
    x = relu(w["noise.0.0"].conv(noisy))
    for i in (1, 2):
        x = w["noise", i, 0].conv(x)
        x = relu(w["noise", i, 1].batch_norm(x, eps=1e-4) if batch_norm else x)
    return noisy - w["noise.3"].conv(x)


@pytest.mark.parametrize(
    ("channels", "batch_norm", "first_bias", "training"),
    [(1, True, False, False), (3, True, True, True), (1, False, False, False)],
)
def test_dncnn(channels, batch_norm, first_bias, training):
    network, reference = DnCNN(channels, 4, 6, batch_norm, first_bias), partial(dncnn, batch_norm=batch_norm)
    assert_computes(network, reference, seeded(network), noise(2, channels, 7, 9), training=training)


def fsrcnn(w, x, scale):
    for layer in range(5):  # features, shrinking, two of mapping, expanding
        x = w["body", 2 * layer + 1].prelu(w["body", 2 * layer].conv(x))
    return w["enlarge"].conv_transpose(x, scale, 8 if scale == 8 else 4, scale - 1)


@pytest.mark.parametrize(("scale", "residual"), [(2, False), (3, True), (4, False), (8, True)])
def test_fsrcnn(scale, residual):
    network, plain = FSRCNN(1, 1, scale, 6, 2, residual), partial(fsrcnn, scale=scale)
    reference = as_correction(plain, scale) if residual else plain
    assert_computes(network, reference, seeded(network), noise(2, 1, 5, 6))


def dense_block(w, x):
    seen = [x]
    for i in range(4):
        seen.append(leaky_relu(w["grow", i, 0].conv(join(*seen)), 0.2))
    return x + 0.2 * w["merge"].conv(join(*seen))


def rrdb(w, x, scale):
    x = first = w["stem"].conv(x)
    for block in range(2):
        y = x
        for i in range(3):
            y = dense_block(w["body", block, "body", i], y)
        x = x + 0.2 * y
    x = first + w["body.2"].conv(x)
    for i, step in enumerate(STEPS[scale]):
        x = leaky_relu(w["head", 3 * i + 1].conv(nearest(x, step * np.array(x.shape[2:]))), 0.2)
    end = 3 * len(STEPS[scale])
    return w["head", end + 2].conv(leaky_relu(w["head", end].conv(x), 0.2))


@pytest.mark.parametrize(("scale", "residual"), [(4, False), (3, True)])
def test_rrdb(scale, residual):
    network, plain = RRDB(3, 3, scale, 4, 2, residual), partial(rrdb, scale=scale)
    reference = as_correction(plain, scale) if residual else plain
    assert_computes(network, reference, seeded(network), noise(2, 3, 5, 6))


def naf_block(w, x):
    def normalised(w, x):
        return w.affine((x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6))

    def gate(x):
        return np.multiply(*np.split(x, 2, 1))

    a, b = w["spatial"], w["pointwise"]
    y = gate(a[2].conv(a[1].conv(normalised(a[0], x))))
    y = y * a["4.weigh"].conv(y.mean((2, 3), keepdims=True))
    x = x + w.get("beta") * a[5].conv(y)
    return x + w.get("gamma") * b[3].conv(gate(b[1].conv(normalised(b[0], x))))


def nafnet(w, image, scale=1):
    """Two levels, whose encoders have one block and two."""
    height, width = image.shape[2:]
    x, skips = w["stem"].conv(np.pad(image, [(0, 0), (0, 0), (0, -height % 4), (0, -width % 4)])), []
    for level, blocks in (("body", 1), ("body.inner", 2)):
        for i in range(blocks):
            x = naf_block(w[level, "encode", i], x)
        skips.append(x)
        x = w[level, "down"].conv(x, 2, padding=0)
    x = naf_block(w["body.inner.inner.0"], x)
    for level in ("body.inner", "body"):
        x = naf_block(w[level, "decode.0"], pixel_shuffle(w[level, "up.0"].conv(x), 2) + skips.pop())
    return pixel_shuffle(w["head"].conv(x)[..., :height, :width], scale) + bicubic(image[:, :3], scale)


@pytest.mark.parametrize(("scale", "size"), [(1, (8, 12)), (2, (7, 9))])
def test_nafnet(scale, size):
    network = NAFNet(3, 3, scale, 4, 2, 2)
    assert_computes(network, partial(nafnet, scale=scale), seeded(network), noise(2, 3, *size))


def test_inpainter():
    def reference(w, x):
        image, holes = x[:, :3], x[:, 3:]
        return np.where(holes, nafnet(w["body"], join(np.where(holes, 0.5, image), holes)), image)

    network = Inpainter(NAFNet(4, 3, 1, 4, 2, 2))
    assert_computes(network, reference, seeded(network), join(noise(2, 3, 8, 12), noise(2, 1, 8, 12) > 0.6))


def spynet(w, reference, neighbour, levels):
    size, multiple = np.array(reference.shape[2:]), 2 ** (levels - 1)
    rounded = -(-size // multiple) * multiple
    colour = reference.shape[1] == 3
    mean, std = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]) if colour else (0.45, 0.226)
    frames = [
        (bilinear(x, rounded) - per_channel(mean, x)) / per_channel(std, x) for x in (reference, neighbour)
    ]
    flow = np.zeros((len(reference), 2, *rounded // multiple))
    for level in range(levels):
        here, there = (average_pool(x, multiple >> level) for x in frames)
        if level:
            flow = 2 * bilinear(flow, here.shape[2:], align_corners=True)
        x = join(here, warp(there, flow, clamp=True), flow)
        for i in range(4):
            x = relu(w["refiners", level, 2 * i].conv(x))
        flow = flow + w["refiners", level, 8].conv(x)
    return bilinear(flow, size) * per_channel((size / rounded)[::-1], flow)


@pytest.mark.parametrize(("channels", "size"), [(3, (10, 13)), (1, (8, 12))])
def test_spynet(channels, size):
    network, frames = SPyNet(channels, 4, 3), noise(2, 2, channels, *size)
    assert_computes(network, partial(spynet, levels=3), seeded(network), *frames)


def basicvsr(w, clips, scale, residual):
    frames, states = list(clips.swapaxes(0, 1)), {}
    for direction, times in (("backwards", (2, 1, 0)), ("forwards", (0, 1, 2))):
        state, body = np.zeros((len(clips), 4, *clips.shape[3:])), w[direction, "body"]
        for last, t in zip((None, *times), times, strict=False):
            if last is not None:
                state = warp(state, spynet(w["flow"], frames[t], frames[last], 2))
            state = leaky_relu(body[0].conv(join(frames[t] - 0.5 * residual, state)), 0.1)
            for i in (2, 3):
                state = state + body[i, "body.2"].conv(relu(body[i, "body.0"].conv(state)))
            states[direction, t] = state
    outputs, end = [], 2 + 3 * len(STEPS[scale])
    for t, frame in enumerate(frames):
        x = leaky_relu(w["head.0"].conv(join(states["backwards", t], states["forwards", t])), 0.1)
        for i, step in enumerate(STEPS[scale]):
            x = leaky_relu(pixel_shuffle(w["head", 2 + 3 * i].conv(x), step), 0.1)
        x = w["head", end + 2].conv(leaky_relu(w["head", end].conv(x), 0.1))
        outputs.append(x + (bicubic(frame, scale) if residual else bilinear(frame, x.shape[2:])))
    return np.stack(outputs, 1)


@pytest.mark.parametrize(("scale", "residual", "training"), [(4, False, False), (3, True, True)])
def test_basicvsr(scale, residual, training):
    network = BasicVSR(3, 3, scale, 4, 2, 2, 4, residual)
    reference = partial(basicvsr, scale=scale, residual=residual)
    assert_computes(network, reference, seeded(network), noise(2, 3, 3, 6, 7), training=training)


def test_discriminator():
    def reference(w, x):
        x = 2 * x - 1
        for i in (0, 2, 4):
            x = leaky_relu(w["body", i].conv(x, 2, padding=1), 0.2)
        return w["body.6"].conv(x)

    network = PatchDiscriminator(3, 4)
    assert_computes(network, reference, seeded(network), noise(2, 3, 16, 24))
