"""Faster R-CNN as torchvision and as MindSpore's model zoo save it."""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepcell.nets.architectures import Arrays, Published, Settings, Shapes, by_rules
from stepcell.nets.backbones.resnet import resnet_settings, torchvision_name
from stepcell.nets.detection.coco import USED_CLASSES, class_facts

NORM_EPSILON = 1e-5  # of our BatchNorm, and of torchvision's unless it has loaded the COCO_V1 weights
_TEST_TIME = {"net.candidates": 1000, "net.proposals": 1000}
_ANCHORS = {"net.anchor_scale": 8.0, "net.anchor_ratios": [0.5, 1.0, 2.0], "net.bin_samples": 2}


def _sizes(shapes: Shapes, backbone: str, anchors: int, pyramid: int, head: int, pooled: int) -> Settings:
    bins = math.isqrt(pooled // pyramid)
    if anchors != 3 or bins**2 * pyramid != pooled:
        raise ValueError("Other anchors or pooling than the published ones cannot be told from shapes.")
    sizes = {"net.pyramid": pyramid, "net.head": head, "net.bins": bins}
    return {"backbone.name": "resnet", **resnet_settings(shapes, backbone), **sizes}


def _regrouped(weight: NDArray[Any], groups: int) -> NDArray[Any]:
    """Others flatten a RoI by channel, then bin, and we by bin, then channel. `groups` counts the outer one."""
    return weight.reshape(len(weight), groups, -1).swapaxes(1, 2).reshape(weight.shape)


# torchvision

_FIRST, _LOGITS = "roi_heads.box_head.fc6.weight", "roi_heads.box_predictor.cls_score.bias"
_DELTAS = [f"roi_heads.box_predictor.bbox_pred.{leaf}" for leaf in ("weight", "bias")]
_OLDER = re.compile(r"(backbone\.fpn\.\w+\.\d|rpn\.head\.conv)\.(weight|bias)")
_beyond_backbone = by_rules(
    {
        r"neck\.laterals\.(\d)": r"backbone.fpn.inner_blocks.\1.0",
        r"neck\.outputs\.(\d)": r"backbone.fpn.layer_blocks.\1.0",
        r"rpn\.hidden\.0": "rpn.head.conv.0.0",
        r"rpn\.logits": "rpn.head.cls_logits",
        r"rpn\.deltas": "rpn.head.bbox_pred",
        r"head\.hidden\.0": "roi_heads.box_head.fc6",
        r"head\.hidden\.2": "roi_heads.box_head.fc7",
        r"head\.logits": "roi_heads.box_predictor.cls_score",
        r"head\.deltas": "roi_heads.box_predictor.bbox_pred",
    }
)


def _torchvision_name(path: str, network: Any) -> str | None:
    if path.startswith("backbone."):
        return (name := torchvision_name(path.removeprefix("backbone."), network)) and f"backbone.body.{name}"
    return _beyond_backbone(path, network)


def _torchvision_settings(shapes: Shapes) -> Settings:
    sizes = _sizes(shapes, "backbone.body.", *shapes["rpn.head.cls_logits.weight"][:2], *shapes[_FIRST])
    return {"net.torchvision": True, "backbone.form": "torchvision", **sizes, **_ANCHORS}


def _from_torchvision(arrays: Arrays, network: Any) -> Arrays:
    """Files with the names from before version 0.13 descend from COCO_V1, whose BatchNorm has no epsilon."""
    found = {}
    for name, array in arrays.items():
        if older := _OLDER.fullmatch(name):
            name = f"{older[1]}{'.0.0' if name.startswith('rpn') else '.0'}.{older[2]}"
        found[name] = array
    if "rpn.head.conv.weight" in arrays:
        for name in [name for name in found if name.endswith("running_var")]:
            scale, variance = name.replace("running_var", "weight"), np.maximum(found[name], 1e-30)
            found[scale] = found[scale] * np.sqrt(1 + NORM_EPSILON / variance)
    found[_FIRST] = _regrouped(found[_FIRST], found["rpn.head.cls_logits.weight"].shape[1])
    return found | {name: found[name][4:] for name in _DELTAS if name in found}  # the background's are unused


def _to_torchvision(arrays: Arrays, network: Any) -> Arrays:
    deltas = {name: np.concatenate([np.zeros_like(arrays[name][:4]), arrays[name]]) for name in _DELTAS}
    return arrays | deltas | {_FIRST: _regrouped(arrays[_FIRST], network.pool.bins**2)}


TORCHVISION = Published(
    title="Faster R-CNN (torchvision)",
    landmarks=(_FIRST, _LOGITS, "rpn.head.cls_logits.weight", "backbone.body.conv1.weight"),
    detect=_torchvision_settings,
    name=_torchvision_name,
    defaults={**_TEST_TIME, "short_side": 800, "image_size": 1333},
    facts=lambda shapes: class_facts(shapes[_LOGITS][0] - 1, first_id=1),
    imported=_from_torchvision,
    exported=_to_torchvision,
)

# The model zoo

_ZOO_RPN = "rpn_with_loss.rpn_convs_list.0"
_ZOO_DENSE = {
    r"hidden\.0": "shared_fc_0",
    r"hidden\.2": "shared_fc_1",
    "logits": "cls_scores",
    "deltas": "reg_scores",
}
_ZOO_FIRST, _ZOO_LOGITS = "rcnn.shared_fc_0.weight", "rcnn.cls_scores.bias"
_zoo_beyond_backbone = by_rules(
    {
        r"neck\.laterals": "fpn_neck.lateral_convs_list",
        r"neck\.outputs": "fpn_neck.fpn_convs_list",
        r"rpn\.hidden\.0": f"{_ZOO_RPN}.rpn_conv",
        r"rpn\.logits": f"{_ZOO_RPN}.rpn_cls",
        r"rpn\.deltas": f"{_ZOO_RPN}.rpn_reg",
        **{rf"head\.{ours}": f"rcnn.{theirs}" for ours, theirs in _ZOO_DENSE.items()},
    }
)


def _zoo_name(path: str, network: Any) -> str | None:
    if not path.startswith("backbone."):
        return _zoo_beyond_backbone(path, network)
    name = torchvision_name(path.removeprefix("backbone."), network)
    return name and f"backbone.{name}".replace("downsample.0", "conv_down_sample").replace(
        "downsample.1", "bn_down_sample"
    )


def _zoo_settings(shapes: Shapes) -> Settings:
    """Whatever its anchors: those are the user's to give, and in training an RPN that does not fit starts afresh."""
    sizes = _sizes(shapes, "backbone.", 3, shapes[f"{_ZOO_RPN}.rpn_cls.weight"][1], *shapes[_ZOO_FIRST][::-1])
    return {"net.zoo": True, **sizes}


def _from_zoo(arrays: Arrays, network: Any) -> Arrays:
    """Its dense weights are (in, out). Older files misspell the neck, and have deltas for the background too."""
    found = {
        name.replace("ncek", "neck"): x.T if name.startswith("rcnn.") else x for name, x in arrays.items()
    }
    found[_ZOO_FIRST] = _regrouped(found[_ZOO_FIRST], found[f"{_ZOO_RPN}.rpn_cls.weight"].shape[1])
    rows = 4 * (len(found[_ZOO_LOGITS]) - 1)
    return found | {name: x[-rows:] for name, x in found.items() if name.startswith("rcnn.reg_scores")}


def _to_zoo(arrays: Arrays, network: Any) -> Arrays:
    arrays = arrays | {_ZOO_FIRST: _regrouped(arrays[_ZOO_FIRST], network.pool.bins**2)}
    return {name: x.T if name.startswith("rcnn.") else x for name, x in arrays.items()}


MODEL_ZOO = Published(
    title="Faster R-CNN (MindSpore's model zoo)",
    landmarks=(_ZOO_FIRST, f"{_ZOO_RPN}.rpn_cls.weight", "backbone.conv1.weight"),
    detect=_zoo_settings,
    name=_zoo_name,
    defaults={**_ANCHORS, **_TEST_TIME, "image_size": 1280, "aspect": 1280 / 768, "backbone.form": "zoo"},
    facts=lambda shapes: (
        dict(USED_CLASSES) if shapes[_ZOO_LOGITS] == (1 + len(USED_CLASSES["classes"]),) else {}
    ),
    assumed={
        "backbone.form": "The file does not show its backbone's form. For resnet_v1_50, give --backbone.form zoo_v1; "
        "the script's others are taken as they are."
    },
    imported=_from_zoo,
    exported=_to_zoo,
)
