"""Large images as overlapping tiles: where they lie, and which labels each one gets."""

import logging
import math
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.labels.annotations import Annotations

log = logging.getLogger(__name__)

Windows = NDArray[np.int64]
OVERLAP = 0.25  # the least share of a tile that its neighbour covers too
VISIBLE = 0.5  # a clipped object is learnt from if this much of its width and of its height is in the tile


def windows(width: int, height: int, tile: int) -> Windows:
    """The corners (T, 4) of evenly spread tiles that cover an image, none larger than the image."""
    lefts, tops = (
        np.linspace(0, rest, math.ceil(rest / (tile * (1 - OVERLAP))) + 1).round().astype(np.int64)
        for rest in (max(width - tile, 0), max(height - tile, 0))
    )
    starts = np.stack(np.meshgrid(lefts, tops), -1).reshape(-1, 2)
    return np.hstack([starts, np.minimum(starts + tile, (width, height))])


def clip_to_tile(boxes: NDArray[Any], window: Windows) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Boxes (M, 4) clipped to a tile and in its pixels, and which of them show enough to be recognised there.

    A piece as long as the tiles' overlap always does: no tile need hold more of a large object.
    """
    pieces = boxes.clip(np.tile(window[:2], 2), np.tile(window[2:], 2)) - np.tile(window[:2], 2)
    enough = np.minimum(VISIBLE * (boxes[:, 2:] - boxes[:, :2]), OVERLAP * (window[2:] - window[:2]))
    return pieces.astype(np.float64), (pieces[:, 2:] - pieces[:, :2] >= enough).all(1)


@attrs.frozen(eq=False, kw_only=True)
class Tiles(Annotations):
    """Labelled images whose every "image" is a tile of one in `whole`."""

    whole: Annotations
    images: NDArray[np.int64]  # (N,) each tile's image, as an index
    corners: Windows  # (N, 4)

    def pixels(self, image: int) -> NDArray[np.uint8]:
        left, top, right, bottom = self.corners[image].tolist()
        return self.whole.pixels(int(self.images[image]))[top:bottom, left:right]


def training_tiles(annotations: Annotations, tile: int) -> Tiles:
    """The tiles that train. Slivers of objects become crowd regions, and empty tiles never outnumber the others."""
    images, corners, rows, boxes, crowd = [], [], [], [], []
    for image, size in enumerate(annotations.sizes.tolist()):
        own = np.arange(annotations.objects(image).start, annotations.objects(image).stop)
        inside = annotations.boxes[own].clip(0, size * 2)
        for window in windows(size[0], size[1], tile):
            pieces, enough = clip_to_tile(inside, window)
            shown = (pieces[:, 2:] > pieces[:, :2]).all(1)
            images.append(image)
            corners.append(window)
            rows.append(own[shown])
            boxes.append(pieces[shown])
            crowd.append((annotations.crowd[own] | ~enough)[shown])
    kept = _balanced_tiles(np.array([not regions.all() for regions in crowd]))
    sources, places = np.array(images)[kept], np.array(corners)[kept]
    objects, pieces, regions = (np.concatenate([column[i] for i in kept]) for column in (rows, boxes, crowd))
    columns: dict[str, Any] = attrs.asdict(annotations, recurse=False) | {
        "files": annotations.files[sources],
        "image_ids": annotations.image_ids[sources],
        "sizes": places[:, 2:] - places[:, :2],
        "owners": np.repeat(np.arange(len(kept)), [len(rows[i]) for i in kept]),
        "boxes": pieces,
        "crowd": regions,
        **{name: getattr(annotations, name)[objects] for name in ("labels", "areas", "keypoints", "scores")},
    }
    return Tiles(**columns, whole=annotations, images=sources, corners=places)


def _balanced_tiles(occupied: NDArray[np.bool_]) -> NDArray[np.int64]:
    """The indices of all occupied tiles, and of at most as many empty ones, drawn alike in every run."""
    empty, quota = np.random.default_rng(0).permutation(np.flatnonzero(~occupied)), max(occupied.sum(), 1)
    if len(empty) > quota:
        log.info("Of %d tiles without objects, %d train: as many as have objects.", len(empty), quota)
    return np.sort(np.concatenate([np.flatnonzero(occupied), empty[:quota]]))
