"""The detection task from end to end, on a tiny detector."""

import json
import runpy
import shutil
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
from box_formats import CLASSES, write_coco, write_voc
from commands import ROOT, stepcell
from safetensors.numpy import load_file

from stepcell.datasets.labels.formats.coco import read_coco, read_results
from stepcell.kernels.fastpath import accelerate
from stepcell.nets.detection.boxes import overlaps
from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import stack
from stepcell.runtime.state import state_of
from stepcell.trainers.configs.layers import resolve
from stepcell.trainers.detection.config import DetectionConfig
from stepcell.trainers.detection.trainer import DetectionTrainer
from stepcell.trainers.detection.weights import for_classes

TINY = {
    "backbone.width": 4,
    "backbone.pretrained": "none",
    "net.pyramid": 8,
    "net.head": 16,
    "net.bins": 2,
    "net.proposals": 20,
    "targets.proposals": 20,
    "targets.rois": 8,
    "image_size": 80,
    "mode": "pynative",
}
SMALL_DETR = {"width": 8, "heads": 2, "hidden": 8, "encoders": 1, "decoders": 2, "queries": 5}


def trainer(verb="train", **settings):
    given = {key: str(value) if isinstance(value, Path) else value for key, value in settings.items()}
    return DetectionTrainer(resolve(DetectionConfig, given, verb), quiet=True)


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("coco"))


