"""DETR as transformers and as its authors save it."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stepcell.nets.architectures import Arrays, Published, Settings, Shapes, by_rules, count
from stepcell.nets.backbones.resnet import resnet_settings, torchvision_name
from stepcell.nets.detection.coco import class_facts
from stepcell.runtime.errors import InputError

_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "out_proj"}
_JOINED = re.compile(r"(.*)\.in_proj_(weight|bias)")


def _form(
    title: str,
    parts: Mapping[str, str],
    layer: Mapping[str, str],
    rearranged: Callable[[Arrays], Arrays] = dict,
    **rest: Any,
) -> Published:
    """`parts` are the other code's names for the network's parts, and `layer` for those in each layer."""
    whole, within = by_rules(parts), by_rules(layer)

    def name(path: str, network: Any) -> str | None:
        part, _, below = path.partition(".")
        if part == "backbone":
            return (theirs := torchvision_name(below, network)) and f"{parts[part]}.{theirs}"
        if part not in ("encoder", "decoder"):
            return whole(path, network)
        number, _, below = below.partition(".")
        below = re.sub("|".join(_PROJECTIONS), lambda match: _PROJECTIONS[match[0]], below)
        return f"{parts[part]}.{number}.{within(below, network) or within(f'{part}.{below}', network)}"

    def detect(shapes: Shapes) -> Settings:
        queries, width = shapes[parts["queries"]]
        layers = {f"{p}s": count(shapes, rf"{parts[p]}\.(\d+)\.") for p in ("encoder", "decoder")}
        hidden = shapes[f"{parts['decoder']}.0.{layer['feed.0']}.bias"][0]
        sizes = {"width": width, "hidden": hidden, "queries": queries, **layers, "temperature": 10_000.0}
        backbone = {"backbone.name": "resnet", **resnet_settings(shapes, f"{parts['backbone']}.")}
        return {"net.options": sizes, **backbone, "backbone.options": {"stages": 4}}

    def imported(arrays: Arrays, network: Any) -> Arrays:
        if network.heads_assumed and network.queries.shape[1] != 256:
            options = detect({name: array.shape for name, array in arrays.items()})["net.options"]
            raise InputError(
                "--weights: is a DETR of another width than the published one, and shapes do not tell its attention "
                f"heads. Give their number, as in --net.options '{json.dumps({'heads': 8, **options})}'."
            )
        return rearranged(arrays)

    logits = f"{parts['head.logits']}.bias"
    return Published(
        title=title,
        landmarks=(parts["queries"], logits, f"{parts['backbone']}.conv1.weight"),
        detect=detect,
        name=name,
        defaults={"short_side": 800, "image_size": 1333, "nms_iou": 1.0, "min_score": 0.0},
        facts=lambda shapes: class_facts(shapes[logits][0] - 1, first_id=0),
        imported=imported,
        **rest,
    )


def _split_projections(arrays: Arrays) -> Arrays:
    """PyTorch's attention layer holds those of the queries, keys and values as one matrix."""
    split = {name: array for name, array in arrays.items() if not _JOINED.fullmatch(name)}
    for match in filter(None, map(_JOINED.fullmatch, arrays)):
        thirds = zip("qkv", np.array_split(arrays[match[0]], 3), strict=True)
        split |= {f"{match[1]}.{letter}_proj.{match[2]}": third for letter, third in thirds}
    return split


def _without_counters(arrays: Arrays, network: Any) -> Arrays:
    """A frozen BatchNorm counts no batches."""
    return {name: array for name, array in arrays.items() if not name.endswith("num_batches_tracked")}


_HUB_PARTS = {
    "backbone": "model.backbone.conv_encoder.model",
    "project": "model.input_projection",
    "queries": "model.query_position_embeddings.weight",
    "encoder": "model.encoder.layers",
    "decoder": "model.decoder.layers",
    "head.norm": "model.decoder.layernorm",
    "head.logits": "class_labels_classifier",
    **{f"head.boxes.{2 * i}": f"bbox_predictor.layers.{i}" for i in range(3)},
}
_HUB_LAYER = {
    "attention": "self_attn",
    "attention_norm": "self_attn_layer_norm",
    "cross": "encoder_attn",
    "cross_norm": "encoder_attn_layer_norm",
    "feed.0": "fc1",
    "feed.2": "fc2",
    "feed_norm": "final_layer_norm",
}
HUB = _form("DETR (transformers)", _HUB_PARTS, _HUB_LAYER, exported=_without_counters)
# Version 5 still reads and writes the names above, but its `state_dict()` has others.
TRANSFORMERS_5 = _form(
    "DETR (transformers 5)",
    _HUB_PARTS | {"backbone": "model.backbone.model"},
    {"attention.out_proj": "self_attn.o_proj", "cross.out_proj": "encoder_attn.o_proj"}
    | _HUB_LAYER
    | {"feed.0": "mlp.fc1", "feed.2": "mlp.fc2"},
)
AUTHORS = _form(
    "DETR (its authors')",
    {
        "backbone": "backbone.0.body",
        "project": "input_proj",
        "queries": "query_embed.weight",
        "encoder": "transformer.encoder.layers",
        "decoder": "transformer.decoder.layers",
        "head.norm": "transformer.decoder.norm",
        "head.logits": "class_embed",
        **{f"head.boxes.{2 * i}": f"bbox_embed.layers.{i}" for i in range(3)},
    },
    {
        "attention": "self_attn",
        "attention_norm": "norm1",
        "cross": "multihead_attn",
        "cross_norm": "norm2",
        "feed.0": "linear1",
        "feed.2": "linear2",
        "encoder.feed_norm": "norm2",
        "decoder.feed_norm": "norm3",
    },
    rearranged=_split_projections,
)
