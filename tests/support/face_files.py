"""Writers of small face data sets, in the formats that the face task reads."""

import io
import struct

import cv2
import numpy as np
from PIL import Image

from stepcell.datasets.face.alignment import template
from stepcell.datasets.face.layouts import FaceSplits
from stepcell.runtime.samples import Source

MAGIC = struct.pack("<I", 0xCED7230A)


def splits_of(data, val_data=None, **flags):
    return FaceSplits(Source(data=data, val_data=val_data, **flags))


def picture(identity, number=0, size=(8, 8)):
    """A PNG whose first pixel tells which one it is."""
    pixels = np.random.default_rng([identity, number]).integers(256, size=(*size, 3), dtype=np.uint8)
    pixels[0, 0, :2] = identity, number
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def which(images, rows):
    """The (identity, number) that `picture` made each of these with."""
    return [tuple(images.read(row)[0, 0, :2].tolist()) for row in rows]


def write_people(root, names, each=3, first=0):
    for identity, name in enumerate(names, first):
        (root / name).mkdir(parents=True)
        for number in range(1, each + 1):
            (root / name / f"{name}_{number:04d}.png").write_bytes(picture(identity, number))
    return root


def record(labels, image=b"", ids=bytes(16)):
    """A payload as MXNet packs it: one label in the header, or several after it."""
    if np.isscalar(labels):
        return struct.pack("<If", 0, labels) + ids + image
    return struct.pack("<If", len(labels), 0) + ids + np.float32(labels).tobytes() + image


def write_records(path, payloads, first_key=0):
    """Like MXNet, cut each payload at every aligned magic number."""
    data, lines = b"", []
    for key, payload in enumerate(payloads, first_key):
        lines.append(f"{key}\t{len(data)}\n")
        cuts = [at for at in range(0, len(payload), 4) if payload[at : at + 4] == MAGIC]
        parts = [payload[a + 4 : b] for a, b in zip([-4, *cuts], [*cuts, len(payload)], strict=True)]
        kinds = [1, *[2] * (len(parts) - 2), 3] if cuts else [0]
        for kind, part in zip(kinds, parts, strict=True):
            data += MAGIC + struct.pack("<I", kind << 29 | len(part)) + part + bytes(-len(part) % 4)
    path.write_bytes(data)
    path.with_suffix(".idx").write_text("".join(lines))
    return path


def blobs(size, faces, identity=0):
    """A black picture with a square at each (x, y, side). Its pattern is that of the identity, and of the next..."""
    image = np.zeros((*size, 3), np.uint8)
    for number, (x, y, side) in enumerate(faces, identity):
        pattern = np.random.default_rng(number).integers(60, 256, (3, 3, 3), np.uint8)
        image[y : y + side, x : x + side] = cv2.resize(pattern, (side, side))
    return image


class BlobDetector:
    """Stands in for `cv2.FaceDetectorYN`. It sees `blobs` of the sizes at which YuNet sees faces."""

    searches = 0

    @classmethod
    def create(cls, *_):
        return cls()

    def setInputSize(self, size):
        self.size = size

    def detect(self, image):
        assert image.shape[1::-1] == tuple(self.size) and min(self.size) > 32
        BlobDetector.searches += 1
        boxes = cv2.connectedComponentsWithStats(np.uint8(image[..., 0] > 30))[2][1:, :4]
        rows = [
            [*box, *(template(box[:1:-1]) + box[:2]).ravel(), 0.9] for box in boxes if 10 <= box[2] <= 420
        ]
        return 1, np.float32(rows) if rows else None
