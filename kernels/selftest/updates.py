"""The optimizers, as PyTorch's documentation defines them, and the other kernels that touch every tensor."""

import numpy as np

from stepcell.kernels.layouts import WeightSettings
from stepcell.kernels.selftest.trial import Array, Trial

FACTOR, RATES = 0.5, (0.1, 0.3)
TABLE = tuple(WeightSettings(group=group, decay=decay) for group, decay in ((0, 0.4), (1, 0.0), (1, 0.2)))


def _tensors(trial: Trial) -> list[Array]:
    return [trial.noise(*trial.shape), trial.noise(trial.shape[1]), trial.noise(trial.outputs)]


def momentum(trial: Trial) -> None:
    grads, weights, velocities = (_tensors(trial) for _ in range(3))
    expected = []
    for row, grad, weight, velocity in zip(TABLE, grads, weights, velocities, strict=True):
        speed = 0.9 * velocity + FACTOR * grad + row.decay * weight
        expected.append((weight - RATES[row.group] * speed, speed))
    trial.call("Momentum", [TABLE, FACTOR, RATES, 0.9, *grads, *weights, *velocities], [1])
    for found, exact in zip(zip(weights, velocities, strict=True), expected, strict=True):
        trial.expect(found, exact)


def adam(trial: Trial) -> None:
    """The third update, with the decay in the gradient and apart from it."""
    for decoupled in (False, True):
        grads, weights, firsts, seconds = (_tensors(trial) for _ in range(4))
        seconds, expected = [np.abs(second) for second in seconds], []
        for row, grad, weight, first, second in zip(TABLE, grads, weights, firsts, seconds, strict=True):
            slope = FACTOR * grad + (0 if decoupled else row.decay * weight)
            mean, square = 0.8 * first + 0.2 * slope, 0.9 * second + 0.1 * slope**2
            step = mean / (1 - 0.8**3) / (np.sqrt(square / (1 - 0.9**3)) + 0.01)
            expected.append(
                (weight - RATES[row.group] * (step + (row.decay * weight if decoupled else 0)), mean, square)
            )
        scalars = 0.8, 0.9, 0.8**3, 0.9**3, 0.01 * (1 - 0.9**3) ** 0.5, decoupled
        trial.call("Adam", [TABLE, FACTOR, RATES, *scalars, *grads, *weights, *firsts, *seconds], [1])
        for found, exact in zip(zip(weights, firsts, seconds, strict=True), expected, strict=True):
            trial.expect(found, exact)


def packing(trial: Trial) -> None:
    tensors, others = _tensors(trial), _tensors(trial)
    [squares] = trial.call("Squares", tensors, [len(tensors)])
    trial.expect(squares / [np.square(tensor, dtype=float).sum() for tensor in tensors], 1)
    packed = np.concatenate(tensors, None)
    trial.expect(trial.call("Pack", tensors, packed.shape)[0], packed, 0)
    trial.call("Unpack", [packed, *others], [1])
    trial.expect(np.concatenate(others, None), packed, 0)


CHECKS = momentum, adam, packing
