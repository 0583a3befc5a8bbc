"""MindEditing of mindspore-lab, for the five models that are built in."""

from pathlib import Path
from typing import Any

from stepcell.trainers.configs.zoo.script import Refused, Script, Values, choice, drops

_LOSSES = {
    "mseloss": "mse",
    "l1loss": "l1",
    "content_loss": "l1",
    "PSNRLoss": "psnr",
    "CharbonnierLoss": "charbonnier",
}
_STEPS = (
    "PairedRandomCrop",
    "RandomFlip",
    "RandomTransposeHW",
    "RescaleToZeroOne",
    "MirrorSequence",
    "Collect",
)
_EXAMPLES = "/data/LLVT/"  # where the stock files' paths lie
_HALVING = 500  # epochs


def _network(values: Values) -> dict[str, Any]:
    scale, colours = values["dataset.scale"] or 4, values["model.in_channels"]
    if colours != values["model.out_channels"]:
        raise Refused("model.out_channels must equal model.in_channels")
    rrdb = {"width": values["model.mid_channels"], "depth": values["model.num_blocks"]}
    rrdb["options"] = {"growth": values["model.internal_ch"], "mindediting": True}
    flow = {"optimizer.rates": {"flow": values["extra_scheduler.lr_mul"]}}
    flow["optimizer.thaw"] = {
        "flow": values["extra_scheduler.warmup_epochs"] / values["train_params.epoch_size"]
    }
    networks = {
        "fsrcnn": {
            "net.name": "fsrcnn",
            "scale": values["model.scale"],
            "channels": 3 if values["model.rgb"] else 1,
            "patch": 10,
        },
        "rrdb": {"net": {"name": "rrdb", **rrdb}, "scale": scale, "channels": colours},
        "nafnet": {"net.name": "nafnet", "job": "restore"},
        "mimo_unet": {"net.name": "mimo", "net.options": {"bilinear": True}, "job": "restore", "patch": 256},
        "basicvsr": {
            **{
                "net.name": "basicvsr",
                "net.options": {"head_width": 64, "mindediting": True},
                "job": "video",
                **flow,
            },
            **{
                "scale": scale,
                "frames": values["dataset.num_frames"],
                "flow_weights": _path(values["model.spynet_load_path"]),
            },
        },
    }
    found: dict[str, Any] = choice(values, "model.name", networks)
    for key in ("train_pipeline.pipeline", "test_pipeline.pipeline"):
        for name, step in (pair for entry in values[key] or () for pair in entry.items()):
            if name not in _STEPS or (name.startswith("Random") and 0.5 not in step.values()):
                raise Refused(f"{key} has a {name} that cannot be honoured here. Leave it out")
            if name == "PairedRandomCrop":
                found["patch"] = step["gt_patch_size"] // found.get("scale", 1)
    return found


def _schedule(values: Values) -> dict[str, Any]:
    total = values["train_params.epoch_size"]
    cosine = {
        "schedule.name": "cosine",
        "schedule.floor": values["scheduler.min_lr"] / values["scheduler.base_lr"],
    }
    shapes = {
        "constant": {"schedule.name": "constant"},
        "cosine_annealing": cosine,
        "warmup_cosine_annealing": cosine,
    }
    shapes["epoch_decay_lr"] = drops(list(range(_HALVING, total, _HALVING)), total, 0.5)
    return dict(choice(values, "scheduler.name", shapes))


def _path(given: Any) -> str | None:
    """None for a stock file's example that is not on this machine."""
    return None if not given or (given.startswith(_EXAMPLES) and not Path(given).exists()) else str(given)


def _data(values: Values, key: str) -> str | None:
    given = values[key] if isinstance(values[key], list) else [values[key]]
    if len(paths := list(filter(None, map(_path, given)))) > 1:
        raise Refused(f"{key} names several folders. Give one folder that holds them")
    if paths and paths[0].endswith(".h5"):
        raise Refused(f"{key} is an HDF5 file of patches. Give the folder of pictures that it was made from")
    # Without any, the run would take demo data. The example is then refused as missing, unless --data replaces it.
    return next(iter(paths), given[0] if key == "dataset.input_path" else None)