@pytest.fixture(scope="module")
def run(coco, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    trainer(**TINY, data=coco, out=out, steps=4, save_every=2, val_every=4, deterministic=True).fit()
    return out


def test_r50_fpn_has_the_published_parameter_count():
    paper = trainer("export", preset="paper", classes=[f"class {i}" for i in range(80)])
    paper._facts = {"classes": paper.config.classes, "aspect": 1.0}
    network = paper.build_network()
    sizes = {path: value.size for path, value in state_of(network).items() if "moving_" not in path}
    assert sum(sizes.values()) == 41_753_056
    assert network.proposals.anchors.shape == (245_520, 4)


def test_the_quick_preset_has_anchors_for_small_and_large_objects(coco):
    anchors = trainer(**{"backbone.width": 4}, data=coco).build_network().proposals.anchors
    boxes = ms.Tensor([[[0, 0, 12, 12], [50, 50, 150, 75], [80, 0, 240, 256], [0, 0, 320, 256]]], ms.float32)
    assert overlaps(anchors[None], boxes).asnumpy().max(1).min() > 0.45


def test_a_run_logs_four_terms_and_scores_each_class(run):
    first = json.loads((run / "metrics.jsonl").read_text().splitlines()[0])
    assert first["loss"] == pytest.approx(
        sum(first[t] for t in ("rpn_class", "rpn_box", "roi_class", "roi_box"))
    )
    assert first["rpn_class"] == pytest.approx(np.log(2), abs=0.05)
    result = json.loads((run / "result.json").read_text())
    assert list(result["details"]) == CLASSES
    again = trainer("eval", weights=run / "model.safetensors", out=run / "eval").evaluate()
    assert again.metrics == pytest.approx(result["metrics"], abs=1e-4)


def test_resuming_is_exact(run, tmp_path):
    out = Path(shutil.copytree(run, tmp_path / "run"))
    shutil.rmtree(max((out / "checkpoints").glob("step-*")))
    (out / "model.safetensors").unlink()
    trainer(out=out, resume=True).fit()
    np.testing.assert_equal(load_file(out / "model.safetensors"), load_file(run / "model.safetensors"))


def test_every_head_gets_a_gradient_in_two_view_training(coco):
    task = trainer(**TINY, data=coco, two_view=True)
    ms.set_seed(0)
    loss = task.build_loss(task.build_network()).set_train()
    accelerate(loss, threads=1)
    batch = [
        ms.Tensor(x)
        for x in stack([task.samples("train").sample(i, np.random.default_rng(i)) for i in (0, 1)])
    ]
    weights = {path: value for path, value in state_of(loss).items() if value.requires_grad}
    terms = loss(*batch)
    assert list(terms)[4:] == ["domain", "reconstruction", "diversity", "consistency"]
    assert all(0 < float(term) < np.inf for term in terms.values())
    gradients = ms.grad(lambda: sum(loss(*batch).values()), None, list(weights.values()))()
    dead = [path for path, gradient in zip(weights, gradients, strict=True) if not gradient.asnumpy().any()]
    # A coarse level may have no anchor among those drawn.
    assert [path for path in dead if ".neck.outputs." not in path] == []
    assert sum(".views." in path for path in weights) == 3 * (10 + 8)


def test_images_without_objects_train_as_negatives(coco):
    task = trainer(**TINY, data=coco)
    empty = stack([task.samples("train").sample(1, np.random.default_rng(0))] * 2)
    terms = {
        name: float(x) for name, x in task.build_loss(task.build_network())(*map(ms.Tensor, empty)).items()
    }
    assert terms["rpn_box"] == terms["roi_box"] == 0 < min(terms["rpn_class"], terms["roi_class"])


def ideal_ap(task):
    samples, predictor, metric = task.samples("val"), task.build_predictor(None), task.build_metric()
    drawn = [samples.sample(index, None) for index in range(len(samples))]
    found = [metric.record(i, x, predictor.decode(x, predictor.ideal(x))) for i, x in enumerate(drawn)]
    return metric.summarise(found).metrics["ap"]


def test_true_boxes_come_back_through_transforms_decoder_and_metric(coco):
    assert ideal_ap(trainer(data=coco, image_size=208, aspect=0.7)) == pytest.approx(1)


def test_true_boxes_come_back_on_real_data(data):
    assert ideal_ap(trainer(data=data / "tiny_coco")) >= 0.99


def test_validation_without_the_models_classes_is_refused(run, tmp_path):
    for file in write_voc(tmp_path).glob("*/*.xml"):
        file.write_text(file.read_text().replace("<name>", "<name>other "))
    with pytest.raises(InputError, match="hold no object of the model's classes"):
        trainer("eval", weights=run / "model.safetensors", val_data=tmp_path, out=tmp_path / "out").evaluate()


def test_predict_carries_a_files_own_ids(run, coco, tmp_path):
    document = json.loads((coco / "annotations/instances_val2017.json").read_text())
    document["annotations"] = []
    for record in document["images"] + document["categories"]:
        record["id"] += 40
    listed = Path(shutil.copytree(coco / "val2017", tmp_path / "val"), "list.json")
    listed.write_text(json.dumps(document))
    file, *pictures = trainer(
        "predict", weights=run / "model.safetensors", input=listed, out=tmp_path / "out"
    ).predict()
    results = json.loads(file.read_text())
    assert {(r["image_id"], r["file_name"]) for r in results} == {(41, "d.png"), (42, "e.png")}
    assert all(CLASSES[r["category_id"] - 41] == r["category_name"] for r in results)
    assert [picture.name for picture in pictures if picture.is_file()] == ["d.jpg", "e.jpg"]
    assert len(read_results(file, read_coco(listed)).boxes) == len(results)


def test_the_onnx_example_gets_the_boxes_of_predict(run, coco, tmp_path):
    pytest.importorskip("onnxruntime")
    photo, common = (
        coco / "val2017/d.png",
        {"weights": run / "model.safetensors", "image_size": 96, "max_detections": 5, "draw_score": 0},
    )
    model, _ = trainer("export", **common, format="onnx", out=tmp_path).export()
    ours = json.loads(trainer("predict", **common, input=photo, out=tmp_path / "p").predict()[0].read_text())
    theirs = runpy.run_path(str(ROOT / "examples/onnx_detector.py"))["detect"](model, photo)
    assert [r["category_name"] for r in theirs] == [r["category_name"] for r in ours] != []
    np.testing.assert_allclose([r["bbox"] for r in theirs], [r["bbox"] for r in ours], atol=0.02)


def test_the_export_comparison_allows_swapped_rows_but_no_wrong_ones(coco):
    rng, difference = np.random.default_rng(0), trainer(data=coco).build_predictor(None).difference
    boxes, scores = rng.random((1, 100, 3, 4)), rng.random((1, 100, 3))
    assert difference((boxes, scores), (boxes[:, ::-1], scores[:, ::-1])) == 0
    assert difference((boxes, scores), (boxes + 1e-3, scores)) == pytest.approx(1e-3)
    assert difference((boxes, scores), (boxes, scores * (np.arange(100) > 4)[:, None])) > 0.1


def test_fine_tuning_keeps_the_output_layers_of_known_classes_only():
    weights = {
        "head.logits.bias": np.arange(4),
        "head.deltas.bias": np.arange(12),
        "rpn.logits.bias": np.zeros(3),
    }
    kept = for_classes(weights, ["a", "b", "c"], ["c", "a"])
    assert kept["head.logits.bias"].tolist() == [0, 3, 1]
    assert kept["head.deltas.bias"].tolist() == [8, 9, 10, 11, 0, 1, 2, 3]
    assert list(for_classes(weights, ["a", "b", "c"], ["a", "b", "x"])) == ["rpn.logits.bias"]
    assert list(for_classes(weights, None, ["a"])) == ["rpn.logits.bias"]


def test_two_ranks_train_from_one_pack(coco, tmp_path):
    flags = [part for key, value in TINY.items() for part in (f"--{key}", value)]
    out, packs = tmp_path / "run", tmp_path / "packs"
    stepcell(
        "detection",
        *flags,
        "--data",
        coco,
        "--steps",
        2,
        "--ranks",
        2,
        "--mindrecord_dir",
        packs,
        "--out",
        out,
    )
    result = json.loads((out / "result.json").read_text())
    assert result["steps"] == 2 and len(list(packs.iterdir())) == 2
    alone = trainer("eval", weights=out / "model.safetensors", out=tmp_path / "eval").evaluate()
    assert alone.metrics == pytest.approx(result["metrics"], abs=1e-4)


def test_true_boxes_come_back_through_tiles_and_at_an_images_own_shape(coco):
    assert ideal_ap(trainer(data=coco, tile=32)) == pytest.approx(1)
    assert ideal_ap(trainer(data=coco, short_side=50, **{"net.torchvision": True})) == pytest.approx(1)


def test_detr_trains_on_tiles_and_exports(coco, tmp_path):
    settings = {
        "net.name": "detr",
        "net.options": SMALL_DETR,
        "backbone.depth": 18,
        "backbone.options": {"stages": 1},
    }
    settings |= {"backbone.width": 4, "backbone.pretrained": "none", "image_size": 32, "mode": "pynative"}
    result = trainer(**settings, data=coco, out=tmp_path / "run", steps=2, val_every=2, tile=48).fit()
    first = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])
    assert first["loss"] == pytest.approx(sum(first[term] for term in ("class", "l1", "giou", "auxiliary")))
    model = tmp_path / "run/model.safetensors"
    again = trainer("eval", weights=model, out=tmp_path / "eval").evaluate()
    assert again.metrics == pytest.approx(result.metrics, abs=1e-4)
    for kind in ("onnx", "mindir"):
        _, about = trainer("export", weights=model, format=kind, out=tmp_path / kind).export()
        assert [x["shape"] for x in json.loads(about.read_text())["tensors"]["inputs"]][1] == [1, 2]


