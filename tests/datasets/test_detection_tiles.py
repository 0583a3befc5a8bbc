"""Cutting large images into tiles, and joining what is found in them."""

from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from stepcell.datasets.detection.tiles import clip_to_tile, training_tiles, windows
from stepcell.datasets.labels.annotations import collect
from stepcell.metrics.boxes import Detections
from stepcell.metrics.overlap import iou
from stepcell.metrics.seams import merge


@given(st.integers(1, 700), st.integers(1, 700), st.integers(32, 300))
def test_tiles_cover_the_image_and_overlap(width, height, tile):
    found, covered = windows(width, height, tile), np.zeros((height, width), bool)
    for left, top, right, bottom in found:
        covered[top:bottom, left:right] = True
    assert covered.all() and (found[:, 2:] - found[:, :2] == np.minimum((width, height), tile)).all()
    assert all(np.diff(np.unique(found[:, axis])).max(initial=0) <= 0.75 * tile + 1 for axis in (0, 1))


@given(st.integers(0, 10**6))
def test_objects_of_any_size_come_back_whole_and_once(seed):
    rng, boxes = np.random.default_rng(seed), np.zeros((0, 4))
    for side in (250, 150, 80, 60, *[30] * 10, *[8] * 30):
        size = side * rng.uniform(0.5, 1, 2)
        corner = rng.uniform(0, (500, 330) - size)
        if not iou(box := np.hstack([corner, corner + size])[None], boxes).any():
            boxes = np.vstack([boxes, box])
    tiles, found = windows(500, 330, 100), []
    for window in tiles:
        pieces, enough = clip_to_tile(boxes, window)
        found.append(Detections(pieces[enough], np.zeros(enough.sum(), int), rng.random(enough.sum())))
    merged = merge(found, tiles)
    assert len(merged.boxes) == len(boxes) and (np.diff(merged.scores) <= 0).all()
    assert iou(boxes, merged.boxes).max(1).min() > 0.99


def test_objects_that_a_tile_tells_apart_stay_apart():
    tiles, boxes = windows(175, 100, 100), np.array([[78.0, 10, 96, 50], [79, 14, 97, 54], [78, 10, 96, 50]])
    found = [
        Detections(boxes - [left, 0, left, 0], np.array([0, 0, 1]), np.array([0.9, 0.8, 0.7]))
        for left in (0, 75)
    ]
    np.testing.assert_array_equal(merge(found, tiles).boxes, boxes)
    assert not len(merge([part.above(1) for part in found], tiles).boxes)


def test_tiles_that_see_different_classes_in_one_place_see_two_objects():
    box = np.array([[78.0, 10, 96, 50]])
    found = [
        Detections(box - [left, 0, left, 0], np.array([label]), np.array([score]))
        for left, label, score in ((0, 0, 0.9), (75, 1, 0.8))
    ]
    merged = merge(found, windows(175, 100, 100))
    assert (merged.labels.tolist(), merged.boxes.tolist()) == ([0, 1], box.tolist() * 2)


def test_a_crowd_stays_one_in_its_tiles():
    labels = {"owners": [0, 0], "boxes": [[10, 10, 30, 30], [40, 40, 60, 60]], "labels": [0, 0]}
    found = collect(Path(), files=["a.png"], sizes=[(175, 100)], crowd=[False, True], classes="a", **labels)
    tiles = training_tiles(found, 100)
    assert tiles.boxes[tiles.crowd].tolist() == [[40, 40, 60, 60]]


def test_training_tiles_show_their_labels(tmp_path):
    boxes, pixels = (
        np.array([[10, 10, 30, 30], [95, 40, 115, 60], [150, 70, 180, 90]]),
        np.zeros((400, 400, 3), "u1"),
    )
    for label, (left, top, right, bottom) in enumerate(boxes):
        pixels[top:bottom, left:right] = label + 1
    Image.fromarray(pixels).save(tmp_path / "large.png")
    labels = {"owners": [0] * 3, "boxes": boxes, "labels": [0, 1, 2], "classes": "abc"}
    tiles = training_tiles(
        collect(Path(), files=[str(tmp_path / "large.png")], sizes=[(400, 400)], **labels), 100
    )
    for index in range(len(tiles)):
        painted, rows = np.zeros((100, 100)), tiles.objects(index)
        for label, (left, top, right, bottom) in zip(
            tiles.labels[rows], tiles.boxes[rows].astype(int), strict=True
        ):
            painted[top:bottom, left:right] = label + 1
        np.testing.assert_array_equal(tiles.pixels(index)[..., 0], painted)
    assert tiles.boxes[tiles.crowd].tolist() == [[95, 40, 100, 60]]
    assert len(tiles) == 2 * len(set(tiles.owners[~tiles.crowd]))
