"""Published detectors, against outputs of torchvision and transformers that benchmarks/parity/detection.py recorded."""

import ast
import re
import runpy
from types import SimpleNamespace

import numpy as np
import pytest
from box_formats import write_voc
from commands import ROOT
from PIL import Image

from stepcell.datasets.detection.canvas import Canvas, OwnShapeCanvas
from stepcell.nets.detection.coco import class_facts
from stepcell.runtime.errors import InputError
from stepcell.trainers.configs.layers import resolve
from stepcell.trainers.detection.config import DetectionConfig
from stepcell.trainers.detection.trainer import DetectionTrainer
from stepcell.trainers.detection.weights import for_classes
from stepcell.weights.formats.pytorch import write_pytorch
from stepcell.weights.published import state_dict

parity = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks/parity/detection.py")))
RECORDED = np.load(ROOT / "tests/formats/detection.npz")
NARROW_DETR = {
    "net.options": {"heads": 8, "width": 32, "hidden": 48, "queries": 6, "encoders": 1, "decoders": 2}
}


def weights_of(case):
    return parity.seeded(ast.literal_eval(RECORDED[f"{case}/shapes"].item().decode()))


def renamed(weights, *rules):
    for pattern, replacement in rules:
        weights = {re.sub(pattern, replacement, name): array for name, array in weights.items()}
    return weights


def as_on_the_hub(weights):
    return renamed(weights, ("backbone", "backbone.conv_encoder"), ("o_proj", "out_proj"), (r"mlp\.", ""))


