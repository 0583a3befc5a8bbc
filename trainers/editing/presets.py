"""The presets of the editing task."""

from collections.abc import Mapping

from stepcell.datasets.editing.steps import REAL_ESRGAN
from stepcell.trainers.configs.base import Settings

_SMALL_NAFNET = {
    "net": {"name": "nafnet", "width": 16, "depth": 1, "levels": 2},
    "steps": 800,
    "batch_size": 4,
    "patch": 40,
    "lr": 5e-3,
    "optimizer.beta2": 0.9,
}
_SMALL_BASICVSR = {
    "job": "video",
    "net": {"name": "basicvsr", "width": 16, "depth": 2, "levels": 2, "flow_width": 8},
    "loss.name": "charbonnier",
    "steps": 800,
    "batch_size": 2,
    "patch": 16,
    "frames": 4,
    "lr": 2e-3,
}
_REAL_WORLD = {
    "net": {"name": "rrdb", "residual": False},
    "channels": 3,
    "degrade": REAL_ESRGAN,
    "loss": {"name": "l1", "perceptual": 1.0, "stages": 3, "adversarial": 0.02},
    "adversarial": True,
    "discriminator": {"name": "unet", "width": 64},
    "optimizer.beta2": 0.99,
}
PRESETS: Mapping[str, Settings] = {
    "quick": {},
    "rrdb": {
        "net": {"name": "rrdb", "width": 16, "depth": 1},
        "loss.name": "l1",
        "steps": 1000,
        "batch_size": 8,
        "patch": 16,
        "lr": 3e-3,
    },
    "nafnet": {**_SMALL_NAFNET, "job": "restore", "loss.name": "psnr"},
    "inpaint": {**_SMALL_NAFNET, "job": "inpaint", "loss.name": "l1"},
    "swinir": {
        "net": {"name": "swinir", "width": 32, "depth": 2},
        "net.options": {"blocks": 2, "heads": 2, "upsampler": "lightweight"},
        "loss.name": "l1",
        "steps": 1200,
        "batch_size": 4,
        "patch": 16,
        "lr": 2e-3,
    },
    "mimo": {
        "job": "restore",
        "net": {"name": "mimo", "width": 16, "depth": 1},
        "loss": {"name": "l1", "frequency": 0.1},
        "steps": 1000,
        "batch_size": 4,
        "patch": 40,
        "lr": 2e-3,
    },
    "jpeg": {
        "job": "restore",
        "net": {"name": "dncnn", "width": 32, "depth": 8},
        "degrade": [{"jpeg": 10}],
        "steps": 1000,
        "batch_size": 8,
        "patch": 32,
    },
    "basicvsr": _SMALL_BASICVSR,
    "basicvsrpp": {
        **_SMALL_BASICVSR,
        "net.name": "basicvsrpp",
        "net.depth": 1,
        "net.options": {"groups": 2, "blocks": 1},
    },
    "video_denoise": {**_SMALL_BASICVSR, "scale": 1, "degrade": [{"noise": 25}], "patch": 24},
    "ifrnet": {
        "job": "interpolate",
        "net": {"name": "ifrnet", "width": 16, "levels": 2, "options": {"damping": 10, "sharp": True}},
        "loss.name": "charbonnier",
        "steps": 2000,
        "batch_size": 8,
        "patch": 32,
        "motion": 5.0,
        "lr": 2e-3,
        "clip_norm": 1.0,
    },
    # For fine-tuning: `--weights` brings the network.
    "realworld": {
        **_REAL_WORLD,
        "steps": 1000,
        "batch_size": 4,
        "patch": 32,
        "lr": 2e-5,
        "ema": 0.99,
        "schedule.warmup": 0.1,
    },
    # The recipes are MindEditing's, with the networks as their authors published them.
    "paper": {
        "net.residual": False,
        "epochs": 100,
        "patch": 11,
        "lr": 1e-3,
        "schedule": {"name": "constant", "warmup": 0},
    },
    "rrdb_paper": {
        "net": {"name": "rrdb", "residual": False},
        "loss.name": "l1",
        "epochs": 220,
        "batch_size": 128,
        "patch": 40,
        "lr": 2.2e-4,
        "optimizer.beta2": 0.99,
        "schedule": {"warmup": 0, "floor": 0.045},
    },
    "nafnet_paper": {
        "job": "restore",
        "net": {"name": "nafnet", "residual": False},
        "loss.name": "psnr",
        "steps": 1_050_000,  # 8,000 crops of each of GoPro's pairs
        "val_every": 10_000,
        "patch": 256,
        "lr": 1e-3,
        "optimizer.beta2": 0.9,
        "schedule": {"warmup": 0, "floor": 1e-3},
    },
    "basicvsr_paper": {
        "job": "video",
        "net": {"name": "basicvsr", "residual": False},
        "loss.name": "charbonnier",
        "steps": 300_000,  # 37 crops of each of Vimeo90K's clips
        "val_every": 10_000,
        "batch_size": 8,
        "patch": 64,
        "frames": 14,
        "lr": 2e-4,
        "optimizer.beta2": 0.99,
        "schedule": {"warmup": 0, "floor": 5e-4},
    },
    # These are the authors' own recipes.
    "swinir_paper": {
        "net": {"name": "swinir", "residual": False},
        "loss.name": "l1",
        "steps": 500_000,
        "val_every": 10_000,
        "batch_size": 32,
        "patch": 64,
        "lr": 2e-4,
        "ema": 0.999,
        "schedule": {"name": "multistep", "warmup": 0, "milestones": [0.5, 0.8, 0.9, 0.95], "gamma": 0.5},
    },
    "mimo_paper": {
        "job": "restore",
        "net": {"name": "mimo", "residual": False},
        "loss": {"name": "l1", "frequency": 0.1},
        "steps": 1_578_000,  # 3,000 crops of each of GoPro's pairs
        "val_every": 10_000,
        "batch_size": 4,
        "patch": 256,
        "lr": 1e-4,
        "schedule": {
            "name": "multistep",
            "warmup": 0,
            "milestones": [n / 6 for n in range(1, 6)],
            "gamma": 0.5,
        },
    },
    "basicvsrpp_paper": {
        "job": "video",
        "net": {"name": "basicvsrpp", "residual": False},
        "loss.name": "charbonnier",
        "steps": 600_000,
        "val_every": 10_000,
        "batch_size": 8,
        "patch": 64,
        "frames": 30,
        "lr": 1e-4,
        "optimizer": {"beta2": 0.99, "rates": {"flow": 0.25}},
        "schedule": {"warmup": 0, "floor": 1e-3},
    },
    "ifrnet_paper": {
        "job": "interpolate",
        "net": {"name": "ifrnet", "residual": False},
        "loss": {"name": "charbonnier", "census": 1.0},
        "steps": 641_400,  # 300 crops of each of Vimeo90K's triplets
        "val_every": 10_000,
        "batch_size": 24,
        "patch": 224,
        "lr": 1e-4,
        "schedule": {"warmup": 0, "floor": 0.1},
    },
    "realworld_paper": {
        **_REAL_WORLD,
        "steps": 400_000,
        "val_every": 10_000,
        "batch_size": 48,
        "patch": 64,
        "lr": 1e-4,
        "ema": 0.999,
        "schedule": {"name": "constant", "warmup": 0},
    },
}

