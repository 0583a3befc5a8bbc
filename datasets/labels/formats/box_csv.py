"""Boxes in a table, one to a row: TensorFlow's tutorials, Roboflow, makesense.ai, VoTT, RetinaNet and others."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import attrs
import numpy as np

from stepcell.datasets.accounting import used
from stepcell.datasets.imaging.images import is_image_name
from stepcell.datasets.labels.annotations import Annotations, Reader, measured
from stepcell.datasets.labels.draft import Draft, cell_number
from stepcell.datasets.labels.ignoring import flagged
from stepcell.datasets.labels.layouts import Search, head, images_of_list
from stepcell.datasets.labels.shapes import UNNAMED
from stepcell.datasets.split_names import split_in
from stepcell.datasets.text import read_text, split_cells
from stepcell.runtime.errors import InputError

# The titles of each column, best first, in lower case and without spaces or punctuation.
_TITLES = {
    "file": "filename filepath imagepath imgpath imagename imgname imagefile path file image img fname frame imageid",
    "class": "classname labelname categoryname class label category classes labels name classid labelid categoryid",
    "x1": "xmin x1 minx left xtl", "y1": "ymin y1 miny top ytl",
    "x2": "xmax x2 maxx right xbr", "y2": "ymax y2 maxy bottom ybr",
    "x": "bboxx x", "y": "bboxy y",
    "cx": "xcenter centerx xcentre centrex cx xc", "cy": "ycenter centery ycentre centrey cy yc",
    "w": "bboxwidth boxwidth bboxw w width", "h": "bboxheight boxheight bboxh h height",
    "width": "imagewidth imgwidth imgw width", "height": "imageheight imgheight imgh height",
    "bbox": "bbox", "split": "split subset set", "angle": "angle rotation",
    "crowd": "iscrowd isgroupof", "difficult": "difficult", "ignore": "ignore ignored",
}  # fmt: skip
_BOXES = (
    ("x1", "y1", "x2", "y2"),
    ("cx", "cy", "w", "h"),
    ("x1", "y1", "w", "h"),
    ("x", "y", "w", "h"),
    ("bbox",),
)
_UNTITLED = (
    ("file", "x1", "y1", "x2", "y2", "class"),
    ("class", "x1", "y1", "w", "h", "file", "width", "height"),
)
_TITLE_ROWS = 20

NumberedCells = tuple[int, dict[str, str]]


@attrs.frozen
class _Layout:
    separator: str
    start: int  # the last line before the data
    columns: dict[str, int]
    box: tuple[str, ...]
    count: int  # of cells in a row


def find(search: Search) -> dict[str, Reader]:
    files = search.splits(
        search.files(".csv", ".tsv", depth=2),
        lambda file: search.source.is_file() or _layout(file) is not None,
    )
    splits: dict[str, Reader] = {}
    for name, file in files.items():
        layout = _layout(file)
        if layout and "split" in layout.columns and len(files) == 1:
            parts = {cells["split"] for _, cells in _rows(file, layout)}
            if all(map(split_in, parts)) and parts:
                return {part: partial(_read, file, part) for part in sorted(parts)}
        splits[name] = partial(_read, file)
    return splits


def _layout(file: Path) -> _Layout | None:
    text = "\n".join(head(file, strip=False).split("\n")[:_TITLE_ROWS])
    for separator in ",;\t":
        with suppress(InputError):
            rows = split_cells(text, separator, file)
            for line, cells in rows:
                if layout := _with_box(separator, line, _titled(cells), len(cells)):
                    return layout
            for _, cells in rows[:1]:
                for names in _UNTITLED:
                    columns = {name: i for i, name in enumerate(names)}
                    if (
                        len(cells) == len(names)
                        and is_image_name(Path(cells[columns["file"]]).name)
                        and _starts_box(cells[1])
                    ):
                        return _with_box(separator, 0, columns, len(cells))
    return None


def _starts_box(cell: str) -> bool:
    return re.fullmatch(r"[-+\d.e]*", cell) is not None


def _titled(cells: Sequence[str]) -> dict[str, int]:
    titles = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
    found = {name: [titles.index(t) for t in known.split() if t in titles] for name, known in _TITLES.items()}
    columns = {name: places[0] for name, places in found.items() if places}
    if "file" not in columns and len(found["class"]) > 1 and "name" in titles:
        columns["file"] = titles.index("name")
    return columns


def _with_box(separator: str, start: int, columns: dict[str, int], count: int) -> _Layout | None:
    box = next((names for names in _BOXES if all(name in columns for name in names)), None)
    if box is None or "file" not in columns:
        return None
    taken = {columns[name] for name in box}  # `width` is the image's only where it is not the box's
    own = {name: i for name, i in columns.items() if name in box or i not in taken}
    return _Layout(separator, start, own, box, count)


def _rows(file: Path, layout: _Layout) -> list[NumberedCells]:
    rows = []
    for line, cells in split_cells(read_text(file), layout.separator, file):
        if line > layout.start:
            if any(cells[layout.count :]):
                raise InputError(
                    f"{file}, line {line}: has {len(cells)} cells, not {layout.count}. Quote those with a separator."
                )
            rows.append((line, {name: "".join(cells[i : i + 1]) for name, i in layout.columns.items()}))
    return rows


def _read(file: Path, split: str = "") -> Annotations:
    if (layout := _layout(file)) is None:
        raise InputError(
            f"{file}: has no row of titles such as filename, class, xmin, ymin, xmax, ymax. Add one."
        )
    used([file])
    draft, images, objects = Draft(file), {}, []
    for line, cells in _rows(file, layout):
        where = f"{file}, line {line}"
        if split and cells["split"] != split:
            continue
        if not (name := cells["file"]):
            raise InputError(f"{where}: names no image. Add its file, or remove the row.")
        if name not in images:
            size = [cell_number(cells.get(side) or "0", f"{where}: {side}") for side in ("width", "height")]
            images[name] = draft.image(name, *size)
        if any(cells[column] for column in layout.box):  # else the image has no objects
            if not (label := cells.get("class", UNNAMED)):
                raise InputError(f"{where}: has a box but no class. Give it one.")
            objects.append((images[name], label, _box(cells, layout, where), flagged(cells)))
    if not images:
        raise InputError(f"{file}: lists no images. Fill it, or remove it.")
    files = images_of_list(file, draft.names, split)
    are_fractions = bool(objects) and np.abs([box for _, _, box, _ in objects]).max() <= 1.5
    scales = np.tile(np.maximum(measured(files), 1), 2) if are_fractions else np.ones((len(files), 4))
    for image, label, box, crowd in objects:
        draft.add(image, label, (scales[image] * box).tolist(), crowd=crowd)
    if layout.box[0] in ("x", "bbox"):
        draft.remarks.append("boxes were read as the left, the top, the width and the height")
    if "class" not in layout.columns:
        draft.remarks.append(f"no column is titled class or label, so every box is an {UNNAMED!r}")
    return draft.finish(files)


def _box(cells: dict[str, str], layout: _Layout, where: str) -> list[float]:
    texts = [(name, cells[name]) for name in layout.box]
    if layout.box == ("bbox",):
        texts = [("bbox", text) for text in re.split(r"[,\s]+", cells["bbox"].strip("[]() "))]
    if len(texts) != 4:
        raise InputError(f"{where}: bbox is {cells['bbox']!r:.60}, where [x, y, width, height] should be.")
    if cell_number(cells.get("angle") or "0", f"{where}: the angle"):
        raise InputError(
            f"{where}: is a rotated box, and tools differ on its angle's meaning. Export upright boxes."
        )
    a, b, c, d = (cell_number(text, f"{where}: {_TITLES[name].split()[0]}") for name, text in texts)
    if layout.box[0] == "cx":
        return [a - c / 2, b - d / 2, a + c / 2, b + d / 2]
    return [a, b, c, d] if "x2" in layout.box else [a, b, a + c, b + d]
