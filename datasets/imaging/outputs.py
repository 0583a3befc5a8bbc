"""Where `predict` writes an image that it has made from another."""

from collections import Counter
from pathlib import Path

from stepcell.datasets.imaging.images import readable_images, require_images
from stepcell.runtime.errors import InputError


def plan_outputs(source: Path, out: Path, skip_bad: bool) -> dict[Path, Path]:
    """Each image of `--input`, with its place below `out`. Append `lossless_suffix` to that path's name.

    Subfolders are kept. `a.jpg` beside `a.png` keeps its old suffix too, so that neither result is lost.
    """
    root = source if source.is_dir() else source.parent
    files = readable_images(require_images(source, "--input"), skip_bad)
    namesakes = Counter(file.with_suffix("") for file in files)
    places = {
        file: out / (file if namesakes[file.with_suffix("")] > 1 else file.with_suffix("")).relative_to(root)
        for file in files
    }
    inputs = {folder.resolve() for folder in {file.parent for file in files}}
    if any(folder.resolve() in inputs for folder in {place.parent for place in places.values()}):
        raise InputError(f"--out {out}: holds the inputs, which could be overwritten. Choose another folder.")
    return places
