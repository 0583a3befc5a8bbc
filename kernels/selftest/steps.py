"""The steps of a plan, with the operations that are merged into them."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from stepcell.kernels.layouts import Operation
from stepcell.kernels.planned.packing import Packer
from stepcell.kernels.planned.routine import Program
from stepcell.kernels.planned.steps import Builder, Joined
from stepcell.kernels.planned.views import View
from stepcell.kernels.selftest import blocks
from stepcell.kernels.selftest.chains import convolved, padded, transposed
from stepcell.kernels.selftest.trial import TOLERANCE, Array, Trial

_BFLOAT16_TOLERANCE = 0.05
_OPERATIONS: dict[Operation, Callable[..., Array]] = {
    Operation.SLOPE: lambda a, b: np.where(a > 0, a, a * b),
    Operation.GELU: blocks.exact_gelu,
    Operation.SIGMOID: lambda a: 1 / (1 + np.exp(-a)),
    Operation.RELU6: lambda a: a.clip(0, 6),
    Operation.HARD_SIGMOID: lambda a: (a / 6 + 0.5).clip(0, 1),
    Operation.HARD_SWISH: lambda a: a * (a / 6 + 0.5).clip(0, 1),
    Operation.SUBTRACT: np.subtract,
    Operation.DIVIDE: np.divide,
}


def _expect(
    trial: Trial, build: Callable[..., View], inputs: Sequence[Array], expected: Array, bfloat16: bool = False
) -> None:
    """`build(builder, *pictures)` against `expected`. The arrays are (N, C, H, W)."""
    trial.library.set_threads(trial.threads)
    builder, views = Builder(Packer(trial.library, bfloat16)), [View.new(x.shape) for x in inputs]
    result = build(builder, *(builder.dense_rows(view.transposed((0, 2, 3, 1))) for view in views))
    trial.kernel = "A planned step"
    program = Program(builder, views, [builder.row_major(result.transposed((0, 3, 1, 2)))], trial.threads)
    [found] = program(inputs, lambda size: np.full(size, np.nan, np.float32))
    trial.expect(found, expected, _BFLOAT16_TOLERANCE if bfloat16 else TOLERANCE)


def convolutions(trial: Trial) -> None:
    """Each kind, as a stage of a residual block, and on joined and gated pictures."""
    (n, c, _, _), x = trial.shape, trial.noise(*trial.shape)
    forms = [
        (padded(1), c),
        (padded(3), c),
        (padded(3, 2), c),
        (padded(3), 1),
        (padded(3, 2), 1),
        (padded(5, 1, 2), 1),
    ]
    for number, (window, inputs) in enumerate(forms):
        w = trial.noise(trial.outputs if inputs == c else c, inputs, *window.size, spread=inputs**-0.5)
        z, (scale, slope) = convolved(x, w, window), trial.noise(2, len(w))
        skip = trial.noise(*z.shape)

        def stage(
            b: Builder, x: View, *skip: View, w: Array = w, number: int = number, **rest: Array
        ) -> View:
            y = b.map(
                Operation.MULTIPLY, b.convolve(Joined([x]), w, forms[number][0]), View.constant(rest["scale"])
            )
            return b.map(
                Operation.SLOPE, b.map(Operation.ADD, y, *skip) if skip else y, View.constant(rest["slope"])
            )

        for skips in [], [skip]:
            expected = _OPERATIONS[Operation.SLOPE](
                z * scale[:, None, None] + sum(skips), slope[:, None, None]
            )
            _expect(
                trial,
                partial(stage, scale=scale, slope=slope),
                [x, *skips],
                expected,
                number < 2 and not skips,
            )
    w, gate, window = (
        trial.noise(trial.outputs, 2 * c, 3, 3, spread=0.1),
        trial.noise(n, 2 * c, 1, 1),
        padded(3, 2),
    )
    both = np.hstack([x, x])
    _expect(
        trial,
        lambda b, x, g: b.convolve(Joined([x, x], g), w, window),
        [x, gate],
        convolved(both * gate, w, window),
    )
    _expect(trial, lambda b, x: b.convolve(Joined([x, x]), w, padded(3)), [x], convolved(both, w, padded(3)))
    w = trial.noise(c, trial.outputs, 3, 3, spread=0.1)
    _expect(
        trial, lambda b, x: b.deconvolve(Joined([x]), w.swapaxes(0, 1), window), [x], transposed(x, w, window)
    )


def maps(trial: Trial) -> None:
    x, other = trial.noise(*trial.shape, spread=3), 1 + trial.noise(trial.shape[0], 1, *trial.shape[2:]) ** 2
    for operation, function in _OPERATIONS.items():
        inputs = [x, other] if operation in (Operation.SLOPE, Operation.SUBTRACT, Operation.DIVIDE) else [x]
        _expect(trial, partial(_mapped, operation), inputs, function(*inputs))


def _mapped(operation: Operation, builder: Builder, *operands: View) -> View:
    return builder.map(operation, *operands)


def summaries(trial: Trial) -> None:
    x, (_, _, height, width) = trial.noise(*trial.shape), trial.shape
    _expect(trial, lambda b, x: b.max_pool(x, padded(3, 2)), [x], blocks.pooled(x, padded(3, 2)))
    _expect(trial, lambda b, x: b.moments(Joined([x]), 1, 0.1), [x], blocks.contrast(x))
    _expect(trial, lambda b, x: b.normalise(x, 0.1), [x], blocks.normalised(x, 1, 0.1))
    rows, columns = (np.arange(side - 1, dtype=np.float32) + 0.5 for side in (height, width))
    between = (x[..., 1:, 1:] + x[..., 1:, :-1] + x[..., :-1, 1:] + x[..., :-1, :-1]) / 4
    _expect(trial, lambda b, x: b.resize(x, rows, columns), [x], between)


def rounded_attention(trial: Trial) -> None:
    """Tokens are a picture of one row. Its two heads are deep enough for bfloat16."""
    n, width = trial.shape[0], 2 * 70
    inputs = [trial.noise(n, tokens, width) for tokens in (trial.outputs, trial.shape[3], trial.shape[3])]
    pictures = [
        x.swapaxes(1, 2)[:, :, None].copy() for x in (*inputs, blocks.attended(2, 0, *inputs, np.zeros(1)))
    ]

    def attend(b: Builder, *rows: View) -> View:
        tokens = [b.reshaped(x, (n, x.shape[2], width)) for x in rows]
        return b.reshaped(b.attend(tokens, None, None, heads=2, scale=0.2), rows[0].shape)

    _expect(trial, attend, pictures[:3], pictures[3], bfloat16=True)


CHECKS = convolutions, maps, summaries, rounded_attention
