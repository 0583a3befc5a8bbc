"""Each task's real data path, network and loss at the smallest size, on its demo data."""

from stepcell.trainers.configs.base import Settings

_BACKBONE = {"backbone.name": "stepcell.trainers.doctor.backbone:SmallBackbone"}
_EDITING = {"net.width": 4, "net.depth": 1, "scale": 2, "patch": 16, "batch_size": 2}

MINIATURES: dict[str, tuple[str, Settings]] = {
    "denoising": ("denoising", {"net.depth": 3, "net.width": 8, "patch": 16, "batch_size": 2}),
    "editing": ("editing", _EDITING),
    "GAN": ("editing", {**_EDITING, "adversarial": True, "discriminator.width": 2}),
    "pose": (
        "pose",
        {**_BACKBONE, "net.width": 8, "net.stages": 2, "input_size": [32, 32], "batch_size": 2},
    ),
    "face": ("face", {"net.width": 4, "net.embedding": 8, "input_size": [16, 16], "batch_size": 4}),
    "detection": (
        "detection",
        {
            **_BACKBONE,
            **{"net.pyramid": 8, "net.head": 16, "net.bins": 2, "net.candidates": 20, "net.proposals": 10},
            **{"targets.anchors": 16, "targets.proposals": 20, "targets.rois": 8},
            **{"image_size": 64, "batch_size": 1},
        },
    ),
}
"""By title: the task and its settings."""
