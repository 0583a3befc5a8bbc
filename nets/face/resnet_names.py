"""The face ResNets as InsightFace, mindface and MindSpore's model zoo save them."""

import re
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from stepcell.nets.architectures import Arrays, Published, Settings, Shapes, by_rules, count
from stepcell.nets.face.recipes import PUBLISHED

BLOCKS_PER_STAGE = {
    9: (1, 1, 1, 1),
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 14, 3),
    100: (3, 13, 30, 3),
    152: (3, 8, 36, 3),
}
_DEPTHS: dict[tuple[int, ...], int] = {blocks: depth for depth, blocks in BLOCKS_PER_STAGE.items()}


def _settings(shapes: Shapes) -> Settings:
    blocks = tuple(count(shapes, rf"layer{stage}\.(\d+)\.") for stage in (1, 2, 3, 4))
    (embedding, features), width = shapes["fc.weight"], shapes["conv1.weight"][0]
    sizes = {side * side: [16 * side, 16 * side] for side in range(1, 33)} | {7 * 6: [112, 96]}
    return {
        "net.name": f"ir{_DEPTHS[blocks]}",
        "net.width": width,
        "net.embedding": embedding,
        "net.se": False,
        "net.pre_bn": True,
        "net.prelu": True,
        "input_size": sizes[features // max(8 * width, 1)],
    }


def _in_block(layer: str, within: str = "") -> Callable[[int, int], str]:
    return lambda stage, block: f"layer{stage + 1}.{within}{block}.{layer}"


_BLOCK = {
    "norm": "bn1",
    r"branch\.0\.0": "conv1",
    r"branch\.0\.1": "bn2",
    r"branch\.0\.2": "prelu",
    r"branch\.1\.0": "conv2",
    r"branch\.1\.1": "bn3",
    "shortcut": "downsample",
}
INSIGHTFACE = Published(
    title="IResNet (InsightFace)",
    landmarks=("features.running_var", "layer1.0.bn1.weight", "layer1.0.prelu.weight", "fc.weight"),
    detect=_settings,
    name=by_rules(
        {
            r"stem\.(\d)": lambda layer: ("conv1", "bn1", "prelu")[layer],
            **{rf"stages\.(\d)\.(\d+)\.{ours}": _in_block(theirs) for ours, theirs in _BLOCK.items()},
            r"head\.norm": "bn2",
            r"head\.dense": "fc",
            r"head\.out": "features",
        }
    ),
    defaults={**PUBLISHED, "stage": "base"},
)
MINDFACE = attrs.evolve(INSIGHTFACE, title="IResNet (mindface)")

# The model zoo

_OF_THE_BASE_STAGE = re.compile(r"layers\.\d+\.(bn1|se)\.|^head\.bn1\.")
_NO_NORM = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1 - 1e-5}


def _zoo_settings(shapes: Shapes) -> Settings:
    blocks = tuple(count(shapes, rf"layer{stage}\.layers\.(\d+)\.") for stage in (1, 2, 3, 4))
    if shapes["head.fc1.weight"][1] != 512 * 7 * 7:
        raise ValueError("the script fixes the width and the input's size")
    prelu = "prelu.weight" in shapes
    return {"net.name": f"r{_DEPTHS[blocks]}", "net.width": 64, "net.prelu": prelu, "input_size": [112, 112]}


def _zoo_stage(shapes: Shapes, file: str) -> Settings:
    """Only what departs from the file's stage is stated, so that `--stage beta` can follow a base."""
    found = {"net.se": "layer1.layers.0.se.fc1.weight" in shapes, "net.pre_bn": "head.bn1.weight" in shapes}
    is_base, embedding = any(found.values()), shapes["head.fc1.weight"][0]
    stated: dict[str, Any] = {name: value for name, value in found.items() if value != is_base}
    stated |= {} if embedding == (512 if is_base else 256) else {"net.embedding": embedding}
    return {"stage": "base" if is_base else "beta", **stated}


def _without_norm(arrays: Arrays) -> Arrays:
    return {
        f"head.bn2.{leaf}": np.full_like(arrays["head.fc1.bias"], value) for leaf, value in _NO_NORM.items()
    }


def _from_zoo(arrays: Arrays, network: Any) -> Arrays:
    """A file that was saved for inference lacks the last BatchNorm."""
    arrays, block = _without_norm(arrays) | arrays, network.stages[0][0]
    if network.is_beta and block.se is None and block.norm is None:
        return {name: array for name, array in arrays.items() if not _OF_THE_BASE_STAGE.search(name)}
    return arrays


def _to_zoo(arrays: Arrays, network: Any) -> Arrays:
    """Their `eval.py` and `export.py` leave the last BatchNorm out, so it is folded into the dense layer."""
    if network.head.last_bn:
        scale = arrays["head.bn2.weight"] / np.sqrt(arrays["head.bn2.running_var"] + network.head.out.eps)
        bias = (arrays["head.fc1.bias"] - arrays["head.bn2.running_mean"]) * scale + arrays["head.bn2.bias"]
        arrays = arrays | {
            "head.fc1.weight": arrays["head.fc1.weight"] * scale[:, None],
            "head.fc1.bias": bias,
        }
    return arrays | _without_norm(arrays)


_ZOO_BLOCK = {ours: theirs for ours, theirs in _BLOCK.items() if ours != "shortcut"} | {
    r"branch\.0\.2": "act_layer"
}
_ZOO_BLOCK |= {rf"se\.gate\.{n}": f"se.{layer}" for n, layer in enumerate(("fc1", "act_layer", "fc2"))}
MODEL_ZOO = Published(
    title="FaceRecognition (MindSpore's model zoo)",
    wrapper="network.backbone.",
    landmarks=("head.fc1.weight", "layer1.layers.0.conv1.weight", "conv1.weight"),
    detect=_zoo_settings,
    name=by_rules(
        {
            r"stem\.(\d)": lambda layer: ("conv1", "bn1", "prelu")[layer],
            r"stages\.(\d)\.0\.shortcut\.(\d)": lambda stage, layer: (
                f"layer{stage + 1}.downsample.{('conv1', 'bn1')[layer]}"
            ),
            **{
                rf"stages\.(\d)\.(\d+)\.{ours}": _in_block(theirs, "layers.")
                for ours, theirs in _ZOO_BLOCK.items()
            },
            r"head\.norm": "head.bn1",
            r"head\.dense": "head.fc1",
            r"head\.out": "head.bn2",
        }
    ),
    defaults=PUBLISHED,
    hinted=_zoo_stage,
    imported=_from_zoo,
    exported=_to_zoo,
)
