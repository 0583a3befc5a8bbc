"""What lies under each name that the manual takes a reader to have."""

import shutil
from functools import partial
from pathlib import Path

import mindspore as ms
import onnx_graphs
import stand_in_data as data
import zoo_files
from commands import ROOT
from commands import stepcell as cli
from made_noise import shot
from PIL import Image
from published_stand_ins import provide_model, seeded, upscaler

import stepcell
from stepcell.nets.restoration.discriminator import UNetDiscriminator, unet_names
from stepcell.runtime.state import snapshot, state_of
from stepcell.weights import sources
from stepcell.weights.catalog import MODELS
from stepcell.weights.formats.pytorch import write_pytorch


def _hrnet(path):
    data.coco(labels := path.with_suffix(""), data.COCO_JOINTS)
    net = {"name": "hrnet", "width": 8, "modules": [1, 1, 1], "blocks": 1}
    settings = {"data": labels, "net": net, "input_size": [256, 192], "convention": "classic"}
    seeded(stepcell.PoseTrainer, settings, path)


def _unet_discriminator(path):
    ms.set_seed(0)
    weights = snapshot(state_of(UNetDiscriminator(3)))
    write_pytorch(path, {theirs: weights[ours] for ours, theirs in unet_names().items()})


def _yunet(path):
    provide_model("yunet")
    shutil.copy(sources.find("yunet"), path)


def _trained_detector(path):
    cli("detection", "--steps", 2, "--mode", "pynative", "--out", path.parent)


def _black_box(path):
    """That of a run whose rate makes it overflow."""
    cli("denoising", "--lr", 1e30, "--max_skips", 1, "--out", "diverged", code=1)
    shutil.copytree("diverged/blackbox", path)


def _noisy_scans(path, sigma=10):
    path.mkdir(parents=True)
    for number in range(3):
        Image.fromarray(shot(sigma, seed=number)[..., 0]).save(path / f"{number}.png")


def _takes(path):
    for sigma in (9, 10):
        _noisy_scans(path / f"take{sigma}", sigma)


STAND_INS = {
    # Pictures and video
    **dict.fromkeys(["photo.jpg", "street.jpg", "kitchen.jpg", "small.png"], data.photo),
    **dict.fromkeys(["noisy", "Set5"], data.photos),
    **dict.fromkeys(["photos", "my_sharp_photos", "T91"], partial(data.photos, count=2, side=200)),
    **dict.fromkeys(["scans", "Train400", "Set12"], data.grey_photos),
    **dict.fromkeys(["clip.mp4", "street.mp4"], data.clip),
    "new": partial(data.photos, count=1),
    "my_photos": partial(data.photos, count=3),
    "cells": data.pictures_with_masks,
    "panoramas": data.panoramas,
    "photos.zip": data.zipped_photos,
    "videos": data.clips,
    "shots": data.noisy_and_clean,
    "takes": _takes,
    ("denoising.md", "scans"): _noisy_scans,
    "GoPro": data.gopro,
    "REDS": data.reds,
    "DIV2K": data.div2k,
    "D": data.class_folders,
    # Boxes and keypoints
    **dict.fromkeys(["BCCD", "my_dataset", ("settings.md", "photos")], data.voc),
    **dict.fromkeys(["my-labels", "my-deeplabcut-project"], data.deeplabcut),
    "aerial": partial(data.voc, enlarged=4),
    "coco": data.coco,
    ("pose.md", "coco"): partial(data.coco, joints=data.COCO_JOINTS),
    "LSP": data.lsp,
    # Faces
    **dict.fromkeys(["holiday", "visitors"], partial(data.photos, count=2, side=160)),
    **dict.fromkeys(["crops", "lfwcrop_subset"], data.face_crops),
    "door/0412.jpg": partial(data.photo, side=160),
    "staff": partial(data.people, identities=2, each=1),
    "people": data.people,
    "ms1m": data.face_records,
    "lfw.bin": data.face_pack,
    # Models and runs
    "4x_my_upscaler.pth": upscaler(name="srvgg", width=16, depth=2),
    "RealESRGAN_x4plus.pth": upscaler(name="rrdb", width=16, depth=1),
    "RealESRGAN_x4plus_netD.pth": _unet_discriminator,
    "pose_hrnet_w32_256x192.pth": _hrnet,
    "upscaler.onnx": onnx_graphs.restorer,
    "rtdetr.onnx": onnx_graphs.detector,
    "classifier.onnx": onnx_graphs.classifier,
    "heatmaps.onnx": onnx_graphs.heat_maps,
    MODELS["yunet"].file: _yunet,
    "dncnn-95_1862.ckpt": partial(zoo_files.checkpoint, "dncnn"),
    "mine.py": partial(shutil.copy, ROOT / "tests/manual/own_backbone.py"),
    ("onnx_detector.py", "runs/cells/best.safetensors"): _trained_detector,
    ("reliability.md", "runs/a/blackbox"): _black_box,
}
"""By name, or by page and name: a function that writes the file or folder."""
BESIDE_THE_DEFAULT = {"denoising": ("dncnn-gray", "nbsn-sidd"), "editing": ("dncnn3",)}
"""The models to which a task's default hands some inputs."""


def provide(page, name):
    """Put the stand-in for `name`, if there is one, into the current folder."""
    if name in MODELS:
        provide_model(name)
    elif (make := STAND_INS.get((page.name, name)) or STAND_INS.get(name)) and not Path(name).exists():
        make(Path(name))
