"""The rows of YOLO label files: boxes, polygons, rotated boxes or keypoints, all as fractions of the image."""

import re
from collections.abc import Sequence
from pathlib import Path

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.labels.formats import visdrone
from stepcell.datasets.text import read_lines
from stepcell.runtime.errors import InputError

_FORM = "should be: class, centre x, centre y, width, height, as 0 0.5 0.5 1 1."
_MOST = 1.5  # a little beyond the image is a careless label; more is no fraction
_SEEN = 0.5  # a predicted keypoint has a confidence in place of its visibility


@attrs.frozen
class YoloLabel:
    """A line of a label file: a class number, and the numbers after it."""

    image: int
    file: Path
    line: int
    label: float
    values: tuple[float, ...]

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.file}, line {self.line}: {cause}")


def numbers(line: str) -> list[float]:
    """A row's numbers, or none. Where spaces or semicolons part them, a comma is a decimal one."""
    fields = line.split()
    if len(fields) < 5 or "," in line or ";" in line:
        parted = ";" in line or (len(fields) >= 5 and not any(f[0] == "," or f[-1] == "," for f in fields))
        fields = re.split(r"[;\s]+", line.replace(",", ".")) if parted else line.split(",")
    try:
        return [float(field) for field in fields if field]
    except ValueError:
        return []


def read_rows(image: int, file: Path) -> list[YoloLabel]:
    rows: list[YoloLabel] = []
    for number, line in read_lines(file):
        if line.startswith("#"):
            continue
        if len(values := numbers(line)) < 5:
            raise InputError(f"{file}, line {number}: {line!r:.80} {_FORM}")
        if not rows and visdrone.is_row(line):
            raise InputError(f"{file}: has VisDrone's rows, not YOLO's. Pass --data_format visdrone.")
        rows.append(YoloLabel(image, file, number, values[0], tuple(values[1:])))
    return rows


def guess_shape(rows: Sequence[YoloLabel]) -> tuple[int, int] | None:
    """The `kpt_shape` of rows that are plainly keypoints: all as long, and every third number a flag."""
    if len(lengths := {len(row.values) for row in rows}) == 1:
        count, rest = divmod(lengths.pop() - 4, 3)
        flags = {flag for row in rows for flag in row.values[6::3]}
        if (
            count
            and rest < 2
            and flags <= {0, 1, 2}
            and (2 in flags or (len(rows) * count > 3 and 1 in flags))
        ):
            return count, 3
    return None


def corners(row: YoloLabel, shape: tuple[int, int] | None) -> list[float]:
    """The row's box as x1, y1, x2, y2. A polygon gives its extent."""
    values = row.values[:4] if shape else row.values
    if len(values) % 2:  # as `save_conf` writes
        if not 0 <= values[-1] <= 1:
            raise row.error(
                f"its last number, {values[-1]:g}, is no confidence. If it is an angle, a track or a keypoint's "
                "flag: give a rotated box as four corners, remove the track, or add `kpt_shape` to data.yaml."
            )
        values = values[:-1]
    if max(values) > _MOST:
        fix = "Divide by the image's width and height."
        if len(row.values) > 4:
            fix = (
                "If this is a polygon, divide by the image's width and height; if it has keypoints, give "
                "`kpt_shape` in data.yaml. Otherwise these are no YOLO rows."
            )
        raise row.error(f"{max(values):g} looks like pixels. {fix}")
    if len(values) > 4:
        return [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
    x, y, width, height = values
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def keypoints(rows: Sequence[YoloLabel], shape: tuple[int, int]) -> NDArray[np.float64]:
    """The keypoints (M, K, 3): x, y and visibility. Without flags, a joint at 0, 0 or below is not labelled."""
    count, depth = shape
    points = np.full((len(rows), count, 3), 2.0)
    for place, row in enumerate(rows):
        if len(row.values) - 4 - count * depth not in (0, 1):  # perhaps with a confidence
            raise row.error(
                f"has {len(row.values) + 1} numbers, where `kpt_shape` {list(shape)} asks for {5 + count * depth}."
            )
        points[place, :, :depth] = np.reshape(row.values[4 : 4 + count * depth], shape)
    flags, places = points[..., 2], points[..., :2]
    absent = ~np.isfinite(points).all(2) | (flags < _SEEN) | (places < 0).any(2) | (places == 0).all(2)
    points[absent] = 0
    flags[(flags > 0) & (flags < 1)] = 2
    if places.max(initial=0) > _MOST:
        row = rows[int(places.max((1, 2)).argmax())]
        raise row.error(f"{places.max():g} looks like pixels. Divide by the image's width and height.")
    return points


def remarks(rows: Sequence[YoloLabel]) -> list[str]:
    """What had to be guessed about rows without keypoints."""
    found = []
    if len({len(row.values) for row in rows}) == 1 and len(rows[0].values) > 5:
        table = np.array([row.values for row in rows])
        if any(_inside_their_boxes(table, depth) for depth in (2, 3)):
            found.append(
                "its rows were read as polygons, but fit keypoints too. If so, give `kpt_shape` in data.yaml"
            )
        elif table.shape[1] == 6:
            found.append(
                "its rows were read as triangles. If they are boxes with a confidence and a track, remove the track"
            )
    if scored := sum(len(row.values) % 2 for row in rows):
        found.append(
            f"{scored} rows end in a number that was taken for a confidence. All count as true labels"
        )
    return found


def overruns(boxes: NDArray[np.float64]) -> list[str]:
    """A remark if many boxes leave the image, as they do where corners stand in place of a centre and a size."""
    beyond = (np.abs(boxes - 0.5) > 0.55).any(1)
    if beyond.sum() <= 0.2 * len(boxes):
        return []
    return [f"{beyond.sum()} of its {len(boxes)} boxes reach well beyond their image. Each row {_FORM[:-1]}"]


def _inside_their_boxes(table: NDArray[np.float64], depth: int) -> bool:
    """Whether the first four numbers make a box within the image, around the points that follow."""
    count = (table.shape[1] - 4) // depth
    points = table[:, 4 : 4 + count * depth].reshape(len(table), count, depth)[..., :2]
    centres, halves = table[:, None, :2], table[:, None, 2:4] / 2
    inside = (np.abs(points - centres) <= halves + 0.02).all(2) | (points <= 0).all(2)
    return bool(
        count and inside.mean() > 0.8 and (np.abs(centres - 0.5) + halves < 0.52).all(2).mean() > 0.95
    )
