"""Faster R-CNN as torchvision and as MindSpore's model zoo save it."""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepcell.nets.architectures import Arrays, Published, Settings, Shapes, by_rules
from stepcell.nets.backbones.resnet import backbone_path, resnet_settings, torchvision_name
from stepcell.nets.detection.coco import class_facts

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
    return {"net.torchvision": True, **sizes, **_ANCHORS}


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
_ZOO_LAYERS = {
    r"fpn_n(?:ec|ce)k\.lateral_convs_list\.(\d)": r"neck.laterals.\1",  # older files spell it "ncek"
    r"fpn_n(?:ec|ce)k\.fpn_convs_list\.(\d)": r"neck.outputs.\1",
    rf"{_ZOO_RPN}\.rpn_conv": "rpn.hidden.0",
    rf"{_ZOO_RPN}\.rpn_cls": "rpn.logits",
    rf"{_ZOO_RPN}\.rpn_reg": "rpn.deltas",
    r"rcnn\.shared_fc_0": "head.hidden.0",
    r"rcnn\.shared_fc_1": "head.hidden.2",
    r"rcnn\.cls_scores": "head.logits",
    r"rcnn\.reg_scores": "head.deltas",
}


def from_model_zoo(weights: Arrays) -> Arrays:
    """A zoo Faster R-CNN or ResNet under our names and in our layout. Other weights pass through."""
    landmark = "layer1.0.conv1.weight"
    prefixes = [name.removesuffix(landmark) for name in weights if name.endswith(landmark)]
    if not prefixes:
        return weights
    backbone = min(prefixes, key=len)  # an optimizer's moments add their prefix to the network's
    paths = {name: _zoo_path(name, backbone) for name in weights}
    found = {path: weights[name] for name, path in paths.items() if path}
    is_detector = {"neck.outputs.0.weight", "head.hidden.0.weight"} <= set(found)
    return found | _zoo_head(found) if is_detector else found


def _zoo_head(found: Arrays) -> Arrays:
    """The zoo keeps dense weights as (in, out)."""
    head = {path: value.T for path, value in found.items() if path.startswith("head.")}
    head["head.hidden.0.weight"] = _regrouped(
        head["head.hidden.0.weight"], len(found["neck.outputs.0.weight"])
    )
    if len(head.get("head.deltas.bias", ())) == 4 * len(head.get("head.logits.bias", ())):
        # Older files have deltas for the background too.
        head |= {path: value[4:] for path, value in head.items() if path.startswith("head.deltas.")}
    return head


def _zoo_path(name: str, backbone: str) -> str | None:
    if name.startswith(backbone) and (path := backbone_path(name.removeprefix(backbone))):
        return f"backbone.{path}"
    return by_rules(_ZOO_LAYERS)(name.removeprefix(backbone.removesuffix("backbone.")), None)


def _zoo_name(path: str, network: Any) -> str | None:
    """What `from_model_zoo` calls a tensor, whose path here ends as in PyTorch."""
    name = torchvision_name(path.removeprefix("backbone."), network) if path.startswith("backbone.") else None
    return f"backbone.{backbone_path(name)}" if name else path


def _zoo_settings(shapes: Shapes) -> Settings:
    """Whatever its anchors: the file only starts a training, and an RPN that does not fit starts afresh."""
    rpn, first = shapes[f"{_ZOO_RPN}.rpn_cls.weight"], shapes["rcnn.shared_fc_0.weight"]
    return _sizes(shapes, "backbone.", 3, rpn[1], *first[::-1])


MODEL_ZOO = Published(
    title="Faster R-CNN (MindSpore's model zoo)",
    landmarks=("rcnn.shared_fc_0.weight", f"{_ZOO_RPN}.rpn_cls.weight", "backbone.conv1.weight"),
    detect=_zoo_settings,
    name=_zoo_name,
    defaults={**_ANCHORS, **_TEST_TIME, "image_size": 1280, "aspect": 1280 / 768},
    imported=lambda arrays, network: from_model_zoo(arrays),
    inexact=(
        "The zoo pools and places boxes up to half a cell differently, and its resnet_v1_50 strides in other "
        "layers than resnet_v1.5_50, which a file does not show."
    ),
)
