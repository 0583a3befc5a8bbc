"""Random labelled images, and writers that save them as each labelling tool does."""

import csv
import io
import json
import math
from xml.sax.saxutils import escape, quoteattr

import numpy as np
import scipy.io
from box_formats import write
from distinct import distinct
from PIL import Image

CLASSES = ["cat", "no", "007", 'road, "sign" & <post>', "猫 é"]
JOINTS = ["nose", "left ear", "right ear", "tail"]
SIZE = WIDTH, HEIGHT = 40, 32


def random_set(seed, joints=(), most=3):
    """split -> image -> [(class, x1, y1, x2, y2, {joint: (x, y)})], in quarters of a pixel."""
    rng = np.random.default_rng(seed)

    def one():
        (x1, x2), (y1, y2) = (np.sort(rng.choice(np.arange(4, 4 * side), 2, False)) / 4 for side in SIZE)
        shown = [name for i, name in enumerate(joints) if i < 2 or rng.random() < 0.7]
        points = {name: (round(rng.uniform(x1, x2), 2), round(rng.uniform(y1, y2), 2)) for name in shown}
        return str(rng.choice(CLASSES)), x1, y1, x2, y2, points

    return {
        split: {
            f"{split[0]}{name}": [one() for _ in range(rng.integers(0 if i else 1, most + 1))]
            for i, name in enumerate(["1", "2 b.v2", "3é"][: rng.integers(2, 4)])
        }
        for split in ("train", "val")
    }


def contents(found):
    """What was read, in the form of one split of `random_set`."""

    def one(row):
        points = zip(found.joints, found.keypoints[row].round(2).tolist(), strict=True)
        box = found.boxes[row].round(2).tolist()
        return found.classes[found.labels[row]], *box, {name: (x, y) for name, (x, y, v) in points if v}

    return {
        file.rpartition("/")[2].removesuffix(".png"): [one(row) for row in np.flatnonzero(found.owners == i)]
        for i, file in enumerate(found.files.tolist())
    }


