"""FaceRecognition of mindspore-ai/models."""

from typing import Any

from stepcell.trainers.configs.zoo.script import CLOUD, Refused, Script, Values, choice, drops


def _combine(values: Values, trains: bool) -> dict[str, Any]:
    total, warm = values["max_epoch"], values["warmup_epochs"]
    if warm >= total:
        raise Refused(f"warmup_epochs {warm} must be less than max_epoch")
    milestones = [int(epoch) for epoch in str(values["lr_epochs"]).split(",") if int(epoch) >= warm]
    of_training = {"data": values["data_dir"], "weights": values["pretrained"], "out": values["ckpt_path"]}
    return {
        **(of_training if trains else {"weights": values["weight"], "val_data": values["test_dir"]}),
        **drops(milestones, total, 0.1),
        "stage": choice(values, "train_stage", {"base": "base", "beta": "beta"}),
        "net.prelu": choice(values, "act_type", {"relu": False, "prelu": True}),
        "net.dropout": 0.6 if values["use_drop"] else 0.0,
        "net.last_bn": False if values["inference"] else None,
        "amp": "O2" if values["fp16"] else "O0",
        "lr": values["lr"] * values["lr_scale"],
        "schedule.warmup": warm / total,
        "keep": values["max_ckpts"] if values["max_ckpts"] > 0 else None,
    }


SCRIPT = Script(
    title="FaceRecognition",
    task="face",
    marks=("use_se", "emb_size", "pre_bn"),
    always={
        "preset": "paper",
        "beta_rate": 1.0,
        "detector": None,
        "flip_test": False,
        "schedule.counting": "face",
    },
    plain={
        "device_target": ("Ascend", "device_target"),
        "data_url": ("", "data_url"),
        "train_url": ("", "train_url"),
        "per_batch_size": (192, "batch_size"),
        "backbone": ("r100", "net.name"),
        "use_se": (True, "net.se"),
        "pre_bn": (True, "net.pre_bn"),
        "emb_size": (512, "net.embedding"),
        "margin_a": (1.0, "margin.a"),
        "margin_b": (0.2, "margin.b"),
        "margin_m": (0.3, "margin.m"),
        "margin_s": (64.0, "margin.scale"),
        "weight_decay": (2e-4, "optimizer.weight_decay"),
        "momentum": (0.9, "optimizer.momentum"),
        "max_epoch": (20, "epochs"),
        "model_parallel": (False, "model_parallel"),
        "log_interval": (100, "log_every"),
        "ckpt_steps": (1000, "save_every"),
        "dynamic_init_loss_scale": (65536.0, "loss_scale.value"),
    },
    combined={
        **{"train_stage": "base", "data_dir": "", "pretrained": "", "ckpt_path": "outputs", "max_ckpts": -1},
        **{
            "act_type": "relu",
            "use_drop": True,
            "inference": False,
            "fp16": True,
            "weight": "",
            "test_dir": "",
        },
        **{"lr": 0.4, "lr_scale": 1.0, "lr_epochs": "8,14,18", "warmup_epochs": 2},
    },
    combine=_combine,
    idle=f"{CLOUD} is_distributed local_rank world_size num_classes nc_16 batch_size head export_* test_* dis_*",
)
