"""Where a set of clean images keeps its files."""

from pathlib import Path

from stepcell.datasets.accounting import used
from stepcell.datasets.imaging.images import readable_images, require_images
from stepcell.datasets.imaging.photos import held_out_photos, train_photos
from stepcell.datasets.splits import TRAIN_NAMES, VAL_NAMES, WHOLE, Indices, Splits, role
from stepcell.datasets.text import read_lines
from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import Split

Files = list[Path]


class CleanImages(Splits[Files, Files]):
    """A folder, a folder of splits, one image, or a `.txt` list of images."""

    most_held_out = 24  # whole images are slow to score, and each has thousands of pixels to average over
    demo_origin = "bundled photographs"
    accounted = True

    def find(self, path: Path, flag: str) -> dict[str, Files]:
        if path.suffix.lower() == ".txt":
            return {WHOLE: _listed(path, flag)}
        asked = filter(None, (self.source.train_split, self.source.val_split))
        roles = {*TRAIN_NAMES, *VAL_NAMES, *map(role, asked)}
        splits: dict[str, Files] = {}
        for file in require_images(path, flag):
            folders = file.parts[len(path.parts) : -1]
            splits.setdefault(folders[0] if folders and role(folders[0]) in roles else WHOLE, []).append(file)
        return splits

    def read(self, part: Files, split: Split) -> Files:
        used(part)
        return readable_images(part, self.source.skip_bad)

    def files_of(self, part: Files) -> Files:
        return part

    def subset(self, items: Files, indices: Indices) -> Files:
        return [items[index] for index in indices]

    def files(self, items: Files) -> Files:
        return items

    def demo(self, split: Split) -> Files:
        return train_photos() if split == "train" else held_out_photos()


def _listed(source: Path, flag: str) -> list[Path]:
    files = []
    for number, line in read_lines(source):
        files.append(source.parent / line.strip('"').replace("\\", "/"))
        if not files[-1].is_file():
            raise InputError(
                f"{source}, line {number}: no file {files[-1]}. Paths start from the list's folder."
            )
    if not files:
        raise InputError(f"{flag} {source}: lists no images.")
    return files
