"""Writers of small data sets, each in the layout of the real one. They take the path to write."""

import json
import pickle
import shutil
import zlib
from functools import cache
from io import BytesIO

import numpy as np
import scipy.io
from box_formats import write
from face_files import record, write_records
from PIL import Image
from skimage import data
from video_files import save_video

from stepcell.datasets.detection.demo import drawn_shapes
from stepcell.datasets.face.demo import PICTURES_EACH, DrawnFaces
from stepcell.datasets.pose.demo import JOINTS, figures

_PAIRED = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
COCO_JOINTS = ["nose", *(f"{side}_{part}" for part in _PAIRED for side in ("left", "right"))]

_astronaut = cache(data.astronaut)


def _rng(path):
    return np.random.default_rng(zlib.crc32(str(path).encode()))


def _save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def _resized(pixels, width, height):
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))


def _noisy(pixels):
    return np.uint8((pixels + np.random.default_rng(0).normal(0, 15, pixels.shape)).clip(0, 255))


def portrait(path, side=96):
    """A person with a face, for published models to find. Each path gets a crop and a tint of its own."""
    rng = _rng(path)
    left, top = rng.integers(30, size=2)
    pixels = np.uint8(_astronaut()[top : top + 360, 40 + left : 400 + left] * rng.uniform(0.8, 1, 3))
    return _resized(pixels, side, side)


def photo(path, side=96):
    _save(path, portrait(path, side))


def photos(path, count=3, side=96):
    for number in range(count):
        photo(path / f"{number:04d}.jpg", side)


def grey_photos(path):
    for number in range(3):
        _save(path / f"{number:02d}.png", portrait(path / str(number))[..., 1])


def panoramas(path):
    _save(path / "wide.jpg", _resized(_astronaut(), 900, 200))


def zipped_photos(path):
    photos(path.with_suffix(""))
    shutil.make_archive(path.with_suffix(""), "zip", path.with_suffix(""))
    shutil.rmtree(path.with_suffix(""))


def _frames(path, count, side=96):
    still = portrait(path, side + 2 * count)
    return [np.ascontiguousarray(still[n : n + side, 2 * n : 2 * n + side]) for n in range(count)]


def clip(path, count=2):
    save_video(path, _frames(path, count), sound=0.04 * count)


def clips(path):
    for name in ("a.mp4", "b.mp4"):
        clip(path / name, 6)


def noisy_and_clean(path):
    for name in ("a.png", "b.png", "c.png"):
        _save(path / "clean" / name, clean := portrait(path / name))
        _save(path / "noisy" / name, _noisy(clean))


def gopro(path):
    for split in ("train", "test"):
        for number, sharp in enumerate(_frames(path / split, 2)):
            _save(path / split / f"GOPR_{split}/sharp/{number:06d}.png", sharp)
            _save(path / split / f"GOPR_{split}/blur/{number:06d}.png", _resized(sharp[::3, ::3], 96, 96))


def reds(path):
    for split in ("train", "val"):
        for number, sharp in enumerate(_frames(path / split, 5)):
            _save(path / f"{split}_sharp/000/{number:08d}.png", sharp)
            _save(path / f"{split}_sharp_bicubic/X4/000/{number:08d}.png", _resized(sharp, 24, 24))


def div2k(path):
    for split, number in (("train", 1), ("train", 2), ("valid", 801)):
        _save(path / f"DIV2K_{split}_HR/{number:04d}.png", sharp := portrait(path / str(number), 128))
        _save(path / f"DIV2K_{split}_LR_bicubic/X4/{number:04d}x4.png", _resized(sharp, 32, 32))


def class_folders(path):
    for split in ("train", "val"):
        for name in ("cat", "dog"):
            photos(path / split / name, 8 if split == "train" else 2)


def pictures_with_masks(path):
    for number in range(4):
        _save(path / f"images/{number}.png", pixels := portrait(path / str(number)))
        _save(path / f"masks/{number}.png", np.uint8(255 * (pixels[..., 0] > 128)))


