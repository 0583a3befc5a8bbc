"""OmniPose of finder4alex/OmniPose-Ascend."""

from pathlib import Path
from typing import Any

from stepcell.trainers.configs.zoo.script import Refused, Script, Values, drops

_STAGES = {f"MODEL.EXTRA.STAGE{branches}": branches for branches in (2, 3, 4)}
_ANNOTATIONS = "COCO2017/annotations/person_keypoints_{}2017.json"


def _combine(values: Values, trains: bool) -> dict[str, Any]:
    width, height = values["MODEL.IMAGE_SIZE"]
    if values["MODEL.HEATMAP_SIZE"] != [width // 4, height // 4]:
        raise Refused("MODEL.HEATMAP_SIZE must be a quarter of MODEL.IMAGE_SIZE")
    root = values["DATASET.ROOT"]
    labels = [Path(root, values[f"DATASET.{part}_JSON"]) for part in ("TRAIN", "TEST")]
    return {
        **({"data": labels[0], "val_data": labels[1]} if all(map(Path.is_file, labels)) else {"data": root}),
        **({"out": values["TRAIN.CKPT_PATH"]} if trains else {"weights": values["TEST.MODEL_FILE"]}),
        **drops(values["TRAIN.LR_STEP"], values["TRAIN.END_EPOCH"], values["TRAIN.LR_FACTOR"]),
        "input_size": [height, width],
        "net.modules": [values[f"{stage}.NUM_MODULES"] for stage in _STAGES],
        # The script reads this key the other way round.
        "boxes": values["TEST.COCO_BBOX_FILE"] if values["TEST.USE_GT_BBOX"] else None,
    }


SCRIPT = Script(
    title="OmniPose",
    task="pose",
    marks=("MODEL.HEATMAP_SIZE", "TRAIN.END_EPOCH"),
    # It reads blue first and never crops half a body, whatever its keys say.
    always={
        **{"preset": "paper", "bgr": True, "convention": "classic", "augment.half_body": 0.0, "amp": "O2"},
        "schedule.counting": "omnipose",
    },
    plain={
        "GENERAL.TRAIN_SEED": (1, "seed"),
        "DATASET.FLIP": (True, "augment.flip"),
        "DATASET.ROT_FACTOR": (45.0, "augment.rotation"),
        "DATASET.SCALE_FACTOR": (0.35, "augment.scale"),
        "MODEL.SIGMA": (3.0, "sigma"),
        "TRAIN.DEVICE_TARGET": ("Ascend", "device_target"),
        "TRAIN.BATCH_SIZE": (12, "batch_size"),
        "TRAIN.END_EPOCH": (210, "epochs"),
        "TRAIN.LR": (1e-4, "lr"),
        "TEST.FLIP_TEST": (True, "flip_test"),
        "TEST.SHIFT_HEATMAP": (False, "flip_shift"),
        "TEST.IMAGE_THRE": (0.0, "box_threshold"),
        "TEST.IN_VIS_THRE": (0.2, "joint_threshold"),
        "TEST.OKS_THRE": (0.9, "nms_threshold"),
    },
    combined={
        **{
            "DATASET.ROOT": "",
            "DATASET.TRAIN_JSON": _ANNOTATIONS.format("train"),
            "DATASET.TEST_JSON": _ANNOTATIONS.format("val"),
        },
        **{
            "MODEL.IMAGE_SIZE": [288, 384],
            "MODEL.HEATMAP_SIZE": [72, 96],
            "TRAIN.LR_STEP": [140, 180],
            "TRAIN.LR_FACTOR": 0.1,
        },
        **{f"{stage}.NUM_MODULES": count for stage, count in zip(_STAGES, (1, 4, 3), strict=True)},
        **{
            "TRAIN.CKPT_PATH": "./ckpt",
            "TEST.MODEL_FILE": "",
            "TEST.COCO_BBOX_FILE": "",
            "TEST.USE_GT_BBOX": False,
        },
        **{"run_distribute": False, "device_num": 1},
    },
    combine=_combine,
    fixed={
        **{f"{stage}.NUM_BRANCHES": count for stage, count in _STAGES.items()},
        **{f"{stage}.NUM_BLOCKS": [4] * count for stage, count in _STAGES.items()},
        **{f"{stage}.NUM_CHANNELS": [48, 96, 192, 384][:count] for stage, count in _STAGES.items()},
        **{f"{stage}.BLOCK": "BASIC" for stage in _STAGES},
        **{"MODEL.TARGET_TYPE": "gaussian", "LOSS.USE_TARGET_WEIGHT": True, "TRAIN.BEGIN_EPOCH": 0},
    },
    idle="""
        is_model_arts auto_dataset GENERAL.* MODELARTS.* DEBUG.* DATASET.COLOR_RGB DATASET.DATASET
        DATASET.DATA_FORMAT DATASET.*_HALF_BODY DATASET.*_SET MODEL.INIT_WEIGHTS MODEL.NAME MODEL.NUM_JOINTS
        MODEL.PRETRAINED MODEL.EXTRA.PRETRAINED_LAYERS MODEL.EXTRA.FINAL_CONV_KERNEL *.FUSE_METHOD TRAIN.DEVICE_NUM
        *.NUM_PARALLEL_WORKERS TRAIN.OPTIMIZER TRAIN.WD TRAIN.GAMMA? TRAIN.MOMENTUM TRAIN.NESTEROV TRAIN.SAVE_CKPT
        TEST.DEVICE_* TEST.BATCH_SIZE TEST.BBOX_THRE TEST.NMS_THRE TEST.POST_PROCESS TEST.BLUR_KERNEL
        TEST.OUTPUT_DIR
    """,
)