def images(folder, names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        Image.new("RGB", SIZE).save(folder / f"{name}.png")
        distinct(folder / f"{name}.png")


def table(rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def coco(root, data, joints=()):
    for split, scenes in data.items():
        images(root / split, scenes)
        objects = [
            {
                "image_id": image,
                "category_id": CLASSES.index(label),
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "keypoints": [
                    v for name in joints for v in ((*points[name], 2) if name in points else (0, 0, 0))
                ],
            }
            for image, own in enumerate(scenes.values())
            for label, x1, y1, x2, y2, points in own
        ]
        document = {
            "images": [{"id": i, "file_name": f"{name}.png"} for i, name in enumerate(scenes)],
            "categories": [{"id": i, "name": name, "keypoints": joints} for i, name in enumerate(CLASSES)],
            "annotations": objects,
        }
        write(root / f"annotations/{split}.json", json.dumps(document))


def yolo_rows(objects, joints):
    lines = []
    for label, x1, y1, x2, y2, points in objects:
        row = [CLASSES.index(label), *np.divide([(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1], SIZE * 2)]
        for name in joints:
            row += [*np.divide(points[name], SIZE), 2] if name in points else [0, 0, 0]
        lines.append(" ".join(map(str, row)) + "\n")
    return "".join(lines)


def yolo(root, data, joints=()):
    for split, scenes in data.items():
        images(root / "images" / split, scenes)
        for name, objects in scenes.items():
            write(root / f"labels/{split}/{name}.txt", yolo_rows(objects, joints))
    pose = f"kpt_shape: [{len(joints)}, 3]\nkpt_names:\n  0: {json.dumps(joints)}\n" if joints else ""
    write(root / "data.yaml", f"train: images/train\nval: images/val\nnames: {json.dumps(CLASSES)}\n{pose}")


def darknet(root, data):
    for split, scenes in data.items():
        images(root / "obj", scenes)
        write(root / f"{split}.txt", "".join(f"data/obj/{name}.png\n" for name in scenes))
        for name, objects in scenes.items():
            write(root / f"obj/{name}.txt", yolo_rows(objects, ()))
    write(root / "obj.names", "\n".join(CLASSES))
    write(
        root / "obj.data",
        "classes = 5\ntrain = data/train.txt\nvalid = data/val.txt\nnames = data/obj.names\n",
    )


def voc(root, data):
    for split, scenes in data.items():
        images(root / "JPEGImages", scenes)
        write(root / f"ImageSets/Main/{split}.txt", "\n".join(scenes))
        for name, objects in scenes.items():
            items = "".join(
                f"<object><name>{escape(label)}</name><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
                f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
                for label, x1, y1, x2, y2, _ in objects
            )
            write(root / f"Annotations/{name}.xml", f"<annotation>\n{items}</annotation>")


def text_list(root, data):
    for split, scenes in data.items():
        images(root / "images", scenes)
        lines = [
            f"images/{name}.png "
            + " ".join(",".join(map(str, [*o[1:5], CLASSES.index(o[0]) + 1])) for o in own)
            for name, own in scenes.items()
        ]
        write(root / f"{split}.txt", "\n".join(lines))
    write(root / "classes.txt", "\n".join(CLASSES))


def labelme(root, data, joints=()):
    for split, scenes in data.items():
        images(root / split, scenes)
        for name, objects in scenes.items():
            shapes = []
            for group, (label, x1, y1, x2, y2, points) in enumerate(objects):
                drawn = [(label, "rectangle", [[x2, y1], [x1, y2]])] + [
                    (n, "point", [p]) for n, p in points.items()
                ]
                shapes += [
                    {"label": n, "points": p, "group_id": group, "shape_type": kind} for n, kind, p in drawn
                ]
            document = {
                "shapes": shapes,
                "imagePath": f"{name}.png",
                "imageHeight": HEIGHT,
                "imageWidth": WIDTH,
            }
            write(root / split / f"{name}.json", json.dumps(document, indent=2))


def cvat(root, data, joints=()):
    lines = ["<annotations><version>1.1</version>"]
    for split, scenes in data.items():
        images(root / "images" / split.title(), scenes)
        for name, objects in scenes.items():
            lines.append(
                f'<image name="{name}.png" subset="{split.title()}" width="{WIDTH}" height="{HEIGHT}">'
            )
            for group, (label, x1, y1, x2, y2, points) in enumerate(objects, 1):
                own = f'label={quoteattr(label)} group_id="{group}"'
                lines.append(f'<box {own} xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>')
                parts = (
                    '<points label="{}" outside="{:d}" points="{},{}"/>'.format(
                        n, n not in points, *points.get(n, (9, 9))
                    )
                    for n in joints
                )
                lines += [f"<skeleton {own}>", *parts, "</skeleton>"] if joints else []
            lines.append("</image>")
    write(root / "annotations.xml", "\n".join([*lines, "</annotations>"]))


def studio_result(kind, label, size=SIZE, **pixels):
    """One of Label Studio's results, from lengths in pixels."""
    across = ("x", "width", "radiusX")
    value = {key: 100 * length / size[key not in across] for key, length in pixels.items()}
    declared = {"original_width": size[0], "original_height": size[1], "image_rotation": 0}
    return {
        **declared,
        "value": {**value, kind: [label]},
        "from_name": kind,
        "to_name": "image",
        "type": kind,
    }


def labelstudio(root, data, joints=()):
    for split, scenes in data.items():
        images(root / "images", scenes)
        tasks = []
        for task, (name, objects) in enumerate(scenes.items(), 1):
            results = []
            for i, (label, x1, y1, x2, y2, points) in enumerate(objects):
                box = studio_result("rectanglelabels", label, x=x1, y=y1, width=x2 - x1, height=y2 - y1)
                results.append(box | {"id": f"box{i}"})
                for joint, (x, y) in points.items():
                    point = studio_result("keypointlabels", joint, x=x, y=y, width=1)
                    results.append(point | {"id": f"{joint}{i}", "parentID": f"box{i}"})
            image = f"/data/upload/3/0a1b2c3{task}-{name.replace(' ', '_')}.png"
            annotations = [{"result": results, "was_cancelled": False}]
            tasks.append({"id": task, "annotations": annotations, "data": {"image": image}})
        write(root / f"{split}.json", json.dumps(tasks))


VISDRONE = dict(zip(CLASSES, ["pedestrian", "people", "bicycle", "car", "van"], strict=True))


def visdrone(root, data):
    for split, scenes in data.items():
        images(root / f"VisDrone2019-DET-{split}/images", scenes)
        for name, objects in scenes.items():
            rows = (
                f"{x1},{y1},{x2 - x1},{y2 - y1},1,{CLASSES.index(c) + 1},0,1\n"
                for c, x1, y1, x2, y2, _ in objects
            )
            write(root / f"VisDrone2019-DET-{split}/annotations/{name}.txt", "".join(rows))


def box_csv(root, data):
    for split, scenes in data.items():
        images(root / split, scenes)
        rows = [["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"]]
        for name, objects in scenes.items():
            rows += [[f"{name}.png", *SIZE, *item[:5]] for item in objects or [[""] * 5]]
        write(root / split / "_annotations.csv", table(rows))


def wider(root, data):
    for split, scenes in data.items():
        images(root / f"WIDER_{split}/images/0--Hall", scenes)
        lines = []
        for name, objects in scenes.items():
            rows = [f"{x1} {y1} {x2 - x1} {y2 - y1} 1 0 0 0 2 0 " for _, x1, y1, x2, y2, _ in objects]
            lines += [f"0--Hall/{name}.png", str(len(rows)), *(rows or ["0 " * 10])]
        write(root / f"wider_face_split/wider_face_{split}_bbx_gt.txt", "\n".join(lines))


def deeplabcut(root, data, joints):
    """Each split is a video of one project with three animals."""
    columns = [(f"mouse{i}", name, axis) for i in range(3) for name in joints for axis in "xy"]
    for video, scenes in enumerate(data.values()):
        images(root / f"labeled-data/clip{video}", scenes)
        titles = zip(("individuals", "bodyparts", "coords"), zip(*columns, strict=True), strict=True)
        rows = [
            ["scorer", "", "", *["me"] * len(columns)],
            *([title, "", "", *cells] for title, cells in titles),
        ]
        for name, objects in scenes.items():
            poses = [item[5] for item in objects] + [{}] * (3 - len(objects))
            cells = [value for pose in poses for joint in joints for value in pose.get(joint, ("", ""))]
            rows.append(["labeled-data", f"clip{video}", f"{name}.png", *cells])
        write(root / f"labeled-data/clip{video}/CollectedData_me.csv", table(rows))


def structs(records):
    """MATLAB's 1xN array of structs."""
    keys = list(dict.fromkeys(key for record in records for key in record))
    if not keys:
        return np.zeros((0, 0))
    array = np.empty((1, len(records)), [(key, object) for key in keys])
    for i, record in enumerate(records):
        for key in keys:
            array[key][0, i] = record.get(key, np.zeros((0, 0)))
    return array


def mpii(root, data, joints):
    def person(points):
        marks = [{"id": joints.index(n), "x": x, "y": y, "is_visible": "1"} for n, (x, y) in points.items()]
        return {"scale": 1.5, "annopoints": {"point": structs(marks)}}

    scenes = data["train"] | data["val"]
    images(root / "images", scenes)
    entries = [
        {"image": {"name": f"{name}.png"}, "annorect": structs([*(person(o[5]) for o in own), {"scale": 2}])}
        for name, own in scenes.items()
    ]
    (root / "mpii_human_pose_v1_u12_2").mkdir()
    file = root / "mpii_human_pose_v1_u12_2/mpii_human_pose_v1_u12_1.mat"
    scipy.io.savemat(file, {"RELEASE": {"annolist": structs(entries)}}, do_compression=True)


def lsp(root, data, joints):
    """The extended set's form, with each image's first object."""
    poses = [own[0][5] for scenes in data.values() for own in scenes.values() if own]
    images(root / "images", (f"im{i + 1:05d}" for i in range(len(poses))))
    table = [[(*pose[name], 1) if name in pose else (0, -math.pi, 0) for name in joints] for pose in poses]
    scipy.io.savemat(root / "joints.mat", {"joints": np.transpose(table, (1, 2, 0))}, do_compression=True)