class Floored(ms.nn.Cell):
    """A backbone that rounds its maps' sides down."""

    strides, channels = (16, 32), (4, 6)

    def __init__(self):
        super().__init__()
        self.fine = ms.nn.Conv2d(3, 4, 16, 16, pad_mode="valid")
        self.coarse = ms.nn.Conv2d(4, 6, 2, 2, pad_mode="valid")

    def construct(self, x):
        return self.fine(x), self.coarse(self.fine(x))


@pytest.mark.parametrize("flag", ["net.name", "backbone.name"])
def test_any_backbone_gets_a_pyramid_of_its_own_strides(coco, flag):
    task = trainer(
        **TINY | {flag: f"{__name__}:Floored", "backbone.pretrained": "imagenet"}, data=coco, aspect=1
    )
    network = task.build_network()
    assert task.initial_weights(network) == {}
    assert network.proposals.anchors.shape[0] == 3 * (5 * 5 + 2 * 2 + 1)
    batch = stack([task.samples("train").sample(0, np.random.default_rng(0))])
    assert all(np.isfinite(float(x)) for x in task.build_loss(network)(*map(ms.Tensor, batch)).values())


@pytest.mark.parametrize("preset", ["quick", "detr"])
def test_both_detectors_take_mobilenet(coco, preset):
    light = {"backbone.name": "mobilenetv3_small", "backbone.pretrained": "none", "image_size": 72}
    task = trainer(
        **light, preset=preset, data=coco, **{"net.options": SMALL_DETR} if preset == "detr" else {}
    )
    batch = stack([task.samples("train").sample(0, np.random.default_rng(0))])
    assert all(
        0 <= float(x) < np.inf for x in task.build_loss(task.build_network())(*map(ms.Tensor, batch)).values()
    )


@pytest.mark.parametrize("preset", DetectionConfig.PRESETS)
def test_every_preset_without_data_is_a_short_demo_that_downloads_nothing(preset):
    config = resolve(DetectionConfig, {"preset": preset})
    assert config.steps <= 2000 and config.image_size <= 96 and config.backbone.from_scratch