def _combine(values: Values, trains: bool) -> dict[str, Any]:
    if trains and not values["dataset.make_aug"]:
        raise Refused(
            "dataset.make_aug False cannot be honoured here, where patches are always cut and flipped"
        )
    loss, network = choice(values, "loss.name", _LOSSES), _network(values)
    is_read = not trains or values["model.name"] != "fsrcnn"  # That one always trains from scratch.
    is_luma = values["metric.PSNR.convert_to"] or network.get("channels") == 1
    return {
        **network,
        **_schedule(values),
        "loss.name": loss,
        f"loss.{loss}": values["loss.weight"],
        "optimizer.name": choice(values, "optimizer.name", {"Adam": "adam"}),
        "amp": choice(values, "loss.amp_level", {"O0": "O0", "O2": "O2", "O3": "O3", "auto": "O2"}),
        "mode": choice(values, "system.context_mode", {"graph_mode": "graph", "pynative_mode": "pynative"}),
        "score_on": "y" if is_luma else "rgb",
        "data": _data(values, "dataset.input_path"),
        "val_data": _data(values, "val_dataset.input_path"),
        "weights": _path(values["model.load_path"]) if is_read else None,
        "out": values["train_params.ckpt_save_dir"] if trains else None,
    }


SCRIPT = Script(
    title="MindEditing",
    task="editing",
    marks=("model.name", "dataset.dataset_name"),
    always={
        **{"preset": "quick", "net.residual": False, "optimizer.decay_all": True},
        **{"schedule.warmup": 0.0, "schedule.counting": "mindediting"},
    },
    plain={
        "system.device_target": (None, "device_target"),
        "system.mindspore_seed": (None, "seed"),
        "dataset.batch_size": (None, "batch_size"),
        "optimizer.beta1": (0.9, "optimizer.beta1"),
        "optimizer.beta2": (0.999, "optimizer.beta2"),
        "optimizer.weight_decay": (0.0, "optimizer.weight_decay"),
        "scheduler.base_lr": (1e-3, "lr"),
        "metric.PSNR.crop_border": (0, "border"),
        "train_params.epoch_size": (1, "epochs"),
        "train_params.keep_checkpoint_max": (None, "keep"),
        "train_params.print_frequency": (None, "log_every"),
    },
    combined={
        **dict.fromkeys(
            ["model.name", "model.load_path", "model.spynet_load_path", "metric.PSNR.convert_to"]
        ),
        **dict.fromkeys(
            ["dataset.input_path", "val_dataset.input_path", "dataset.scale", "dataset.num_frames"]
        ),
        **dict.fromkeys(["train_pipeline.pipeline", "test_pipeline.pipeline", "train_params.ckpt_save_dir"]),
        **{
            "dataset.make_aug": True,
            "model.scale": 4,
            "model.rgb": False,
            "model.in_channels": 3,
            "model.out_channels": 3,
        },
        **{"model.mid_channels": 64, "model.num_blocks": 8, "model.internal_ch": 32},
        **{"loss.name": "l1loss", "loss.weight": 1.0, "loss.amp_level": "O0", "optimizer.name": "Adam"},
        **{"scheduler.name": "constant", "scheduler.min_lr": 0.0, "system.context_mode": "graph_mode"},
        **{"extra_scheduler.lr_mul": 0.125, "extra_scheduler.warmup_epochs": 0},
    },
    combine=_combine,
    fixed={
        **{
            "scheduler.warmup_epochs": 0,
            "train_params.initial_epoch": 0,
            "model.bias": True,
            "dataset.lr_type": "bicubic",
        },
        **{
            "dataset.num_samples": None,
            "dataset.every_nth": 1,
            "dataset.video_mode": False,
        },
        **{"extra_scheduler.param_prefixes": ["spynet"], "extra_scheduler.warmup_base_lr": 0.0},
    },
    idle="""
        system.* val_dataset.* metric.* train.* train_params.* optimization.* export_helper *_pipeline
        *_pipeline.name dataset.dataset_name dataset.*_annotation dataset.*_subdir dataset.divisor
        dataset.max_rowsize dataset.dataset_sink_mode dataset.eval_batch_size dataset.num_parallel_workers
        dataset.python_multiprocessing dataset.transform_while_batching loss.loss_scale optimizer.learning_rate
        scheduler.warmup_* extra_scheduler.name extra_scheduler.warmup_factor val_params.*
    """,
)
