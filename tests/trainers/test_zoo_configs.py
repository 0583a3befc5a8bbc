"""The model-zoo scripts' YAML files and launch lines, and their learning rates against the formulas that they state."""

import math
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage import data

import stepcell
from stepcell.cli import main
from stepcell.runtime.errors import InputError
from stepcell.trainers.configs.flags import Flags
from stepcell.trainers.configs.storing import dump
from stepcell.trainers.configs.zoo.translating import SCRIPTS, split_flags
from stepcell.trainers.engine.resuming import Progress
from stepcell.trainers.engine.schedules import rate_table
from stepcell.trainers.tasks import config_class

FACE = {"use_se": 1, "emb_size": 512, "pre_bn": 1, "data_dir": "faces", "is_distributed": 1}
RCNN = {"anchor_strides": [4, 8, 16, 32, 64], "rcnn_fc_out_channels": 1024, "coco_root": "coco"}
POSE = {"MODEL": {"HEATMAP_SIZE": [72, 96]}, "TRAIN": {"END_EPOCH": 210}, "DATASET": {"ROOT": "coco"}}


def editing(name, **sections):
    dataset = {"dataset_name": "any", "input_path": "photos", "batch_size": 4}
    return {"model": {"name": name}, "dataset": dataset, **sections}


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def launched(task, line="", file=None, verb="train"):
    if file:
        Path("theirs.yaml").write_text(yaml.safe_dump_all([file, {"lr": "A help text"}, {"lr": [1, 2]}]))
        line += " --config_path=theirs.yaml"
    flags = Flags(kind := config_class(task))
    rest, theirs = split_flags(task, {name: flag.kind for name, flag in flags.flags.items()}, line.split())
    return stepcell.resolve(kind, flags.parse(rest) | theirs, verb)


