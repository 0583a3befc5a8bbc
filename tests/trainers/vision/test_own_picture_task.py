"""What a subclass gets from the public vision layer."""

import json
from pathlib import Path

import attrs
import numpy as np
import pytest
import tifffile
from mindspore import nn
from PIL import Image
from video_files import first_frame, save_video

import stepcell
from stepcell.nets.architectures import architecture
from stepcell.nets.restoration.enlarge import Nearest
from stepcell.runtime.locate import locate
from stepcell.runtime.state import snapshot, state_of
from stepcell.weights.formats.pytorch import write_pytorch
from stepcell.weights.published import their_names

EXAMPLE = Path(__file__).parents[3] / "examples/segment.py"
SMALL = {
    "backbone": {"pretrained": "none", "options": {"dim": 64, "blocks": 2, "patch": 4, "grid": 8}},
    "crop": 32,
}


def segment(verb="train", **settings):
    kind = locate(f"{EXAMPLE}:Segment")
    return kind(stepcell.resolve(kind.config_class(), settings, verb), quiet=True)


def scene(number, values=(0, 128, 255), size=(40, 48)):
    """Blocks that are red, green or blue by their class."""
    rng = np.random.default_rng(number)
    labels = rng.integers(3, size=(size[0] // 8, size[1] // 8)).repeat(8, 0).repeat(8, 1)
    return (np.eye(3)[labels] * 150 + rng.integers(50, size=(*size, 3))).astype(np.uint8), np.uint8(values)[
        labels
    ]


def save(root, count, picture="images/{}.png", mask="masks/{}.png", first=0, **options):
    for number in range(first, first + count):
        for name, pixels in zip((picture, mask), scene(number, **options), strict=True):
            (path := root / name.format(number)).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)
    return root


def test_the_example_is_short_and_public():
    lines = EXAMPLE.read_text().splitlines()
    assert len(lines) <= 70 and [line for line in lines if "import" in line and "stepcell" in line] == [
        "import stepcell"
    ]


def test_the_example_trains_writes_masks_and_an_overlay_and_exports(tmp_path):
    data, (picture, truth) = save(tmp_path / "data", 10), scene(99, size=(64, 96))
    assert segment(**SMALL, data=data, out=tmp_path / "run", steps=60, lr=0.01).fit().metrics["miou"] > 0.7
    (tmp_path / "new").mkdir()
    Image.fromarray(picture).save(tmp_path / "new/a.png")
    save_video(tmp_path / "new/b.mp4", [picture] * 2)
    model = stepcell.load(tmp_path / "run/best.safetensors")
    written = model.predict(tmp_path / "new", tmp_path / "out")
    names = ["results.json", "pictures/a.jpg", "masks/a.png", "pictures/b.mp4", "b.jsonl"]
    assert written == [tmp_path / "out" / name for name in names]
    mask = np.array(Image.open(written[2]))
    assert (mask == truth).mean() > 0.8 and (np.uint8([0, 128, 255])[model(picture).labels] == mask).all()
    assert {row["name"]: row["pixels"] for row in json.loads(written[0].read_text())}["128"] == (
        mask == 128
    ).sum()
    assert (
        np.abs(first_frame(written[3]).to_ndarray(format="rgb24") - model(picture).plot().astype(int)).mean()
        < 20
    )
    assert (
        stepcell.load(tmp_path / "run/best.safetensors", tile=64)(picture).labels == model(picture).labels
    ).mean() > 0.9
    pytest.importorskip("onnxruntime")
    exported = segment(
        "export", weights=tmp_path / "run/best.safetensors", format="onnx", out=tmp_path / "x"
    ).export()
    about = json.loads(exported[-1].read_text())
    assert (about["task"], about["classes"]) == ("segment", ["0", "128", "255"])
    assert about["preprocessing"]["mean"] == [0.485, 0.456, 0.406]


@pytest.mark.parametrize(
    ("picture", "mask"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("JPEGImages/{}.png", "SegmentationClass/{}.png"),
        ("imgs/{}.png", "masks/{}_mask.gif"),
        ("{}.png", "{}_mask.png"),
        ("a/img/{}.png", "a/ground_truth/{}.png"),
    ],
)
def test_the_layouts_of_masks(tmp_path, picture, mask, caplog):
    trainer = segment(data=save(tmp_path, 10, picture, mask))
    assert (len(trainer.samples("train")), trainer.facts["classes"]) == (9, ["0", "128", "255"])
    [held_out], (_, labels) = [trainer.samples("val").source(0)], trainer.samples("val").sample(0, None)
    np.testing.assert_array_equal(np.uint8([0, 128, 255])[labels], scene(int(Path(held_out).stem))[1])
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(
    ("picture", "mask"),
    [("{0}/images", "{0}/masks"), ("images/{0}", "annotations/{0}"), ("{0}", "{0}_masks")],
)
def test_a_split_of_the_layout_validates(tmp_path, picture, mask):
    for split, first, count in (("train", 0, 4), ("val", 4, 3)):
        save(tmp_path, count, picture.format(split) + "/{}.png", mask.format(split) + "/{}.png", first)
    assert [len(segment(data=tmp_path).samples(split)) for split in ("train", "val")] == [4, 3]


@pytest.mark.parametrize(
    ("values", "classes"),
    [
        ((0, 1, 255), ["0", "1"]),
        ((0, 0, 255), ["0", "255"]),
        (((0, 0, 0), (128, 0, 0), (224, 224, 192)), ["#000000", "#800000"]),
    ],
)
def test_which_values_are_classes(tmp_path, values, classes):
    trainer = segment(data=save(tmp_path, 4, values=values))
    _, labels = trainer.samples("val").sample(0, None)
    stored = np.atleast_3d(scene(int(Path(trainer.samples("val").source(0)).stem), values)[1])
    assert trainer.facts["classes"] == classes and (labels == -1).any() == (classes != ["0", "255"])
    np.testing.assert_array_equal(
        stepcell.Mask(labels, classes, None).values()[labels >= 0], stored[labels >= 0]
    )


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda mask: mask.unlink(), r"images/1\.png: has no mask"),
        (lambda mask: Image.new("L", (8, 8)).save(mask), r"masks/1\.png is 8x8, but .* is 48x40"),
    ],
)
def test_bad_masks_are_named(tmp_path, harm, message):
    harm(save(tmp_path, 4) / "masks/1.png")
    with pytest.raises(stepcell.InputError, match=message):
        segment(data=tmp_path).samples("train")


