"""`build_augmentation` in the five tasks. What is drawn in a picture must still lie where its labels say."""

import json
import runpy
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from commands import ROOT
from face_files import write_people
from PIL import Image
from toy import fit, notices, weights

import stepcell
from stepcell import DenoisingTrainer, DetectionTrainer, EditingTrainer, FaceTrainer, InputError, PoseTrainer

JOINTS = ["nose", "left_hand", "right_hand", "left_foot", "right_foot"]
POINTS = np.array([[48, 16], [70, 34], [28, 26], [60, 62], [40, 56]])
COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0), (0, 255, 255)]
SQUARES = np.array([[10, 12, 34, 40], [50, 30, 80, 50], [24, 54, 60, 72]])  # red, green, and a blue crowd
STILL = {"augment.flip": 0.0, "augment.shrink": 0.0}
FIXED_CROP = {"augment.flip": False, "augment.scale": 0.0, "augment.rotation_chance": 0.0}
DETR = {
    "net.name": "detr",
    "net.options": {"width": 8, "heads": 2, "hidden": 8, "encoders": 1, "decoders": 1, "queries": 5},
    "backbone.options": {"stages": 1},
    "backbone.width": 4,
    "backbone.pretrained": "none",
}


def hooked(task, function):
    return type("Hooked", (task,), {"__module__": __name__, "build_augmentation": lambda self: function})


def samples_of(task, function, split="train", **settings):
    config = stepcell.resolve(task.config_class(), settings)
    return hooked(task, function)(config, quiet=True).samples(split)


def draws(samples, count=12):
    return [samples.sample(seed % len(samples), np.random.default_rng(seed)) for seed in range(count)]


def with_validation(root):
    """The flags for a set and for one of the same layout, with other pictures, that validates."""
    for file in shutil.copytree(root, Path(f"{root}-val")).rglob("*.png"):
        with Image.open(file) as picture:
            size = picture.size
        Image.fromarray(texture(5)).resize(size).save(file)
    return {"data": str(root), "val_data": f"{root}-val"}