def rates(config, samples):
    total = Progress().total_steps(config, samples, config.batch_size)
    return rate_table(config.schedule, config.lr, total, samples // config.batch_size)


def assert_rates(config, samples, steps, rate_at):
    np.testing.assert_allclose(rates(config, samples), [rate_at(step) for step in range(steps)], rtol=1e-6)


@given(st.integers(200, 3000))
def test_the_rates_are_the_scripts_own(samples):
    s = samples // 128
    dncnn = launched("denoising", "--train_data photos")
    assert_rates(dncnn, samples, 95 * s, lambda i: 1e-3 * 0.2 ** sum(i > epoch * s for epoch in (30, 60, 90)))

    s, face = math.ceil(samples / 192), launched("face", "--max_epoch 15 --lr_scale 0.5", FACE)
    assert_rates(
        face, samples, 15 * s, lambda i: 0.2 * min((i + 1) / (2 * s), 0.1 ** ((i >= 8 * s) + (i >= 14 * s)))
    )

    s, rcnn = samples // 2, launched("detection", "--epoch_size 2", RCNN)
    shares = [
        (1 + 15 * i / 500) / 16 if i < 500 else math.cos((i - 500) / (3 * s) * math.pi / 2) ** 2
        for i in range(2 * s)
    ]
    assert_rates(rcnn, samples, 2 * s, lambda i: 0.04 / 8 * shares[i])

    s, pose = samples // 12, launched("pose", "", POSE)
    assert_rates(pose, samples, 210 * s, lambda i: 1e-4 * 0.1 ** ((i >= 140 * s) + (i >= 180 * s)))

    cosine = {"name": "cosine_annealing", "base_lr": 2e-4, "min_lr": 1e-5}
    s, rrdb = (
        samples // 4,
        launched("editing", "", editing("rrdb", scheduler=cosine, train_params={"epoch_size": 7})),
    )
    assert_rates(rrdb, samples, 7 * s, lambda i: 1e-5 + 1.9e-4 * math.cos(i // s / 7 * math.pi / 2) ** 2)


def test_rates_that_drop_after_a_fixed_count():
    gpu = launched("denoising", "--dataset_path photos --epoch_num 9")
    assert_rates(gpu, 128 * 10_000, 90_000, lambda i: 1e-3 * 0.8 ** (i // 40_000))
    file = editing("mimo_unet", scheduler={"name": "epoch_decay_lr"}, train_params={"epoch_size": 1200})
    assert_rates(launched("editing", "", file), 9, 2400, lambda i: 1e-3 / 2 ** (i // 1000))


@pytest.mark.parametrize(
    ("task", "line", "wanted"),
    [
        (
            "denoising",
            "--train_data=Train400 --is_distributed=True --run_modelart False --device_id 3",
            {
                "data": "Train400",
                "epochs": 95,
                "net.depth": 17,
                "device_target": "Ascend",
                "device_id": 3,
                "amp": "O2",
            },
        ),
        (
            "denoising",
            "--run_modelart=True --data_url s3://a/data --train_url s3://a/out --device_target CPU",
            {"data": None, "data_url": "s3://a/data", "train_url": "s3://a/out", "amp": "O0"},
        ),
        (
            "denoising",
            "--dataset_path bsd --model_type DnCNN-B",
            {"blind": True, "net.depth": 20, "data": "bsd"},
        ),
        (
            "denoising",
            "--train_data photos --preset quick",
            {"data": "photos", "epochs": None, "device_target": "CPU"},
        ),
        (
            "face",
            "--data_dir faces --is_distributed=0 --model_parallel=1 --use_se 0 --backbone r50 --lr 0.1 --profile",
            {"net.name": "r50", "net.se": False, "model_parallel": True, "lr": 0.1, "profile": True},
        ),
        (
            "detection",
            "--coco_root=2017 --run_distribute=True --device_num=8 --backbone=resnet_v1_50 --pre_trained=r.ckpt",
            {
                "data": "2017",
                "lr": 0.04,
                "ranks": 8,
                "backbone.form": "zoo_v1",
                "backbone.pretrained": "r.ckpt",
            },
        ),
        (
            "pose",
            "--run_distribute False --is_model_arts 1 --data_url obs --auto_dataset no",
            {"data_url": "obs", "input_size": (384, 288), "bgr": True, "ranks": 1, "batch_size": 12},
        ),
    ],
)
def test_launch_lines(task, line, wanted):
    config = launched(task, line)
    assert {name: attrgetter(name)(config) for name in wanted} == wanted


def test_flags_beat_the_file_and_the_stored_config_is_the_translation(caplog):
    config = launched(
        "face", "--per_batch_size 8 --epochs 3 --device_target CPU", FACE | {"per_batch_size": 64, "nc_16": 1}
    )
    assert (config.batch_size, config.epochs, config.data) == (8, 3, "faces")
    assert "Left out, since they change nothing here: is_distributed, nc_16." in caplog.text
    assert "as FaceRecognition does: data_dir, emb_size, per_batch_size, pre_bn, use_se." in caplog.text
    Path("ours.yaml").write_text(dump(config))
    assert dump(launched("face", "--config ours.yaml")) == dump(config)
    assert stepcell.resolve(stepcell.FaceConfig, {"config": "theirs.yaml"}).batch_size == 64


@pytest.mark.parametrize(
    ("task", "line", "file", "cause"),
    [
        (
            "detection",
            "",
            RCNN | {"pos_iou_thr": 0.6},
            "pos_iou_thr 0.6 cannot be honoured here, where it is 0.7",
        ),
        ("detection", "--backbone inception_resnet_v2", RCNN, "Give resnet_v1.5_50 or"),
        ("detection", "--finetune maybe", RCNN, "finetune must be true or false, not maybe"),
        ("detection", "--epoch_size many", RCNN, "epoch_size must be like 20"),
        ("face", "", FACE | {"margin_ss": 3}, "margin_ss is no key of FaceRecognition .* Write margin_s,"),
        ("face", "", FACE | {"lr_epochs": None}, "has a value that FaceRecognition could not take"),
        ("pose", "", FACE, "is a config of FaceRecognition. Run the task face"),
        ("editing", "", editing("ipt"), "model.name ipt cannot be honoured"),
        ("editing", "", editing("rrdb", train_pipeline={"pipeline": [{"Blur": {}}]}), "has a Blur"),
        ("denoising", "--model_type DnCNN-3", None, "Give DnCNN-S or DnCNN-B"),
        ("denoising", "--train_data a --model_type DnCNN-S", None, "model_type is no key of DnCNN"),
        ("editing", "--train_data a", None, "--train_data is not a setting"),
    ],
)
def test_what_cannot_be_honoured_is_refused(task, line, file, cause):
    with pytest.raises(InputError, match=cause):
        launched(task, line, file)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.title)
def test_their_flags_stay_out_of_the_help(script):
    flags = Flags(config_class(script.task))
    assert {name for _, name in script.plain.values()} <= flags.flags.keys()
    text = flags.parser.format_help()
    assert "config_path" not in text and not [
        key for key in script.stock if "_" in key and key not in flags.flags and f"--{key} " in text
    ]


def test_a_launch_line_trains():
    Path("photos").mkdir()
    for name in ("camera", "moon"):
        Image.fromarray(getattr(data, name)()[:64, :64]).save(f"photos/{name}.png")
    line = "--train_data photos --is_distributed False --device_target CPU --steps 2 --batch_size 2 --out run"
    assert main(["denoising", *line.split(), "--mode", "pynative"]) == 0
    assert yaml.safe_load(Path("run/config.yaml").read_text())["schedule"]["counting"] == "dncnn"
