"""Another detector's weights, made to fit: the MindSpore model zoo's names, and other classes."""

import logging
import re
from collections.abc import Sequence

import numpy as np

from stepcell.nets.backbones.resnet import backbone_path
from stepcell.runtime.state import Weights

log = logging.getLogger(__name__)

OUTPUT_LAYERS = ("head.logits.", "head.deltas.")
_ZOO_LAYERS = {
    r"fpn_n(?:ec|ce)k\.lateral_convs_list\.(\d)": r"neck.laterals.\1",  # older files spell it "ncek"
    r"fpn_n(?:ec|ce)k\.fpn_convs_list\.(\d)": r"neck.outputs.\1",
    r"rpn_with_loss\.rpn_convs_list\.0\.rpn_conv": "rpn.hidden.0",
    r"rpn_with_loss\.rpn_convs_list\.0\.rpn_cls": "rpn.logits",
    r"rpn_with_loss\.rpn_convs_list\.0\.rpn_reg": "rpn.deltas",
    r"rcnn\.shared_fc_0": "head.hidden.0",
    r"rcnn\.shared_fc_1": "head.hidden.2",
    r"rcnn\.cls_scores": "head.logits",
    r"rcnn\.reg_scores": "head.deltas",
}


def from_model_zoo(weights: Weights) -> Weights:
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


def _zoo_head(found: Weights) -> Weights:
    """The zoo keeps dense weights as (in, out), and flattens RoIs with their channels first."""
    head = {path: value.T for path, value in found.items() if path.startswith("head.")}
    first, channels = head["head.hidden.0.weight"], len(found["neck.outputs.0.weight"])
    by_channel = first.reshape(len(first), channels, -1)
    head["head.hidden.0.weight"] = by_channel.swapaxes(1, 2).reshape(first.shape)
    if len(head.get("head.deltas.bias", ())) == 4 * len(head.get("head.logits.bias", ())):
        # Older files have deltas for the background too.
        head |= {path: value[4:] for path, value in head.items() if path.startswith("head.deltas.")}
    return head


def for_classes(weights: Weights, known: Sequence[str] | None, wanted: Sequence[str]) -> Weights:
    """Keep the class and box layers if they cover the `wanted` classes, else drop them.

    Foreign weights name no classes, so their count has to decide.
    """
    if "head.logits.bias" not in weights:
        return weights
    if known is None and len(weights["head.logits.bias"]) == 1 + len(wanted):
        log.info("The weights name no classes. Taking theirs to be these %d, in the same order.", len(wanted))
        return weights
    if known is None or not set(wanted) <= set(known):
        log.info("The weights are for other classes, so the class and box layers start afresh.")
        return {path: value for path, value in weights.items() if not path.startswith(OUTPUT_LAYERS)}
    places = np.array([known.index(name) for name in wanted])
    rows = {"logits": np.append(0, places + 1), "deltas": (4 * places[:, None] + np.arange(4)).ravel()}
    outputs = [path for path in weights if path.startswith(OUTPUT_LAYERS)]
    return weights | {path: weights[path][rows[path.split(".")[1]]] for path in outputs}


def _zoo_path(name: str, backbone: str) -> str | None:
    if name.startswith(backbone) and (path := backbone_path(name.removeprefix(backbone))):
        return f"trunk.{path}"
    layer, _, leaf = name.removeprefix(backbone.removesuffix("backbone.")).rpartition(".")
    for pattern, ours in _ZOO_LAYERS.items():
        if match := re.fullmatch(pattern, layer):
            return f"{match.expand(ours)}.{leaf}"
    return None