def as_its_authors_save_it(weights):
    weights = renamed(
        weights,
        (r"model\.backbone\.model", "backbone.0.body"),
        (r"model\.input_projection", "input_proj"),
        (r"model\.query_position_embeddings", "query_embed"),
        (r"^model\.", "transformer."),
        ("class_labels_classifier", "class_embed"),
        ("bbox_predictor", "bbox_embed"),
        ("layernorm", "norm"),
        ("self_attn_layer_norm", "norm1"),
        ("encoder_attn_layer_norm", "norm2"),
        (r"(encoder\.layers\.\d\.)final_layer_norm", r"\1norm2"),
        ("final_layer_norm", "norm3"),
        ("encoder_attn", "multihead_attn"),
        ("o_proj", "out_proj"),
        (r"mlp\.fc", "linear"),
    )
    for name in [name for name in weights if ".q_proj." in name]:
        thirds = [weights.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        weights[name.replace("q_proj.", "in_proj_")] = np.concatenate(thirds)
    return weights


@pytest.mark.parametrize(
    ("case", "saved", "exported"),
    [
        ("fasterrcnn", dict, dict),
        ("fasterrcnn_coco_v1", parity.older_names, None),
        ("detr", dict, as_on_the_hub),
        ("detr", as_on_the_hub, None),
        ("detr", as_its_authors_save_it, None),
    ],
)
def test_a_published_file_gives_its_references_boxes(case, saved, exported, tmp_path):
    weights = weights_of(case)
    write_pytorch(tmp_path / "model.pth", saved(weights))
    model, rows = parity.own_output(case, tmp_path / "model.pth", **NARROW_DETR if case == "detr" else {})
    assert parity.difference(rows, RECORDED[f"{case}/output"]) < 1e-4
    assert dict(zip(model.class_ids, model.classes, strict=True))[90] == "toothbrush"
    if exported:
        _, back = state_dict(model.network, model.config)
        assert {name for name in back if not name.endswith("_tracked")} == set(exported(weights))
        for name, array in exported(weights).items():
            used = slice(4 if "bbox_pred." in name else 0, None)
            np.testing.assert_array_equal(back[name][used], array[used])


def test_the_heads_of_a_detr_of_another_width_are_not_guessed(tmp_path):
    write_pytorch(tmp_path / "model.pth", weights_of("detr"))
    with pytest.raises(InputError, match=r"attention heads.*--net\.options '.\"heads\": 8, \"width\": 32"):
        parity.own_output("detr", tmp_path / "model.pth")


def test_our_own_conventions_are_not_exported_as_torchvisions():
    task = DetectionTrainer(resolve(DetectionConfig, {"backbone.width": 4}, "train"), quiet=True)
    task._facts = {"classes": ["cat"], "aspect": 1.0}
    with pytest.raises(InputError, match="torchvision True"):
        state_dict(task.build_network(), task.config)


def test_cocos_names_and_ids_are_the_data_sets_own(data):
    from pycocotools.coco import COCO

    facts = class_facts(91, first_id=0)
    used = {
        i: name for i, name in zip(facts["class_ids"], facts["classes"], strict=True) if "unused" not in name
    }
    categories = COCO(data / "tiny_coco/annotations/instances_val2017.json").cats
    assert used == {i: category["name"] for i, category in categories.items()}


@pytest.mark.parametrize(
    ("torchvision", "size", "placed", "canvas"),
    [
        (False, (640, 427), (1199, 800), (1199, 800)),
        (False, (480, 640), (800, 1066), (800, 1066)),
        (False, (1000, 300), (1333, 399), (1333, 399)),
        (True, (480, 640), (800, 1066), (800, 1088)),
    ],
)
def test_a_published_detector_sees_each_image_at_its_own_shape(torchvision, size, placed, canvas):
    usual = OwnShapeCanvas.like(Canvas.of(1333, 4 / 3, (0,) * 3, (1,) * 3), 800, 1333, torchvision)
    own, found = usual.view(*size)
    assert (found, (own.width, own.height)) == (placed, canvas)


@pytest.mark.parametrize(("detr", "expected"), [(False, [0, 3, 12, 1]), (True, [2, 1, 0, 3])])
def test_the_rows_of_known_classes_stay_beside_those_of_new_ones(detr, expected):
    weights = {"head.logits.bias": np.arange(4), "queries" if detr else "head.deltas.bias": np.arange(12)}
    fresh = {"head.logits.bias": 10 + np.arange(4), "head.deltas.bias": 20 + np.arange(12)}
    adapted = for_classes(weights, ["a", "b", "c"], ["C", "x", "a"], fresh)
    assert adapted["head.logits.bias"].tolist() == expected
    assert detr or adapted["head.deltas.bias"].tolist() == [8, 9, 10, 11, 24, 25, 26, 27, 0, 1, 2, 3]


def test_a_coco_model_is_scored_on_data_with_some_of_its_classes(tmp_path):
    write_pytorch(tmp_path / "model.pth", weights_of("detr"))
    for file in write_voc(tmp_path / "voc").glob("*/*.xml"):
        file.write_text(re.sub("<name>.*?</name>", "<name>hair drier</name>", file.read_text()))
    settings = {
        "weights": str(tmp_path / "model.pth"),
        "data": str(tmp_path / "voc"),
        "short_side": 64,
        **NARROW_DETR,
    }
    result = DetectionTrainer(
        resolve(DetectionConfig, settings | {"out": str(tmp_path / "out")}, "eval"), quiet=True
    ).evaluate()
    assert list(result.details) == ["hair drier"]
    assert {"curves.png", "confusion.png", "errors.csv", "scores.csv"} <= {
        f.name for f in tmp_path.glob("out/*")
    }

    tuning = resolve(DetectionConfig, settings, "train")
    assert (tuning.lr, tuning.steps, tuning.clip_norm, tuning.optimizer.rates["backbone"]) == (
        1e-4,
        800,
        0.1,
        0.1,
    )


def test_a_coco_model_exports_without_data_and_is_not_scored_on_the_demo(tmp_path):
    write_pytorch(tmp_path / "model.pth", weights_of("detr"))
    settings = {"weights": str(tmp_path / "model.pth"), "short_side": 48, "image_size": 64, **NARROW_DETR}
    given = settings | {"format": "onnx", "export_nms": True, "draw_score": 0, "out": str(tmp_path / "out")}
    trainer = DetectionTrainer(resolve(DetectionConfig, given, "export"), quiet=True)
    model, _ = trainer.export()
    Image.new("RGB", (40, 30), "red").save(tmp_path / "red.png")
    found = runpy.run_path(str(ROOT / "examples/onnx_detector.py"))["detect"](model, tmp_path / "red.png")
    assert found
    assert {box["category_name"] for box in found} <= set(trainer.classes)
    with pytest.raises(InputError, match="no object of the model's classes"):
        trainer.build_metric()
