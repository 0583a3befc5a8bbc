"""Time and memory from a fresh process to the first batch, with millions of faces.

    python -m benchmarks.face_scale [--faces 500000 5000000] [--forms records bare list folders]

`records` is a RecordIO file with InsightFace's identity ranges, and `bare` one without. `list` and `folders`
name files. The pictures are tiny and were just written, so this measures the index, and not the disk.
"""

import argparse
import struct
import tempfile
from pathlib import Path

import cv2
import numpy as np

from benchmarks.first_batch import COLUMNS, cost
from stepcell.datasets.face.records import MAGIC

EACH = 50
PICTURE = cv2.imencode(".png", np.full((4, 4, 3), 128, np.uint8))[1].tobytes()


def record(labels: tuple[int, ...], picture: bytes = b"") -> bytes:
    payload = struct.pack(f"<IfQQ{len(labels)}f", len(labels), 0, 0, 0, *labels) + picture
    return struct.pack("<II", MAGIC, len(payload)) + payload + bytes(-len(payload) % 4)


def write_records(root: Path, identities: int, ranges: bool) -> Path:
    end = identities * EACH + 1
    runs = [(record((identity,), PICTURE), EACH) for identity in range(identities)]
    if ranges:
        runs.insert(0, (record((end, end + identities)), 1))
        runs += [(record((start, start + EACH)), 1) for start in range(1, end, EACH)]
    with (root / "train.rec").open("wb") as file:
        file.writelines(data * count for data, count in runs)
    sizes = np.repeat([len(data) for data, _ in runs], [count for _, count in runs])
    with (root / "train.idx").open("w") as file:
        file.writelines(f"{key}\t{offset}\n" for key, offset in enumerate(np.cumsum(sizes) - sizes))
    return root


def write_files(root: Path, identities: int, listed: bool) -> Path:
    """Every identity's folder is a link to the same pictures."""
    (root / "pictures").mkdir()
    (root / "faces").mkdir()
    for number in range(EACH):
        (root / "pictures" / f"{number:04d}.png").write_bytes(PICTURE)
    for identity in range(identities):
        (root / "faces" / f"{identity:07d}").symlink_to(root / "pictures")
    if not listed:
        return root / "faces"
    with (root / "train.txt").open("w") as file:
        file.writelines(f"faces/{i:07d}/{n:04d}.png {i}\n" for i in range(identities) for n in range(EACH))
    return root / "train.txt"


def main() -> None:
    forms = ["records", "bare", "list", "folders"]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faces", type=int, nargs="+", default=[500_000, 5_000_000])
    parser.add_argument("--forms", nargs="+", choices=forms, default=forms[:3])
    options = parser.parse_args()
    print(f"| Form | Faces | {COLUMNS} |\n|---|---|---|---|---|")
    for form in options.forms:
        for faces in options.faces:
            with tempfile.TemporaryDirectory() as folder:
                write = write_records if form in ("records", "bare") else write_files
                data = write(Path(folder), faces // EACH, form in ("records", "list"))
                print(f"| {form} | {faces:,} | {cost('face', data)} |", flush=True)


if __name__ == "__main__":
    main()
