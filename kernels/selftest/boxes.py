"""Faster R-CNN's kernels: proposals, box sampling and RoIAlign."""

import numpy as np

from stepcell.kernels.selftest.trial import Array, Trial

SIDE = 60.0  # of the canvas


def _boxes(trial: Trial, *shape: int) -> Array:
    return np.sort(trial.rng.random((*shape, 2, 2), np.float32) * SIDE, -2).reshape(*shape, 4)


def _area(boxes: Array) -> Array:
    return (boxes[..., 2:] - boxes[..., :2]).prod(-1)


def _shared(first: Array, second: Array) -> Array:
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    return sides.clip(0).prod(2)


def _iou(first: Array, second: Array) -> Array:
    shared = _shared(first, second)
    return shared / (_area(first)[:, None] + _area(second) - shared + 1e-10)


def proposals(trial: Trial) -> None:
    """Two levels, of `size` anchors each."""
    n, size, count = trial.shape[0], trial.shape[1] + 1, trial.outputs
    logits, deltas = trial.noise(n, 2 * size), trial.noise(n, 2 * size, 4, spread=0.3)
    anchors, tie_break = _boxes(trial, 2 * size), trial.noise(2 * size, spread=0.1)
    sides = anchors[:, 2:] - anchors[:, :2]
    centres = anchors[:, :2] + sides * (0.5 + deltas[..., :2])
    halves = np.exp(np.minimum(deltas[..., 2:], 0.4)) * sides / 2
    decoded = np.concatenate([centres - halves, centres + halves], 2).clip(0, SIDE)
    expected = np.zeros((n, count, 5))
    for boxes, scores, slots in zip(decoded, logits - tie_break, expected, strict=True):
        kept = []
        for start in (0, size):
            best = start + np.argsort(-scores[start : start + size])[: size - 1]
            while len(best):
                kept.append(best[0])
                best = best[1:][_iou(boxes[best[:1]], boxes[best[1:]])[0] <= 0.4]
        kept = [i for i in kept if (boxes[i, 2:] - boxes[i, :2]).min() > 2]
        for slot, i in zip(slots, sorted(kept, key=scores.__getitem__, reverse=True), strict=False):
            slot[:] = *boxes[i], 1
    settings = [count, 0.4, 0.4, 0, size, size - 1, size, size, size - 1]
    [found] = trial.call(
        "Propose", [logits, deltas, anchors, tie_break, [SIDE] * 4, [2], settings], expected.shape
    )
    trial.expect(found, expected)


def sampling(trial: Trial) -> None:
    n, total = trial.shape[:2]
    count, positives = min(total, trial.outputs), -(-trial.outputs // 4)
    given = [
        _boxes(trial, n, total),
        trial.rng.random((n, total), np.float32),
        _boxes(trial, n, 3),
        _boxes(trial, n, 2),
    ]
    expected = []
    for candidates, draws, truth, crowds in zip(*given, strict=True):
        table = _iou(candidates, truth)
        positive = (table.max(1) >= 0.3) | (table >= table.max(0).clip(0.1)).any(1)
        negative = (
            ~positive & (table.max(1) < 0.2) & (_shared(candidates, crowds).max(1) <= 0.5 * _area(candidates))
        )
        priority = negative * draws
        priority[[i for i in np.argsort(-draws) if positive[i]][:positives]] = 2
        drawn = np.argsort(-priority, kind="stable")[:count]
        expected.append([drawn, table.argmax(1)[drawn], priority[drawn] > 0, priority[drawn] > 1])
    [found] = trial.call("SampleBoxes", [*given, [count, positives, 0.3, 0.2, 0.1, 0.5]], (4, n, count))
    trial.expect(found.swapaxes(0, 1), expected, 0)


def roi_align(trial: Trial) -> None:
    """Two levels of one size, at the scales 1/4 and 1/8; 3 x 3 bins of 2 x 2 samples."""
    (n, c, h, w), finest = trial.shape, 12.0
    boxes, table = _boxes(trial, n, 5), [[1 / 4, h, w, 0], [1 / 8, h, w, h * w]]
    levels = (_area(boxes) >= (2 * finest) ** 2).astype(int)
    scaled = boxes / (4.0 * 2**levels)[..., None]
    for aligned in (False, True):
        sides = scaled[..., 2:] - scaled[..., :2]
        starts, sides = (scaled[..., :2] - 0.5, sides) if aligned else (scaled[..., :2], sides.clip(1))
        positions = starts[..., None] + sides[..., None] * (np.arange(6) + 0.5) / 6
        # Each bin's weights for the pixels along an axis.
        across, down = (
            (1 - np.abs(positions[:, :, axis, :, None].clip(0, size - 1) - np.arange(size)))
            .clip(0)
            .reshape(n, -1, 1, 3, 2, size)
            .mean(4)
            for axis, size in enumerate((w, h))
        )

        def pooled(pixels: Array, down: Array = down, across: Array = across) -> Array:
            maps = pixels.reshape(n, c, 2, h, w)[np.arange(n)[:, None], :, levels]
            return np.moveaxis(down @ maps @ across.swapaxes(3, 4), 2, 4).reshape(-1, 9 * c)

        constants = [boxes, table, [3, 2, finest**-2, aligned]]
        trial.differentiable("RoIAlign", pooled, [trial.noise(n, c, 2 * h * w)], constants)


CHECKS = proposals, sampling, roi_align