# Without data, these would take far longer than a demo should. The published recipes keep their losses and
# optimizers, on small networks and patches: at full size, most need more memory than a laptop has.
_BRIEF: Settings = {"steps": 20, "val_every": None, "batch_size": 4, "patch": 32}
_BRIEF_RRDB: Settings = {**_BRIEF, "net": {"width": 16, "depth": 1}, "patch": 16}
_BRIEF_GAN: Settings = {**_BRIEF_RRDB, "discriminator.width": 16}
DEMOS: Mapping[str, Settings] = {
    "swinir": {"steps": 500},
    "ifrnet": {"steps": 1000},
    "realworld": _BRIEF_GAN,
    "realworld_paper": _BRIEF_GAN,
    "rrdb_paper": _BRIEF_RRDB,
    "nafnet_paper": {**_BRIEF, "net": _SMALL_NAFNET["net"]},
    "swinir_paper": {
        **_BRIEF,
        "net": {"width": 32, "depth": 2, "options": {"blocks": 2, "heads": 2}},
        "patch": 16,
    },
    "mimo_paper": {**_BRIEF, "net": PRESETS["mimo"]["net"]},
    "basicvsr_paper": {**_BRIEF, "net": _SMALL_BASICVSR["net"], "patch": 16, "frames": 4},
    "basicvsrpp_paper": {
        **_BRIEF,
        "net": {"width": 16, "depth": 1, "levels": 2, "flow_width": 8, "options": {"groups": 2, "blocks": 1}},
        "patch": 16,
        "frames": 4,
    },
    "ifrnet_paper": {**_BRIEF, "net": {"width": 16, "levels": 2}},
}