def test_soft_masks_are_refused(tmp_path):
    for mask in save(tmp_path, 4).glob("masks/*"):
        Image.fromarray(np.resize(np.arange(256, dtype=np.uint8), (40, 48))).save(mask)
    with pytest.raises(stepcell.InputError, match="256 values, as soft edges"):
        segment(data=tmp_path).samples("train")


def test_a_folder_for_each_class(tmp_path):
    class Classify(stepcell.PictureTrainer):
        build_network = build_loss = None

        def build_dataset(self, split):
            return self.pictures(split, 16)

    for number in range(10):
        save(tmp_path, 1, f"{('cat', 'dog')[number % 2]}/{{}}.png", ".masks/{}.png", number)
    trainer = Classify(stepcell.PictureConfig(data=tmp_path))
    samples = trainer.samples("train")
    found = [
        (samples.sample(index, None), Path(samples.source(index)).parent.name)
        for index in range(len(samples))
    ]
    assert len(found) == 9 and trainer.facts["classes"] == ["cat", "dog"]
    assert all(
        (image.shape, trainer.facts["classes"][label]) == ((3, 16, 16), name)
        for (image, label), name in found
    )


def test_a_backbone_brings_its_weights_wherever_it_lies(tmp_path):
    config = stepcell.BackboneConfig(width=4)
    theirs = stepcell.build_backbone(config)
    weights, names = snapshot(state_of(theirs)), their_names(architecture("resnet").published[0], theirs)
    file = write_pytorch(tmp_path / "resnet.pth", {name: weights[path] for path, name in names.items()})
    trainer = segment(**{"backbone.width": 4, "backbone.pretrained": file})
    found = trainer.initial_weights(nn.SequentialCell(nn.ReLU(), trainer.build_network()))
    expected = {
        f"1.backbone.{path}": array for path, array in weights.items() if not path.startswith("stages.3")
    }
    np.testing.assert_equal(dict(found), expected)


@pytest.mark.parametrize("tile", [None, 32])
def test_the_bare_predictor_restores_at_the_pictures_depth(tmp_path, tile):
    stack = np.random.default_rng(0).integers(0, 4096, (2, 40, 70), np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", stack)
    predictor = stepcell.PicturePredictor(Nearest(2), stepcell.PictureConfig(tile=tile))
    [result] = predictor.predict(tmp_path, tmp_path / "out")
    np.testing.assert_array_equal(tifffile.imread(result), stack.repeat(2, 1).repeat(2, 2))


def test_a_result_of_ones_own_is_listed_and_a_slip_is_named(tmp_path):
    @attrs.frozen
    class Brightness(stepcell.Found):
        value: float

        def records(self):
            return [{"brightness": self.value}]

    class Meter(stepcell.PicturePredictor):
        returns = Brightness

        def prepare(self, image):
            return (np.float32([image.mean()]),)

        def result(self, item, predictions):
            return Brightness(float(predictions[0][0]))

    Image.new("RGB", (8, 8), (7, 7, 7)).save(tmp_path / "a.png")
    [listed] = Meter(nn.Identity(), stepcell.PictureConfig()).predict(tmp_path / "a.png", tmp_path / "out")
    assert json.loads(listed.read_text()) == [{"file": "a.png", "brightness": 7}]
    del Meter.result
    with pytest.raises(stepcell.InputError, match="gave ndarray, but the predictor `returns` Brightness"):
        Meter(nn.Identity(), stepcell.PictureConfig()).predict(tmp_path / "a.png", tmp_path / "out")


def test_mean_iou_by_hand():
    metric, truth = stepcell.MeanIoU(["a", "b", "absent"]), np.array([[0, 0, 1, 1, -1]])
    scores = np.eye(3)[np.array([[0, 1, 1, 1, 0]])].transpose(2, 0, 1)
    assert metric.summarise([metric.record(0, (None, truth), scores)]).metrics["miou"] == pytest.approx(
        (1 / 2 + 2 / 3) / 2
    )
