"""One small set of boxes, and writers that put it into each label format."""

import json

import numpy as np
from PIL import Image

WIDTH, HEIGHT = 80, 64
CLASSES = ["cat", "no", "road sign"]
# split -> image -> (class, x1, y1, x2, y2)
SCENES = {
    "train": {
        "a one": [("cat", 10, 8, 50, 40), ("road sign", 40, 16, 80, 64)],
        "b": [],
        "c": [("no", 0, 0, 20, 32), ("cat", 30, 24, 60, 56)],
    },
    "val": {"d": [("road sign", 20, 8, 60, 48), ("no", 5, 40, 25, 60)], "e": [("cat", 15, 16, 45, 32)]},
}


def listing(found):
    """What was read, in the form of one split of SCENES."""
    return {
        str(file).rpartition("/")[2].removesuffix(".png"): [
            (found.classes[label], *box.round(3).tolist())
            for label, box in zip(found.labels[found.objects(i)], found.boxes[found.objects(i)], strict=True)
        ]
        for i, file in enumerate(found.files)
    }


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def write_images(folder, split):
    folder.mkdir(parents=True, exist_ok=True)
    for name, objects in SCENES[split].items():
        pixels = np.random.default_rng(ord(name[0])).integers(0, 60, (HEIGHT, WIDTH, 3), np.uint8)
        for label, x1, y1, x2, y2 in objects:
            pixels[y1:y2, x1:x2, CLASSES.index(label)] = 255
        Image.fromarray(pixels).save(folder / f"{name}.png")


def coco_document(split):
    names = list(SCENES[split])
    objects = [(i, *item) for i, name in enumerate(names, 1) for item in SCENES[split][name]]
    return {
        "info": {},
        "images": [
            {"id": i, "file_name": f"{name}.png", "width": WIDTH, "height": HEIGHT}
            for i, name in enumerate(names, 1)
        ],
        "categories": [{"id": i, "name": name} for i, name in enumerate(CLASSES, 1)],
        "annotations": [
            {
                "id": i,
                "image_id": image,
                "category_id": CLASSES.index(label) + 1,
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": (x2 - x1) * (y2 - y1),
                "iscrowd": 0,
            }
            for i, (image, label, x1, y1, x2, y2) in enumerate(objects, 1)
        ],
    }


def write_coco(root, labels="annotations/instances_{}2017.json", images="{}2017"):
    for split in SCENES:
        write_images(root / images.format(split), split)
        write(root / labels.format(split), json.dumps(coco_document(split)))
    return root


def write_voc(root, labels="Annotations", images="JPEGImages", lists=True):
    for split, scenes in SCENES.items():
        write_images(root / images.format(split), split)
        if lists:
            write(root / "ImageSets/Main" / f"{split}.txt", "\n".join(scenes) + "\n")
        for name, objects in scenes.items():
            items = "".join(
                f"<object><name>{label}</name><difficult>0</difficult>\n<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
                f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
                for label, x1, y1, x2, y2 in objects
            )
            size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
            text = f"<annotation>\n<filename>{name}.png</filename>\n{size}\n{items}</annotation>\n"
            write(root / labels.format(split) / f"{name}.xml", text)
    return root


def write_yolo(root, labels="labels/{}", images="images/{}"):
    for split, scenes in SCENES.items():
        write_images(root / images.format(split), split)
        for name, objects in scenes.items():
            lines = [
                f"{CLASSES.index(label)} {(x1 + x2) / 2 / WIDTH} {(y1 + y2) / 2 / HEIGHT} "
                f"{(x2 - x1) / WIDTH} {(y2 - y1) / HEIGHT}\n"
                for label, x1, y1, x2, y2 in objects
            ]
            if lines:
                write(root / labels.format(split) / f"{name}.txt", "".join(lines))
    splits = "".join(f"{split}: {images.format(split)}\n" for split in SCENES)
    write(root / "data.yaml", f"{splits}names: [{', '.join(CLASSES)}]\n")
    return root


def zoo_rows(objects):
    return [[*box, CLASSES.index(label) + 1, 0] for label, *box in objects]


def write_lists(root):
    for split, scenes in SCENES.items():
        write_images(root / "images", split)
        lines = [
            " ".join([f"images/{name}.png", *(",".join(map(str, row)) for row in zoo_rows(objects))]) + "\n"
            for name, objects in scenes.items()
        ]
        write(root / f"{split}.txt", "".join(lines))
    write(root / "classes.txt", "\n".join(CLASSES))
    return root


def write_zoo_records(root):
    """As the model zoo's script writes them: in shards, with a row of zeros for an image without objects."""
    from mindspore.mindrecord import FileWriter

    for split, stem in (("train", "FasterRcnn"), ("val", "FasterRcnn_eval")):
        write_images(root / "pictures", split)
        writer = FileWriter(str(root / f"{stem}.mindrecord"), 2 if split == "train" else 1)
        writer.add_schema({"image": {"type": "bytes"}, "annotation": {"type": "int32", "shape": [-1, 6]}})
        for name, objects in SCENES[split].items():
            rows = np.array(zoo_rows(objects) or [[0, 0, 0, 0, 0, 1]], np.int32)
            writer.write_raw_data(
                [{"image": (root / "pictures" / f"{name}.png").read_bytes(), "annotation": rows}]
            )
        writer.commit()
    write(root / "classes.txt", "\n".join(CLASSES))
    return root
