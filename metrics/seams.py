"""Joining what was found in overlapping tiles into one answer for their image."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stepcell.metrics.boxes import Detections, Floats
from stepcell.metrics.overlap import iou

SAME_OBJECT_IOU = 0.5  # the IoU, within the part that two tiles share, from which their boxes are one object
MARGIN = 0.01  # a box that comes within this share of the tile of a seam may be cut by it


def merge(found: Sequence[Detections], windows: NDArray[np.int64]) -> Detections:
    """An image's detections from those of its tiles. `found[i]` is in the pixels of the tile `windows[i]`.

    Two tiles see the same object where their boxes agree inside the part that both cover. An object that some
    tile sees whole takes that box; one that every tile cuts takes the box around its pieces.
    """
    tiles = np.repeat(np.arange(len(found)), [len(part.scores) for part in found])
    frames, extent = windows[tiles], windows[:, 2:].max(0)
    boxes = np.concatenate([part.boxes for part in found]) + np.tile(frames[:, :2], 2)
    labels, scores = (
        np.concatenate([getattr(part, name) for part in found]) for name in ("labels", "scores")
    )
    is_seam = frames != np.concatenate([[0, 0], extent])
    is_scene_cut = (
        is_seam & (np.abs(boxes - frames) <= MARGIN * (windows[0, 2:] - windows[0, :2]).max())
    ).any(1)

    groups = _groups(_links(boxes, labels, scores, tiles, windows), tiles)
    best = np.array([group[scores[group].argmax()] for group in groups], np.int64)
    merged = np.zeros((len(groups), 4))
    for row, group in enumerate(groups):
        whole = group[~is_scene_cut[group]]
        around = np.concatenate([boxes[group, :2].min(0), boxes[group, 2:].max(0)])
        merged[row] = boxes[whole[scores[whole].argmax()]] if len(whole) else around
    order = np.argsort(-scores[best], kind="stable")
    return Detections(merged[order], labels[best][order], scores[best][order])


def _links(
    boxes: Floats,
    labels: NDArray[np.int64],
    scores: Floats,
    tiles: NDArray[np.int64],
    windows: NDArray[np.int64],
) -> list[tuple[int, int]]:
    """Pairs of boxes that may be one object, the surest first."""
    starts = np.searchsorted(tiles, np.arange(len(windows) + 1))
    links: list[tuple[float, int, int]] = []
    for first, second in zip(*np.nonzero(np.triu(iou(windows, windows), 1)), strict=True):
        ours, theirs = (np.arange(starts[tile], starts[tile + 1]) for tile in (first, second))
        both = windows[[first, second]]
        low, high = np.tile(both[:, :2].max(0), 2), np.tile(both[:, 2:].min(0), 2)
        table = iou(boxes[ours].clip(low, high), boxes[theirs].clip(low, high))
        rows, columns = np.nonzero((table >= SAME_OBJECT_IOU) & (labels[ours, None] == labels[theirs]))
        confidence = table[rows, columns] * scores[ours[rows]] * scores[theirs[columns]]
        links += zip(confidence.tolist(), ours[rows].tolist(), theirs[columns].tolist(), strict=True)
    return [(first, second) for _, first, second in sorted(links, reverse=True)]


def _groups(links: Sequence[tuple[int, int]], tiles: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """Linked boxes, never two of one tile: what a tile told apart stays apart."""
    groups = [{tile: box} for box, tile in enumerate(tiles.tolist())]
    for first, second in links:
        ours, theirs = groups[first], groups[second]
        if ours.keys().isdisjoint(theirs):
            ours |= theirs
            for box in theirs.values():
                groups[box] = ours
    return [np.array(list(group.values())) for group in {id(group): group for group in groups}.values()]
