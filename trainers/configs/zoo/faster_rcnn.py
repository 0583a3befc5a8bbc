"""Faster R-CNN of mindspore-ai/models."""

from typing import Any

from stepcell.trainers.configs.zoo.script import CLOUD, Refused, Script, Values, choice, drops

_BACKBONES = {"resnet_v1.5_50": (50, "zoo"), "resnet_v1_50": (50, "zoo_v1")}
_BACKBONES |= {"resnet_v1_101": (101, "zoo"), "resnet_v1_152": (152, "zoo")}  # whatever their names say
_BLOCKS = {50: [3, 4, 6, 3], 101: [3, 4, 23, 3], 152: [3, 8, 36, 3]}
_NO_CHECKPOINT = "/cache/train/fasterrcnn/faster_rcnn-12_7393.ckpt"  # the stock files' example


def _network(values: Values) -> dict[str, Any]:
    depth, form = choice(values, "backbone", _BACKBONES)
    if values["resnet_block"] not in (None, _BLOCKS[depth]):
        raise Refused(f"resnet_block must be {_BLOCKS[depth]} for {values['backbone']}")
    if len(values["anchor_scales"]) != 1:
        raise Refused("anchor_scales must hold one scale")
    for key in ("rpn_in_channels", "rpn_feat_channels", "roi_align_out_channels", "rcnn_in_channels"):
        if values[key] != values["fpn_out_channels"]:
            raise Refused(f"{key} must equal fpn_out_channels")
    width, height = values["img_width"], values["img_height"]
    return {
        **{"backbone.depth": depth, "backbone.form": form, "net.anchor_scale": values["anchor_scales"][0]},
        **{"image_size": max(width, height), "aspect": width / height, "stretch": not values["keep_ratio"]},
        "classes": values["coco_classes"] and values["coco_classes"][1:],
    }


def _recipe(values: Values) -> dict[str, Any]:
    """Without `run_distribute`, the script takes an eighth of the rate."""
    cosine = {
        "schedule.name": "cosine",
        "schedule.warmup": values["warmup_step"],
        "schedule.warmup_from": values["warmup_ratio"],
    }
    steps = {**drops(values["milestones"], values["epoch_size"], 0.1), "schedule.warmup": 0.0}
    is_half = str(values["device_target"]) == "Ascend"
    return {
        **choice(values, "lr_type", {"dynamic": cosine, "multistep": steps}),
        "lr": values["base_lr"] / (1 if values["run_distribute"] else 8),
        "optimizer.name": choice(values, "opt_type", {"sgd": "sgd", "adam": "adam"}),
        "amp": "O2" if is_half else "O0",
        "augment.shrink": values["expand_ratio"] / 2,  # It expands only every second picture that it picks.
        "targets.positive_rois": values["num_expected_pos_stage2"] / values["num_expected_total_stage2"],
    }


def _places(values: Values, trains: bool) -> dict[str, Any]:
    data = {"data": choice(values, "dataset", {"coco": values["coco_root"], "other": values["anno_path"]})}
    data |= {
        f"{part}_split": values[key]
        for part, key in (("train", "train_data_type"), ("val", "val_data_type"))
        if values[key] != f"{part}2017"
    }
    given = {
        key: values[key]
        for key in ("pre_trained", "checkpoint_path", "ckpt_file")
        if values[key] != _NO_CHECKPOINT
    }
    if not trains:
        return data | {"weights": given.get("checkpoint_path") or given.get("ckpt_file")}
    data |= {} if values["save_checkpoint_path"] == "./" else {"out": values["save_checkpoint_path"]}
    if "pre_trained" in given:
        start = given["pre_trained"]
        data |= (
            {"weights": start} if start and values["finetune"] else {"backbone.pretrained": start or "none"}
        )
    return data