def write_coco(root, picture, categories, objects):
    root.mkdir(exist_ok=True)
    Image.fromarray(picture).save(root / "a.png")
    image = {"id": 1, "file_name": "a.png", "width": picture.shape[1], "height": picture.shape[0]}
    objects = [{"id": n + 1, "image_id": 1, **item} for n, item in enumerate(objects)]
    labels = {"images": [image], "categories": categories, "annotations": objects}
    (root / "labels.json").write_text(json.dumps(labels))
    return with_validation(root)


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    picture, objects = np.zeros((80, 96, 3), np.uint8), []
    for n, (x1, y1, x2, y2) in enumerate(SQUARES.tolist()):
        picture[y1:y2, x1:x2, n] = 255
        objects.append({"category_id": n % 2 + 1, "bbox": [x1, y1, x2 - x1, y2 - y1], "iscrowd": n // 2})
    classes = [{"id": 1, "name": "red"}, {"id": 2, "name": "green"}]
    return write_coco(tmp_path_factory.mktemp("squares"), picture, classes, objects) | {"image_size": 96}


def write_figure(root, names=JOINTS, labelled=(2, 2, 2, 2, 2)):
    picture = np.zeros((80, 96, 3), np.uint8)
    for point, colour in zip(POINTS.tolist(), COLOURS, strict=True):
        cv2.circle(picture, point, 4, colour, -1)
    keypoints = np.c_[POINTS, labelled].ravel().tolist()
    objects = [{"category_id": 1, "bbox": [22, 10, 54, 58], "keypoints": keypoints}]
    data = write_coco(root, picture, [{"id": 1, "name": "figure", "keypoints": names}], objects)
    return data | FIXED_CROP | {"input_size": [64, 64]}


def write_pictures(folder, pictures):
    folder.mkdir(parents=True)
    for n, picture in enumerate(pictures):
        Image.fromarray(picture).save(folder / f"{n}.png")
    return str(folder)


def texture(side=48):
    return np.random.default_rng(0).integers(40, 200, (side, side, 3), np.uint8)


def write_pairs(root, given, target):
    write_pictures(root / "input", [given])
    write_pictures(root / "target", [target])
    return with_validation(root)


def mirrored(sample):
    width, changes = sample.picture.shape[1], {"picture": sample.picture[:, ::-1]}
    if sample.boxes is not None:
        changes["boxes"] = sample.boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [width, 0, width, 0]
    if sample.joints is not None:
        changes["joints"] = sample.joints * [-1, 1, 1] + [width - 1, 0, 0]
    if sample.mask is not None:
        changes["mask"] = sample.mask[:, ::-1]
    return sample.replace(**changes)


def cropped_and_mirrored(sample, rng):
    left, top = rng.integers(0, 20, 2)
    boxes = sample.boxes - [left, top, left, top]
    joints = None if sample.joints is None else sample.joints - [left, top, 0]
    return mirrored(sample.replace(picture=sample.picture[top:, left:], boxes=boxes, joints=joints))


def mirrored_without_red(sample, rng):
    """In place, and with draws that all pictures of a sample must share."""
    sample.picture[...] *= rng.uniform([0, 0.7, 0.7], [0, 1, 1]).astype(np.float32)
    return mirrored(sample) if rng.random() < 0.5 else sample


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
        pytest.importorskip("albumentations")
        return runpy.run_path(str(ROOT / "examples/augment.py"))


def assert_boxes_fit(samples):
    """Each colour's pixels fill the box of its class, or the crowd region."""
    for planes, boxes, labels, crowds, *_ in draws(samples):
        picture = samples.canvas.picture(planes)
        found = [boxes[labels == 1], boxes[labels == 2], crowds[crowds.any(1)]]
        for channel, labelled in enumerate(found):
            y, x = np.nonzero(picture[..., channel] > 140)
            drawn = [[x.min(), y.min(), x.max() + 1, y.max() + 1]] if len(x) else np.zeros((0, 4))
            np.testing.assert_allclose(labelled, drawn, atol=1.5)


@pytest.mark.parametrize("settings", [{}, {"two_view": True}, {"augment.flip_vertical": 0.5, **DETR}])
def test_boxes_and_crowds_follow_the_picture(squares, settings):
    samples = samples_of(DetectionTrainer, cropped_and_mirrored, **squares, **settings)
    assert_boxes_fit(samples)
    assert len({tuple(map(np.shape, sample)) for sample in draws(samples)}) == 1


def test_the_second_view_and_detrs_size_are_of_the_augmented_picture(squares):
    def left_half(sample, rng):
        return sample.replace(picture=sample.picture[:, :40])

    [(first, *_, second)] = draws(
        samples_of(DetectionTrainer, left_half, **squares, **STILL, two_view=True), 1
    )
    np.testing.assert_array_equal(first[:, :, 40:], second[:, :, 40:])
    assert np.corrcoef(first.ravel(), second.ravel())[0, 1] > 0.9
    assert draws(samples_of(DetectionTrainer, left_half, **squares, **DETR), 1)[0][-1].tolist() == [40, 80]


def test_tiles_are_augmented_one_by_one(squares):
    sizes = set()

    def augment(sample, rng):
        sizes.add(sample.picture.shape)
        return mirrored(sample)

    samples = samples_of(DetectionTrainer, augment, **squares | {"image_size": 64}, **STILL, tile=64)
    plain = samples_of(DetectionTrainer, None, **squares | {"image_size": 64}, **STILL, tile=64)
    for ours, theirs in zip(draws(samples), draws(plain), strict=True):
        np.testing.assert_array_equal(ours[0], theirs[0][..., ::-1])
        np.testing.assert_array_equal(ours[1][ours[2] > 0, 0], 64 - theirs[1][theirs[2] > 0, 2])
    assert sizes == {(64, 64, 3)}


@pytest.mark.parametrize(("count", "objects", "crowds"), [(0, 0, 0), (7, 7, 0), (13, 10, 3), (40, 10, 9)])
def test_no_added_box_becomes_background(squares, count, objects, crowds):
    added = [[2 * n, 5, 2 * n + 9, 20] for n in range(count)]
    samples = samples_of(
        DetectionTrainer, lambda s, rng: s.replace(boxes=added, labels=[1] * count), **squares, **STILL
    )
    [(_, boxes, labels, regions)] = draws(samples, 1)
    assert boxes[labels == 2].tolist() == added[:objects] and regions.any(1).sum() == crowds
    for box in added[objects:]:
        assert ((regions[:, :2] <= box[:2]) & (regions[:, 2:] >= box[2:])).all(1).any()


def test_detr_takes_a_compiled_step_and_check_draws_the_result(squares, tmp_path):
    task, settings = hooked(DetectionTrainer, cropped_and_mirrored), squares | DETR | {"batch_size": 2}
    result, _ = fit(tmp_path / "run", trainer=task, **settings, steps=1, mode="graph")
    assert result.history["train"][0]["giou"] > 0
    red = hooked(DetectionTrainer, lambda s, rng: s.replace(picture=s.picture * 0 + np.uint8([201, 3, 102])))
    settings |= {"mode": "pynative", "out": str(tmp_path / "check")}
    red(stepcell.resolve(red.config_class(), settings, "check"), quiet=True).check()
    sheet = np.array(Image.open(tmp_path / "check/samples.png").convert("RGB"), int)
    assert (np.abs(sheet - [201, 3, 102]).max(2) < 3).mean() > 0.2


def colours_at_joints(samples):
    """For each draw, the number of the dot under each heat map's centre; None where a joint does not train."""
    found = set()
    for planes, maps, trained in draws(samples):
        picture = samples.framing.picture(planes)
        mass = np.maximum(maps.sum((1, 2)), 1e-9)
        y, x = (np.rint(maps.sum(axis) @ (4 * np.arange(16) + 1.5) / mass).astype(int) for axis in (2, 1))
        colours = [tuple(255 * (colour > 127)) for colour in picture[y, x]]
        found.add(tuple(COLOURS.index(c) if on else None for c, on in zip(colours, trained, strict=True)))
    return found


def swapped_by_hand(sample, rng):
    sample = mirrored(sample)
    return sample.replace(joints=sample.joints[:, [0, 2, 1, 4, 3]])


def half_turn(sample, rng):
    boxes, joints = (
        [96, 80, 96, 80] - sample.boxes[:, [2, 3, 0, 1]],
        sample.joints * [-1, -1, 1] + [95, 79, 0],
    )
    return sample.replace(picture=sample.picture[::-1, ::-1], boxes=boxes, joints=joints)


@pytest.mark.parametrize(
    ("function", "labelled", "dots"),
    [
        (lambda s, rng: mirrored(s), [2] * 5, (0, 2, 1, 4, 3)),
        (swapped_by_hand, [2] * 5, (0, 2, 1, 4, 3)),
        (lambda s, rng: mirrored(s), [2, 2, 2, 2, 0], (0, 2, 1, None, 3)),
        (swapped_by_hand, [2, 2, 2, 2, 0], (0, 2, 1, None, 3)),
        (lambda s, rng: mirrored(s), [2, 2, 2, 0, 0], (0, 2, 1, None, None)),
        (swapped_by_hand, [2, 2, 2, 0, 0], (0, 2, 1, None, None)),
        (half_turn, [2] * 5, (0, 1, 2, 3, 4)),
        (lambda s, rng: s.replace(picture=s.picture[:50]), [2] * 5, (0, 1, 2, None, None)),
        # These train unchanged.
        (lambda s, rng: mirrored(s), [2, 2, 0, 0, 0], (0, 1, None, None, None)),
        (lambda s, rng: s.replace(picture=s.picture[:5]), [2] * 5, (0, 1, 2, 3, 4)),
    ],
)
def test_joints_follow_the_picture_and_keep_their_sides(tmp_path, function, labelled, dots):
    assert colours_at_joints(
        samples_of(PoseTrainer, function, **write_figure(tmp_path, JOINTS, labelled))
    ) == {dots}


def test_a_mirror_needs_the_flip_pairs(tmp_path):
    figure = write_figure(tmp_path, list("abcde"))
    with pytest.raises(InputError, match=r"^build_augmentation: .*mirrors.*--flip_pairs"):
        draws(samples_of(PoseTrainer, lambda s, rng: mirrored(s), **figure))
    assert colours_at_joints(samples_of(PoseTrainer, half_turn, **figure)) == {(0, 1, 2, 3, 4)}


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    root = write_people(tmp_path_factory.mktemp("people"), ["Ann", "Bob", "Cem", "Dee", "Eve", "Fay"], each=6)
    return {"data": str(root), "net.name": "r9", "net.width": 4, "input_size": [16, 8], "batch_size": 8}


def test_faces_may_be_changed_in_place_and_resized(people):
    def augment(sample, rng):
        sample.picture[...] = 255 - sample.picture
        return sample.replace(picture=np.tile(sample.picture[:1, :1], (5, 7, 1)))

    samples = samples_of(FaceTrainer, augment, **people, **{"augment.light": 0.0, "augment.erase": 0.0})
    corner = samples.faces.images.read(samples.faces.rows[-1])[0, 0]
    for _ in range(2):  # the second from the cache
        face, label = samples.sample(len(samples) - 1, np.random.default_rng(0))
        assert face.shape == (3, 16, 8) and label == samples.faces.labels[-1]
        np.testing.assert_allclose(face[:, 9, 3] * 127.5 + 127.5, 255 - corner, atol=0.01)


def test_a_class_that_the_network_lacks_is_refused(people, squares):
    for task, data, label in (
        (FaceTrainer, people, 6),
        (FaceTrainer, people, -1),
        (DetectionTrainer, squares, 2),
    ):
        samples = samples_of(task, lambda s, rng, label=label: s.replace(labels=s.labels * 0 + label), **data)
        with pytest.raises(InputError, match=f"^build_augmentation: returned the class {label}"):
            draws(samples)


@pytest.fixture(scope="module")
def restoration(tmp_path_factory):
    """For each kind of data: the task, its settings, and how far a sample's input is from fitting its target."""
    root, target = tmp_path_factory.mktemp("restoration"), texture()
    smooth = cv2.resize(texture(6), (48, 48))
    stills = with_validation(write_pictures(root / "stills", [smooth]))
    write_pictures(root / "frames/clip", [smooth + 10 * t for t in range(3)])
    frames = with_validation(root / "frames")
    halved = write_pairs(root / "halved", target // 2, target)
    small = write_pairs(root / "small", cv2.resize(target, (24, 24), interpolation=cv2.INTER_AREA), target)
    write_pictures(root / "holes/images", [target])
    write_pictures(root / "holes/masks", [np.uint8(255) * (target[..., 1] == target[..., 1] // 2 * 2)])
    holes = with_validation(root / "holes")
    write_pictures(root / "video/target/clip", [np.roll(target, 2 * t, 1) for t in range(3)])
    write_pictures(
        root / "video/input/clip",
        [np.roll(np.array(Image.fromarray(target).reduce(2)), t, 1) for t in range(3)],
    )
    video = with_validation(root / "video")

    def shrunk(given, target):
        return given - target.reshape(*given.shape[:-1], 2, -1, 2).mean((-3, -1))

    denoising, editing = {"channels": 3, "patch": 16, "stride": 16}, {"channels": 3, "patch": 8}
    x2, clips = editing | {"scale": 2}, {"preset": "basicvsr", "frames": 3}
    return {
        "made noise": (DenoisingTrainer, stills | denoising | {"sigma": 1}, lambda a, b: a - b),
        "real noise": (DenoisingTrainer, halved | denoising, lambda a, b: a - b / 2),
        "bicubic": (EditingTrainer, stills | x2, shrunk),
        "degraded": (EditingTrainer, stills | x2 | {"degrade": [{"noise": 1}]}, shrunk),
        "small inputs": (EditingTrainer, small | x2, shrunk),
        "blur": (EditingTrainer, stills | editing | {"job": "restore", "blur": 0.5}, lambda a, b: a - b),
        "pairs": (EditingTrainer, halved | editing | {"job": "restore"}, lambda a, b: a - b / 2),
        "strokes": (
            EditingTrainer,
            stills | editing | {"job": "inpaint"},
            lambda a, b: a[:3] - b * (1 - a[3]),
        ),
        "masks": (EditingTrainer, holes | editing | {"job": "inpaint"}, lambda a, b: a[:3] - b * (1 - a[3])),
        "video": (EditingTrainer, frames | x2 | clips, shrunk),
        "video pairs": (EditingTrainer, video | x2 | clips, shrunk),
        "triplets": (
            EditingTrainer,
            frames | editing | {"preset": "ifrnet", "patch": 16},
            lambda a, b: (a[:3] + a[3:]) / 2 - b,
        ),
    }


KINDS = [
    "made noise",
    "real noise",
    "bicubic",
    "degraded",
    "small inputs",
    "blur",
    "pairs",
    "strokes",
    "masks",
    "video",
    "video pairs",
    "triplets",
]


@pytest.mark.parametrize("kind", KINDS)
def test_an_input_still_fits_its_target(restoration, kind):
    task, settings, misfit = restoration[kind]
    samples = samples_of(task, mirrored_without_red, **settings)
    before = draws(samples)
    for given, target in before:
        assert np.abs(misfit(given, target)).max() < 0.025
        assert not target[..., 0, :, :].any() and target[..., 1, :, :].min() > 0.1
    np.testing.assert_equal(draws(samples), before)  # The cache is as it was.
    assert (
        samples_of(task, mirrored_without_red, "val", **settings)
        .sample(0, np.random.default_rng(0))[1][..., 0, :, :]
        .all()
    )
    np.testing.assert_equal(*(draws(samples_of(task, f, **settings)) for f in (None, lambda s, rng: s)))


def test_an_images_own_holes_follow_it(restoration):
    task, settings, _ = restoration["masks"]
    for given, target in draws(samples_of(task, lambda s, rng: mirrored(s), **settings)):
        np.testing.assert_array_equal(given[3], np.rint(target[1] * 255) % 2 == 0)


def test_the_frames_of_a_clip_change_alike(restoration):
    task, settings, _ = restoration["video"]
    for _, target in draws(samples_of(task, mirrored_without_red, **settings)):
        assert np.abs(target[0] + target[2] - 2 * target[1]).max() < 0.01


def test_small_inputs_move_only_by_their_own_pixels(restoration):
    task, settings, misfit = restoration["small inputs"]
    for pair in draws(samples_of(task, lambda s, rng: s.replace(picture=s.picture[2:, 4:]), **settings)):
        assert np.abs(misfit(*pair)).max() < 0.01
    with pytest.raises(InputError, match=r"^build_augmentation: .*resamples.*targets alone"):
        draws(samples_of(task, lambda s, rng: s.replace(picture=s.picture[1:]), **settings))


def test_a_closure_resumes_to_the_bit_with_other_workers(restoration, tmp_path):
    class Dimmed(DenoisingTrainer):
        def build_augmentation(self):
            return lambda s, rng: s.replace(picture=s.picture * rng.uniform(1 / self.config.patch, 1))

    settings = restoration["real noise"][1] | {"net.width": 4, "net.depth": 3, "batch_size": 2, "steps": 4}
    settings |= {"deterministic": True, "save_every": 2}
    fit(tmp_path / "whole", trainer=Dimmed, **settings)
    fit(tmp_path / "plain", trainer=DenoisingTrainer, **settings)
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    shutil.rmtree(tmp_path / "resumed/checkpoints/step-00000004")
    for name in ("model.safetensors", "result.json"):
        (tmp_path / "resumed" / name).unlink()
    _, events = fit(tmp_path / "resumed", trainer=Dimmed, **settings, resume=True, workers=2)
    assert "step-00000002" in notices(events)
    whole, plain, resumed = (weights(tmp_path / run) for run in ("whole", "plain", "resumed"))
    np.testing.assert_equal(resumed, whole)
    assert any((plain[name] != whole[name]).any() for name in whole)


def test_albumentations_moves_boxes_and_joints(example, squares, tmp_path):
    A, wrap = example["A"], example["from_albumentations"]
    moves = A.Affine(scale=(0.8, 1.1), translate_percent=(-0.05, 0.05))
    assert_boxes_fit(samples_of(DetectionTrainer, wrap(A.RandomCrop(70, 80), A.D4(), moves), **squares))
    samples = samples_of(PoseTrainer, wrap(A.HorizontalFlip(), A.Rotate(20, p=1)), **write_figure(tmp_path))
    assert colours_at_joints(samples) == {(0, 1, 2, 3, 4), (0, 2, 1, 4, 3)}
    np.testing.assert_equal(draws(samples), draws(samples))
    with pytest.raises(InputError, match=r"^build_augmentation: returned a Compose"):
        draws(samples_of(DetectionTrainer, A.Compose([A.D4()]), **squares))


@pytest.mark.parametrize("kind", ["real noise", "small inputs", "masks", "video pairs", "triplets"])
def test_albumentations_keeps_inputs_and_targets_together(example, restoration, kind):
    A, (task, settings, misfit) = example["A"], restoration[kind]
    augment = example["from_albumentations"](A.D4(), A.ChannelShuffle(), A.ChannelDropout(p=1))
    for given, target in draws(samples_of(task, augment, **settings)):
        assert np.abs(misfit(given, target)).max() < 0.01 and target.min() == 0


@pytest.mark.filterwarnings("error:Got processor")
def test_albumentations_changes_a_face_and_keeps_its_identity(example, people):
    settings = people | {"augment.light": 0.0, "augment.erase": 0.0}
    grey = samples_of(FaceTrainer, example["from_albumentations"](example["A"].ToGray(p=1)), **settings)
    plain = samples_of(FaceTrainer, None, **settings)
    for (face, label), (coloured, identity) in zip(draws(grey), draws(plain), strict=True):
        assert label == identity and not np.ptp(face, axis=0).any() and np.ptp(coloured, axis=0).any()
