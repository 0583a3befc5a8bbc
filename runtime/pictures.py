"""What a task hands over to be drawn, and the grids that it is drawn on."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes

CELL_INCHES = 3.0
MOST_NAMED = 100  # rows of a matrix


@attrs.frozen(eq=False)
class Panel:
    """A titled image: (H, W), (H, W, 1) or (H, W, 3); uint8, or floats from 0 to 1."""

    title: str
    image: NDArray[Any]

    def draw(self, axes: "Axes") -> None:
        image = self.image / 255 if self.image.dtype == np.uint8 else np.clip(self.image, 0, 1)
        axes.imshow(image, cmap="gray", vmin=0, vmax=1)


@attrs.frozen(eq=False)
class Plot:
    """A titled chart of named lines, each a pair of x and y values."""

    title: str
    lines: Mapping[str, tuple[Any, Any]]
    x_label: str = ""
    y_label: str = ""
    log_x: bool = False
    log_y: bool = False

    def draw(self, axes: "Axes") -> None:
        axes.set_axis_on()
        for name, (x, y) in self.lines.items():
            axes.plot(x, y, label=name, marker="." if len(x) < 20 else None)
        axes.set(xlabel=self.x_label, ylabel=self.y_label)
        axes.set(xscale="log" if self.log_x else "linear", yscale="log" if self.log_y else "linear")
        axes.grid(alpha=0.3)
        if len(self.lines) > 1:
            axes.legend(fontsize=8)


@attrs.frozen(eq=False)
class Matrix:
    """A titled table of counts, such as a confusion matrix, shaded by each cell's share of its row."""

    title: str
    values: NDArray[Any]
    rows: Sequence[str]
    columns: Sequence[str]
    x_label: str = ""
    y_label: str = ""

    def draw(self, axes: "Axes") -> None:
        values, size = np.asarray(self.values), 8 if len(self.rows) <= 12 else 6
        shares = values / np.maximum(values.sum(1, keepdims=True), 1e-12)
        axes.set_axis_on()
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        axes.set(xlabel=self.x_label, ylabel=self.y_label)
        if len(self.rows) <= MOST_NAMED:
            axes.set_xticks(range(len(self.columns)), self.columns, rotation=90, fontsize=size)
            axes.set_yticks(range(len(self.rows)), self.rows, fontsize=size)
            for row, column in np.argwhere(values):
                colour = "white" if shares[row, column] > 0.5 else "black"
                count = f"{values[row, column]:g}"
                axes.text(column, row, count, ha="center", va="center", color=colour, fontsize=size)


FigureRow = Sequence[Panel | Plot | Matrix]


def save_grid(rows: Sequence[FigureRow], path: Path, title: str = "") -> None:
    """Draw the rows one below the other. Rows of a single picture are laid out four abreast."""
    # Imported here because it takes most of a second, and every data worker imports this module.
    import matplotlib
    from matplotlib.figure import Figure

    if all(len(row) == 1 for row in rows):
        rows = [[row[0] for row in rows[start : start + 4]] for start in range(0, len(rows), 4)]
    columns = max(map(len, rows))
    tables = [min(len(p.rows), MOST_NAMED) for row in rows for p in row if isinstance(p, Matrix)]
    inches = max([CELL_INCHES, *(3 + 0.2 * count for count in tables)])
    with matplotlib.rc_context({"text.parse_math": False, "axes.formatter.use_mathtext": False}):
        figure = Figure(figsize=(inches * columns + 0.5, inches * len(rows)), layout="constrained")
        figure.suptitle(title, fontsize=10, wrap=True)
        grid = figure.subplots(len(rows), columns, squeeze=False)
        for axes in grid.flat:
            axes.set_axis_off()
        for row, places in zip(rows, grid, strict=True):
            for picture, axes in zip(row, places, strict=False):
                picture.draw(axes)
                axes.set_title(picture.title, fontsize=9)
                _plain_log_ticks(axes)
        figure.savefig(path, dpi=100, format="png")


def require_drawable(rows: Sequence[FigureRow]) -> None:
    """Raise what `save_grid` would, without the time that laying out and rendering take."""
    if pictures := [picture for row in rows for picture in row]:
        from matplotlib.figure import Figure

        axes = Figure().subplots()
        for picture in pictures:
            if not hasattr(picture, "draw"):
                raise TypeError(f"A row holds Panel, Plot and Matrix objects, not {type(picture).__name__}.")
            picture.draw(axes)


def _plain_log_ticks(axes: "Axes") -> None:
    """The stock labels of a log axis are TeX, which is off so that a `$` in a user's name stays a `$`."""
    from matplotlib.ticker import LogFormatter

    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log":
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(LogFormatter(labelOnlyBase=False))
