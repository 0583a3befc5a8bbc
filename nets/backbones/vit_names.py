"""The published vision transformers: sizes, names on the hub, and their tensors in transformers and timm."""

import math
import re
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from stepcell.nets.architectures import Arrays, Published, Settings, Shapes, by_rules, count
from stepcell.runtime.errors import InputError

SIZES = {
    "tiny": (192, 12),
    "small": (384, 12),
    "base": (768, 12),
    "large": (1024, 24),
    "giant": (1536, 40),
}
"""The channels and the blocks."""

_USUAL_SIZE = {"dinov2": "small", "vit": "base"}
_HEAD_DEPTH = 64


@attrs.frozen(kw_only=True)
class Sizes:
    dim: int
    """The channels of a token."""
    blocks: int
    heads: int
    hidden: int
    """The units of each feed-forward block."""
    gated: bool
    """Whether those blocks are SwiGLU's, and not GELU's."""
    patch: int
    grid: int
    """The patches along a side in pre-training."""
    registers: int
    layer_scale: bool
    epsilon: float
    antialias: bool
    """Whether the position codes are smoothed as they are resized."""
    centred: bool
    """Whether the weights expect colours from -1 to 1. The input has ImageNet's normalisation all the same."""


def sizes_of(name: str, options: Mapping[str, Any]) -> Sizes:
    """The sizes of a published network, changed by `options`."""
    own, is_dino = dict(options), name == "dinov2"
    size, known = own.pop("size", _USUAL_SIZE[name]), attrs.fields_dict(Sizes)
    if size not in SIZES:
        raise InputError(f"--backbone.options: size must be one of {', '.join(SIZES)}, not {size}.")
    for option, value in own.items():
        if option not in known:
            raise InputError(
                f"--backbone.options: {name} has no {option}. It has size, pyramid, {', '.join(known)}."
            )
        kind: Any = known[option].type
        least = 0 if option == "registers" else 1
        if not isinstance(value, kind) or (kind is int and value < least):
            raise InputError(f"--backbone.options: {option} cannot be {value!r}.")
    dim = own.get("dim", SIZES[size][0])
    gated = own.get("gated", is_dino and size == "giant")
    by_timm = not is_dino and size in ("tiny", "small")  # which Google has not published on the hub
    usual = {
        "dim": dim,
        "blocks": SIZES[size][1],
        "heads": max(dim // _HEAD_DEPTH, 1),
        "hidden": -(-dim // 3) * 8 if gated else 4 * dim,
        "gated": gated,
        "patch": 14 if is_dino else 16,
        "grid": 37 if is_dino else 14,
        "registers": 0,
        "layer_scale": is_dino,
        "epsilon": 1e-6 if is_dino or by_timm else 1e-12,
        "antialias": by_timm or bool(own.get("registers")),
        "centred": not is_dino,
    }
    sizes = Sizes(**usual | own)
    if sizes.dim % sizes.heads:
        raise InputError(
            f"--backbone.options: dim, {sizes.dim}, must be a multiple of the {sizes.heads} heads."
        )
    return sizes


def name_on_hub(settings: Any) -> str:
    name, options = settings.name, {k: v for k, v in settings.options.items() if k != "pyramid"}
    size, sizes = options.get("size", _USUAL_SIZE[name]), sizes_of(name, options)
    if sizes.dim != SIZES[size][0] or size == ("tiny" if name == "dinov2" else "giant"):
        raise ValueError(f"options: no {name} of {sizes.dim} channels is published")
    if name == "dinov2":
        return f"facebook/dinov2{'-with-registers' if sizes.registers else ''}-{size}"
    if size in ("base", "large"):
        return f"google/vit-{size}-patch{sizes.patch}-224"
    return f"timm/vit_{size}_patch{sizes.patch}_224.augreg_in21k_ft_in1k"


def _form(library: str, parts: Mapping[str, str], block: Mapping[str, str], **rest: Any) -> Published:
    """`parts` are the library's names for the network's parts, and `block` for those in each block."""
    whole, within = by_rules(parts), by_rules(block)
    first = f"{parts['blocks']}.0."

    def name(path: str, network: Any) -> str | None:
        if not path.startswith("blocks."):
            return whole(path, network)
        _, number, below = path.split(".", 2)
        return f"{parts['blocks']}.{number}.{within(below, network)}"

    def detect(shapes: Shapes) -> Settings:
        dim, colours, patch, _ = shapes[f"{parts['embedding.patches']}.weight"]
        if colours != 3 or any(re.search(r"dist|[qk]_norm|norm_pre|rel", key) for key in shapes):
            raise ValueError("a relative of ViT with further parts, such as DeiT or CLIP")
        is_dino = first + block.get("attention_scale", "") in shapes
        hidden = shapes[f"{first}{block['feed.2']}.weight"][1]
        options: dict[str, float] = {
            "dim": dim,
            "blocks": count(shapes, rf"{parts['blocks']}\.(\d+)\."),
            "hidden": hidden,
            "gated": shapes.get(f"{first}{block['feed.0']}.weight") != (hidden, dim),
            "patch": patch,
            "grid": math.isqrt(shapes[parts["embedding.positions"]][1]),
            "registers": shapes.get(parts["embedding.registers"], (1, 0))[1],
        }
        options |= {"heads": 16} if dim == 1280 else {}  # ViT-Huge, the one whose heads are deeper
        options |= {"antialias": library == "timm" or bool(options["registers"])}
        options |= {"epsilon": 1e-6 if is_dino or library == "timm" else 1e-12}
        return {"backbone.name": "dinov2" if is_dino else "vit", "backbone.options": options}

    return Published(
        title=f"a vision transformer ({library})",
        landmarks=(
            parts["embedding.class_token"],
            f"{parts['embedding.patches']}.weight",
            f"{first}{block['feed_norm']}.weight",
            f"{first}{block['feed.2']}.weight",
            f"{first}{block['attention.out']}.weight",
        ),
        detect=detect,
        name=name,
        **rest,
    )


def _from_timm(arrays: Arrays, network: Any) -> Arrays:
    """Queries, keys and values share a matrix. With registers, the class token already holds its position."""
    split = {name: array for name, array in arrays.items() if ".qkv." not in name}
    for name in arrays.keys() - split.keys():
        thirds = zip(("query", "key", "value"), np.array_split(arrays[name], 3), strict=True)
        split |= {name.replace("qkv", part): third for part, third in thirds}
    if math.isqrt(codes := arrays["pos_embed"].shape[1]) ** 2 == codes:
        split["pos_embed"] = np.pad(arrays["pos_embed"], ((0, 0), (1, 0), (0, 0)))
    return split


def _with_joined_gates(arrays: Arrays, network: Any) -> Arrays:
    joined = {name: array for name, array in arrays.items() if not re.search(r"\.(gate|up)_proj\.", name)}
    for name in (name for name in arrays if ".gate_proj." in name):
        halves = arrays[name], arrays[name.replace("gate_proj", "up_proj")]
        joined[name.replace("gate_proj", "gate_up_proj")] = np.concatenate(halves)
    return joined


_TRANSFORMERS_PARTS = {
    "embedding.class_token": "embeddings.cls_token",
    "embedding.registers": "embeddings.register_tokens",
    "embedding.positions": "embeddings.position_embeddings",
    "embedding.patches": "embeddings.patch_embeddings.projection",
    "blocks": "encoder.layer",
    "norm": "layernorm",
}
_TRANSFORMERS_ATTENTION = {"attention.out": "attention.output.dense", "attention": "attention.attention"}
_TRANSFORMERS_DINO = {
    **_TRANSFORMERS_ATTENTION,
    "attention_norm": "norm1",
    "attention_scale": "layer_scale1.lambda1",
    "feed_norm": "norm2",
    "feed.0": "mlp.fc1",
    "feed.2": "mlp.fc2",
    "feed_scale": "layer_scale2.lambda1",
}
_TRANSFORMERS_VIT = {
    **_TRANSFORMERS_ATTENTION,
    "attention_norm": "layernorm_before",
    "feed_norm": "layernorm_after",
    "feed.0": "intermediate.dense",
    "feed.2": "output.dense",
}
_TIMM_PARTS = {
    "embedding.class_token": "cls_token",
    "embedding.registers": "reg_token",
    "embedding.positions": "pos_embed",
    "embedding.patches": "patch_embed.proj",
    "blocks": "blocks",
    "norm": "norm",
}
_TIMM_BLOCK = {
    "attention.out": "attn.proj",
    "attention": "attn",
    "attention_norm": "norm1",
    "attention_scale": "ls1.gamma",
    "feed_norm": "norm2",
    "feed.0": "mlp.fc1",
    "feed.2": "mlp.fc2",
    "feed_scale": "ls2.gamma",
}
# Version 5 of transformers still reads and writes the names above, but its `state_dict()` has others.
_VERSION_5 = {f"attention.{part}": f"attention.{part[0]}_proj" for part in ("query", "key", "value", "out")}
_VIT_5 = {
    "attention_norm": "layernorm_before",
    "feed_norm": "layernorm_after",
    "feed.0": "mlp.fc1",
    "feed.2": "mlp.fc2",
}
_DINO_5 = _VERSION_5 | {
    part: name for part, name in _TRANSFORMERS_DINO.items() if part not in _TRANSFORMERS_ATTENTION
}
_GIANT_5 = {"feed.0": "mlp.gate_up_proj", "feed.2": "mlp.down_proj"}
_GIANT = {"feed.0": "mlp.weights_in", "feed.2": "mlp.weights_out"}

PUBLISHED = [
    _form("transformers", _TRANSFORMERS_PARTS, _TRANSFORMERS_DINO),
    _form("transformers", _TRANSFORMERS_PARTS, _TRANSFORMERS_DINO | _GIANT),
    _form("transformers", _TRANSFORMERS_PARTS, _TRANSFORMERS_VIT),
    _form("transformers 5", _TRANSFORMERS_PARTS, _DINO_5),
    _form("transformers 5", _TRANSFORMERS_PARTS, _DINO_5 | _GIANT_5, imported=_with_joined_gates),
    _form("transformers 5", _TRANSFORMERS_PARTS | {"blocks": "layers"}, _VERSION_5 | _VIT_5),
    _form("timm", _TIMM_PARTS, _TIMM_BLOCK, imported=_from_timm),
]
