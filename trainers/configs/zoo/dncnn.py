"""DnCNN of mindspore-ai/models. Its folder has held two scripts, and neither has a YAML file."""

from typing import Any

from stepcell.trainers.configs.zoo.script import Script, Values, choice, drops

_BOTH = {"preset": "paper", "channels": 1, "net.name": "dncnn", "net.width": 64}


def _for_ascend(values: Values, trains: bool) -> dict[str, Any]:
    return drops([30, 60, 90], values["epoch"], values["lr_gamma"])


def _for_gpu(values: Values, trains: bool) -> dict[str, Any]:
    depth, is_blind = choice(values, "model_type", {"DnCNN-S": (17, False), "DnCNN-B": (20, True)})
    data = (
        {"data": values["dataset_path"]}
        if trains
        else {"val_data": values["dataset_path"], "weights": values["ckpt_path"]}
    )
    return {"net.depth": depth, "blind": is_blind, **data}


FOR_ASCEND = Script(
    title="DnCNN",
    task="denoising",
    marks=("basic_lr", "lr_gamma"),
    always={**_BOTH, "amp": "O2", "schedule.counting": "dncnn"},
    plain={
        "train_data": ("./data/Train400", "data"),
        "device_target": ("Ascend", "device_target"),
        "batch_size": (128, "batch_size"),
        "basic_lr": (0.001, "lr"),
        "epoch": (95, "epochs"),
        "sigma": (25.0, "sigma"),
    },
    combined={"lr_gamma": 0.2},
    combine=_for_ascend,
    idle="run_modelart is_distributed model save_checkpoint",
)

FOR_GPU = Script(
    title="DnCNN for GPU",
    task="denoising",
    marks=("model_type", "epoch_num"),
    always={
        **_BOTH,
        **{"net.options": {"eps": 1e-5}, "optimizer.name": "adamw", "optimizer.eps": 1e-6},
        **{"schedule.gamma": 0.8, "schedule.counting": "dncnn_gpu"},
    },
    plain={
        "device_target": ("GPU", "device_target"),
        "batch_size": (128, "batch_size"),
        "lr": (0.001, "lr"),
        "weight_decay": (1e-4, "optimizer.weight_decay"),
        "noise_level": (25.0, "sigma"),
        "epoch_num": (50, "epochs"),
    },
    combined={"dataset_path": "", "ckpt_path": "", "model_type": "DnCNN-S"},
    combine=_for_gpu,
    fixed={"noise_type": "denoise"},
    idle="ckpt_prefix",
)