SCRIPT = Script(
    title="Faster R-CNN",
    task="detection",
    marks=("anchor_strides", "rcnn_fc_out_channels"),
    always={"preset": "paper", "net.name": "fasterrcnn", "net.zoo": True, "schedule.counting": "faster_rcnn"},
    plain={
        "device_target": ("Ascend", "device_target"),
        "data_url": ("", "data_url"),
        "train_url": ("", "train_url"),
        "flip_ratio": (0.5, "augment.flip"),
        "anchor_ratios": ([0.5, 1.0, 2.0], "net.anchor_ratios"),
        "fpn_out_channels": (256, "net.pyramid"),
        "rcnn_fc_out_channels": (1024, "net.head"),
        "roi_layer.out_size": (7, "net.bins"),
        "roi_layer.sample_num": (2, "net.bin_samples"),
        "min_pos_iou": (0.3, "targets.rescue"),
        "num_expected_total_stage2": (512, "targets.rois"),
        "rpn_proposal_max_num": (2000, "targets.proposals"),
        "rpn_nms_pre": (1000, "net.candidates"),
        "rpn_max_num": (1000, "net.proposals"),
        "test_score_thr": (0.05, "min_score"),
        "test_iou_thr": (0.5, "nms_iou"),
        "test_max_per_img": (100, "max_detections"),
        "batch_size": (2, "batch_size"),
        "loss_scale": (256.0, "loss_scale.value"),
        "momentum": (0.91, "optimizer.momentum"),
        "weight_decay": (1e-5, "optimizer.weight_decay"),
        "epoch_size": (20, "epochs"),
        "keep_checkpoint_max": (5, "keep"),
    },
    combined={
        **{"backbone": "resnet_v1.5_50", "resnet_block": None, "anchor_scales": [8], "coco_classes": None},
        **dict.fromkeys(
            ["rpn_in_channels", "rpn_feat_channels", "roi_align_out_channels", "rcnn_in_channels"], 256
        ),
        **{
            "img_width": 1280,
            "img_height": 768,
            "keep_ratio": True,
            "expand_ratio": 1.0,
            "num_expected_pos_stage2": 128,
        },
        **{
            "base_lr": 0.04,
            "warmup_step": 500,
            "warmup_ratio": 0.0625,
            "lr_type": "dynamic",
            "milestones": [],
        },
        **{
            "opt_type": "sgd",
            "run_distribute": False,
            "device_num": 1,
            "finetune": False,
            "save_checkpoint_path": "./",
        },
        **{
            "dataset": "coco",
            "coco_root": "",
            "anno_path": "",
            "train_data_type": "train2017",
            "val_data_type": "val2017",
        },
        **dict.fromkeys(["pre_trained", "checkpoint_path", "ckpt_file"], _NO_CHECKPOINT),
    },
    combine=lambda values, trains: _network(values) | _recipe(values) | _places(values, trains),
    fixed={
        **{
            "anchor_strides": [4, 8, 16, 32, 64],
            "roi_align_featmap_strides": [4, 8, 16, 32],
            "fpn_num_outs": 5,
        },
        **{
            "resnet_in_channels": [64, 256, 512, 1024],
            "roi_align_finest_scale": 56,
            "roi_layer.type": "RoIAlign",
        },
        **{"resnet_out_channels": [256, 512, 1024, 2048], "fpn_in_channels": [256, 512, 1024, 2048]},
        **dict.fromkeys(
            ["rpn_loss_cls_weight", "rpn_loss_reg_weight", "rcnn_loss_cls_weight", "rcnn_loss_reg_weight"],
            1.0,
        ),
        **dict.fromkeys(["rpn_target_means", "rcnn_target_means"], [0.0] * 4),
        **{"rpn_target_stds": [1.0] * 4, "rcnn_target_stds": [0.1, 0.1, 0.2, 0.2], "rpn_cls_out_channels": 1},
        **{"neg_iou_thr": 0.3, "pos_iou_thr": 0.7, "num_expected_neg": 256, "num_expected_pos": 128},
        **dict.fromkeys(["neg_iou_thr_stage2", "pos_iou_thr_stage2", "min_pos_iou_stage2"], 0.5),
        **{
            "rpn_proposal_nms_thr": 0.7,
            "rpn_nms_thr": 0.7,
            "use_sigmoid_cls": True,
            "activate_num_classes": 2,
        },
        **{"instance_set": "annotations/instances_{}.json", "grad_clip": False},
    },
    idle=f"""
        {CLOUD} without_bg_loss num_anchors num_gts num_classes num_bboxes* feature_shapes roi_sample_num
        num_expected_neg_stage2 rcnn_num_layers *_nms_across_levels *_nms_post rpn_proposal_nms_pre rpn*_min_*size
        rpn_head_* test_batch_size sgd_step sgd_momentum run_eval interval save_checkpoint save_checkpoint_epochs
        num_parallel_workers python_multiprocessing mindrecord_dir prefix device_id rank_id image_dir log_summary
        result_path train_set val_set
    """,
)