def voc(path, enlarged=1):
    """Drawn shapes, with BCCD's three lists."""
    shapes, splits = drawn_shapes(7, 0), {"train": range(4), "val": [4], "test": [5, 6]}
    for index in range(len(shapes)):
        pixels = shapes.pixels(index).repeat(enlarged, 0).repeat(enlarged, 1)
        _save(path / f"JPEGImages/{index}.jpg", pixels)
        objects = "".join(
            "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
            "</bndbox></object>".format(shapes.classes[shapes.labels[row]], *shapes.boxes[row] * enlarged)
            for row in np.flatnonzero(shapes.owners == index)
        )
        write(path / f"Annotations/{index}.xml", f"<annotation>{objects}</annotation>")
    for split, indices in splits.items():
        write(path / f"ImageSets/Main/{split}.txt", "\n".join(map(str, indices)))


def coco(path, joints=None):
    """People, in COCO's file of boxes or in that of keypoints."""
    kind = "person_keypoints" if joints else "instances"
    for split, count in (("train", 2), ("val", 1)):
        document = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "person"}]}
        for number in range(1, count + 1):
            photo(path / f"{split}2017/{number:012d}.jpg")
            person = {
                "id": number,
                "image_id": number,
                "category_id": 1,
                "bbox": [0, 2, 84, 94],
                "area": 6000,
            }
            if joints:
                points = _rng(path / split / str(number)).uniform(10, 80, (len(joints), 2))
                person["keypoints"] = [value for x, y in points for value in (x, y, 2)]
                document["categories"][0]["keypoints"] = joints
            document["images"].append({"id": number, "file_name": f"{number:012d}.jpg"})
            document["annotations"].append(person)
        write(path / f"annotations/{kind}_{split}2017.json", json.dumps(document))


def lsp(path):
    drawn = figures(10, 0)
    for index in range(len(drawn)):
        _save(path / f"images/im{index + 1:04d}.jpg", drawn.pixels(index))
    leg, arm = ["hip", "knee", "ankle"], ["shoulder", "elbow", "wrist"]
    limbs = [("right", leg[::-1]), ("left", leg), ("right", arm[::-1]), ("left", arm)]
    order = [*(f"{side}_{part}" for side, parts in limbs for part in parts), "neck", "head"]
    poses = drawn.keypoints[:, [JOINTS.index(name) for name in order]] * [1, 1, 0.5]
    scipy.io.savemat(path / "joints.mat", {"joints": poses.transpose(1, 2, 0)})


def deeplabcut(path):
    drawn = figures(6, 1)
    rows = [
        ["scorer", "", "", *["me"] * 2 * len(JOINTS)],
        ["bodyparts", "", "", *np.repeat(JOINTS, 2)],
        ["coords", "", "", *["x", "y"] * len(JOINTS)],
    ]
    for index in range(len(drawn)):
        _save(path / f"labeled-data/clip1/img{index:03d}.png", drawn.pixels(index))
        rows.append(["labeled-data", "clip1", f"img{index:03d}.png", *drawn.keypoints[index, :, :2].ravel()])
    write(path / "labeled-data/clip1/CollectedData_me.csv", "\n".join(",".join(map(str, r)) for r in rows))


def _face(identity, number):
    return _resized(DrawnFaces().read(identity * PICTURES_EACH + number), 112, 112)


def _jpeg(pixels):
    Image.fromarray(pixels).save(buffer := BytesIO(), "JPEG")
    return buffer.getvalue()


def face_crops(path):
    for identity in range(8):
        for number in range(4):
            _save(path / f"person{identity}/{number}.jpg", _face(identity, number))


def people(path, identities=6, each=4):
    for identity in range(identities):
        photos(path / f"person{identity}", each, 160)


def face_pack(path):
    """Ten pairs, of which every other one matches."""
    images = [_jpeg(face) for n in range(10) for face in (_face(100 + n, 0), _face(100 + n + n % 2, 1))]
    path.write_bytes(pickle.dumps((images, [n % 2 == 0 for n in range(10)])))


def face_records(path):
    path.mkdir()
    write_records(path / "train.rec", [record(n // 2, _jpeg(_face(n // 2, n % 2))) for n in range(80)])
    face_pack(path / "lfw.bin")
