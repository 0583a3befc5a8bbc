"""Chains: each way to convolve, dense layers, BatchNorm, shortcuts and activations, with their gradients."""

import copy
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from stepcell.kernels.layouts import Norm, Product
from stepcell.kernels.selftest.trial import TOLERANCE, Array, Trial
from stepcell.kernels.stages import Chain, Stage, Window

KINK = 2e-5
"""Nearer than this to 0, rounding decides on which side of an activation a value falls, and so its gradient."""
BFLOAT16_TOLERANCE = 0.15


def padded(size: int, stride: int = 1, dilation: int = 1) -> Window:
    return Window((size, size), (stride, stride), (dilation, dilation), (size // 2 * dilation,) * 4)


def taps(window: Window, height: int, width: int) -> Iterator[tuple[int, int, tuple[slice, ...]]]:
    """Each tap of a window, and where in a padded tensor it lies for the pixels of an output of this size."""
    (stride_h, stride_w), (dilation_h, dilation_w) = window.stride, window.dilation
    for i, j in np.ndindex(window.size):
        rows = slice(i * dilation_h, i * dilation_h + (height - 1) * stride_h + 1, stride_h)
        columns = slice(j * dilation_w, j * dilation_w + (width - 1) * stride_w + 1, stride_w)
        yield i, j, (slice(None), slice(None), rows, columns)


def framed(x: Array, window: Window, value: float = 0.0) -> Array:
    margin = window.leading_padding[0]
    frame = np.full((*x.shape[:2], x.shape[2] + 2 * margin, x.shape[3] + 2 * margin), value)
    frame[:, :, margin : margin + x.shape[2], margin : margin + x.shape[3]] = x
    return frame


def convolved(x: Array, w: Array, window: Window) -> Array:
    frame, places = framed(x, window), taps(window, *window.output_size(x.shape))
    patches = np.stack([frame[at] for _, _, at in places], 2)  # (n, c, taps, h, w)
    n, c, _, *sides = patches.shape
    if w.shape[1] != c:
        return np.einsum("ncthw,ct->nchw", patches, w.reshape(c, -1))
    return (w.reshape(len(w), -1) @ patches.reshape(n, -1, sides[0] * sides[1])).reshape(n, -1, *sides)


def transposed(x: Array, w: Array, window: Window) -> Array:
    (height, width), margin = window.output_size(x.shape, True), window.leading_padding[0]
    frame = np.zeros((len(x), w.shape[1], height + 2 * margin, width + 2 * margin))
    for i, j, at in taps(window, *x.shape[2:]):
        frame[at] += np.tensordot(w[:, :, i, j], x, (0, 1)).swapaxes(0, 1)
    return frame[:, :, margin : margin + height, margin : margin + width]


class _Reference:
    """A chain in NumPy. A call also leaves the new running statistics, and how near a kink was."""

    def __init__(self, stages: Sequence[Stage], state: Sequence[Array]) -> None:
        self.stages, self.before = stages, [array.astype(float) for array in state]
        self.after: list[Array] = []
        self.nearest = np.inf

    def __call__(self, x: Array, *tensors: Array) -> Array:
        values, weights, self.after, self.nearest = [x], iter(tensors), [], np.inf
        for stage in self.stages:
            z = values[stage.source]
            if stage.product == Product.DENSE:
                z = z @ next(weights).T + (next(weights) if stage.biased else 0)
            elif stage.product:
                z = (transposed if stage.product == Product.TRANSPOSED else convolved)(
                    z, next(weights), stage.window
                )
                z = z + (next(weights)[:, None, None] if stage.biased else 0)
            if stage.norm:
                z = self._normalised(stage, z) * next(weights)[:, None, None] + next(weights)[:, None, None]
            if stage.skip is not None:
                z = z + values[stage.skip]
            if stage.learned_slopes or stage.slope != 1:
                self.nearest = min(self.nearest, np.abs(z).min())
                slope = next(weights)[:, None, None] if stage.learned_slopes else stage.slope
                z = np.where(z > 0, z, z * slope)
            values.append(z)
        return values[-1]

    def _normalised(self, stage: Stage, z: Array) -> Array:
        mean, variance = running = self.before[len(self.after) : len(self.after) + 2]
        if stage.norm == Norm.LIVE:
            mean, variance, count = z.mean((0, 2, 3)), z.var((0, 2, 3)), z.size // z.shape[1]
            batch = mean, variance * count / max(count - 1, 1)
            running = [old + stage.momentum * (new - old) for old, new in zip(running, batch, strict=True)]
        self.after += running
        return (z - mean[:, None, None]) / np.sqrt(variance + stage.epsilon)[:, None, None]


def _weights(trial: Trial, stage: Stage, depthwise: bool) -> Iterator[Array]:
    (inputs, outputs), size = stage.channels, () if stage.product == Product.DENSE else stage.window.size
    if stage.product:
        shape = (
            (inputs, outputs)
            if stage.product == Product.TRANSPOSED
            else (outputs, 1 if depthwise else inputs)
        )
        yield trial.noise(*shape, *size, spread=np.prod([shape[1], *size]) ** -0.5)
    if stage.biased:
        yield trial.noise(outputs)
    if stage.norm:
        yield from (trial.noise(stage.features), trial.noise(stage.features))
    if stage.learned_slopes:
        yield trial.noise(stage.learned_slopes)


def _check(trial: Trial, stages: Sequence[Stage], depthwise: bool = False) -> None:
    """The output in training and out of it, the running statistics, and all gradients."""
    tolerance = BFLOAT16_TOLERANCE if stages[0].bfloat16 else TOLERANCE
    state = [np.abs(trial.noise(stage.features)) + 0.5 for stage in stages if stage.norm for _ in range(2)]
    reference = _Reference(stages, state)
    while True:
        x = trial.noise(*trial.shape)
        weights = [array for stage in stages for array in _weights(trial, stage, depthwise)]
        expected = reference(*[array.astype(float) for array in (x, *weights)])
        if reference.nearest > KINK:
            break
    is_live, dy = any(stage.norm == Norm.LIVE for stage in stages), trial.noise(*expected.shape)
    saved_grads: list[Array] = []
    for saves in (True,) if is_live else (True, False):
        chain = Chain(tuple(stages), saves, False)
        shapes, given = chain.shapes(x.shape), [x, chain.table(x.shape), *weights, *(state or [[0]])]
        y, saved = trial.call("RunChain", given, expected.shape, [chain.saved_size(shapes)])
        trial.expect(y, expected, tolerance)
        if saves:
            for found, statistic in zip(state, reference.after, strict=True):
                trial.expect(found, statistic)
        given, first = [*given, y, saved, dy], shapes[0] if chain.defers_input_grad else x.shape
        grads = trial.call("ChainGrad", given, first, *[weight.shape for weight in weights])
        trial.expect(trial.call("ChainInputGrad", given, first)[0], grads[0])
        if chain.defers_input_grad:
            [grads[0]] = trial.call(
                "ConvolveGrad", [grads[0], weights[0], x, stages[0].window.conv_settings], x.shape
            )
        if saves:
            trial.expect_gradients(saved_grads := grads, reference, [x, *weights], dy, tolerance)
        for found, same in zip(grads, saved_grads, strict=True):
            trial.expect(found, same, tolerance)


def _convolution(trial: Trial, window: Window, source: int = 0) -> Stage:
    return Stage(source, Product.CONVOLUTION, window, (trial.shape[1], trial.outputs))


def products(trial: Trial) -> None:
    """Winograd's, the pointwise, the direct, the transposed and the dense method, in both precisions."""
    stages = [_convolution(trial, window) for window in (padded(3), padded(1), padded(1, 2), padded(3, 2, 2))]
    stages.append(stages[0]._replace(product=Product.TRANSPOSED, window=padded(3, 2)))
    stages.append(Stage(0, Product.DENSE, channels=(trial.shape[3], trial.outputs)))
    for stage, bfloat16 in itertools.product(stages, (False, True)):
        _check(trial, [stage._replace(biased=True, bfloat16=bfloat16, slope=1 if bfloat16 else 0.2)])


def image_groups(trial: Trial) -> None:
    """A batch so large that the direct method takes it in groups, which one thread does soonest."""
    if trial.threads == 1:
        large = copy.copy(trial)
        large.shape, large.outputs = (5, 2, 240, 240), 2
        _check(large, [_convolution(large, padded(2, 2))._replace(biased=True)])


def depthwise(trial: Trial) -> None:
    count = trial.shape[1]
    for stride in (1, 2):
        stage = Stage(0, Product.CONVOLUTION, padded(3, stride), (count, count), learned_slopes=count)
        _check(trial, [stage], depthwise=True)


def norms(trial: Trial) -> None:
    """BatchNorm before each method that applies it as it reads, and in a residual block."""
    count = trial.shape[1]
    live = Stage(0, norm=Norm.LIVE, features=count, epsilon=0.1, momentum=0.1, slope=0)
    for window in (padded(3), padded(1), padded(2, 2)):
        _check(trial, [live, _convolution(trial, window, 1)])
    for norm, size in ((Norm.FROZEN, 3), (Norm.LIVE, 1)):
        layer = live._replace(
            product=Product.CONVOLUTION, window=padded(size), channels=(count, count), norm=norm
        )
        _check(trial, [layer._replace(biased=True), layer._replace(source=1, skip=0)])


def branches(trial: Trial) -> None:
    """A norm's output that two later stages read, and that the backward pass recomputes."""
    count = trial.shape[1]
    norm = Stage(0, norm=Norm.FROZEN, features=count, epsilon=0.1)
    layer = Stage(1, Product.CONVOLUTION, padded(1), (count, count), skip=1)
    _check(trial, [norm, layer, norm._replace(source=2, skip=1)])


def infinities(trial: Trial) -> None:
    """ReLU makes -inf 0 and passes NaN on, and below 0 it stops any gradient."""
    x = trial.rng.choice([-np.inf, -1, 2, np.inf, np.nan], trial.shape)
    chain = Chain((Stage(0, slope=0),), True, False)
    given = [x, chain.table(x.shape), [0], [0]]
    y, saved = trial.call("RunChain", given, x.shape, [chain.saved_size([x.shape])])
    trial.expect(y, np.maximum(x, 0))
    [dx] = trial.call("ChainInputGrad", [*given, y, saved, np.full(x.shape, np.inf)], x.shape)
    trial.expect(dx, np.where(x > 0, np.inf, 0))


CHECKS = products, image_groups, depthwise, norms, branches, infinities
