"""What the files of Simple Baselines and HRNet, which come from one code base, leave unsaid."""

import re
from itertools import pairwise
from typing import Any

from stepcell.nets.architectures import Settings, Shapes
from stepcell.runtime.errors import InputError

HEAD = "final_layer.weight"
_SIDES = ("left", "right")
_PAIRED = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
_LEG, _ARM = ("hip", "knee", "ankle"), ("shoulder", "elbow", "wrist")


def _side(side: str, parts: tuple[str, ...]) -> list[str]:
    return [f"{side}_{part}" for part in parts]


_COCO = ["nose", *(f"{side}_{part}" for part in _PAIRED for side in _SIDES)]
_COCO_CHAINS = [
    *(["nose", *_side(side, ("eye", "ear", *_ARM))] for side in _SIDES),
    *(_side(side, ("shoulder", *_LEG)) for side in _SIDES),
    *([f"left_{part}", f"right_{part}"] for part in ("eye", "shoulder", "hip")),
]
_SPINE = ["pelvis", "thorax", "upper_neck", "head_top"]
_MPII = [*_side("right", _LEG[::-1]), *_side("left", _LEG), *_SPINE]
_MPII += [*_side("right", _ARM[::-1]), *_side("left", _ARM)]
_MPII_CHAINS = [
    _SPINE,
    *([root, *_side(side, limb)] for root, limb in (("pelvis", _LEG), ("thorax", _ARM)) for side in _SIDES),
]
_SKELETONS = {17: ("COCO's", _COCO, _COCO_CHAINS), 16: ("MPII's", _MPII, _MPII_CHAINS)}

DEFAULTS: Settings = {
    "convention": "classic",
    "flip_shift": True,
    "padding": 1.25,
    "flip_pairs": None,
    "oks_sigmas": None,
}
# The authors' last rate but one. Joints that are new need more than that.
FINE_TUNING: Settings = {
    "steps": 500,
    "batch_size": 16,
    "lr": 1e-4,
    "optimizer.rates": {"maps": 10.0},
    "schedule.name": "cosine",
    "schedule.warmup": 0.1,
}


def facts(shapes: Shapes) -> dict[str, Any]:
    """The skeleton, by the number of heat maps."""
    count = shapes[HEAD][0]
    source, joints, chains = _SKELETONS.get(count, ("", [f"joint_{i + 1}" for i in range(count)], []))
    limbs = [[joints.index(a), joints.index(b)] for chain in chains for a, b in pairwise(chain)]
    return {
        "joints": joints,
        "limbs": limbs,
        "classes": ["person"],
        "class_ids": [1],
        "guessed": f"{source} {count} joints" if source else f"{count} unnamed joints",
    }


def hinted(shapes: Shapes, file: str) -> Settings:
    """The input size, which the authors put into each name: `pose_hrnet_w32_384x288.pth`."""
    if "caffe" in file.lower():
        raise InputError(
            f"{file}: is named as a Caffe-style ResNet, which strides in other layers and is not built in. "
            "Take the file without `caffe`."
        )
    named = re.search(r"(?<!\d)(\d{3})x(\d{3})(?!\d)", file)
    size = [int(side) for side in named.groups()] if named else [256, 256 if shapes[HEAD][0] == 16 else 192]
    return {"input_size": size, "sigma": 3.0 if size[0] > 256 else 2.0}
