"""Published models by name. Each file comes from its authors: stepcell redistributes no weights."""

from collections.abc import Mapping
from typing import Any

import attrs


@attrs.frozen(kw_only=True)
class Model:
    task: str
    summary: str
    url: str
    sha256: str
    megabytes: float
    score: str
    terms: str
    file: str = attrs.Factory(lambda self: self.url.rpartition("/")[2], takes_self=True)
    """The file's name in the folder STEPCELL_MODELS and in the cache."""
    settings: Mapping[str, Any] = attrs.field(factory=dict)
    """What its tensors cannot tell."""
    facts: Mapping[str, Any] = attrs.field(factory=dict)
    detector: str | None = None
    """The model that finds its objects in `predict`, unless the user says where they are."""


_GITHUB = "https://raw.githubusercontent.com"
_DNCNN = f"{_GITHUB}/cszn/DnCNN/e93b27812d3ff523a3a79d19e5e50d233d7a8d0a/model"
_IMDN = f"{_GITHUB}/Zheng222/IMDN/8f158e6a5ac9db6e5857d9159fd4a6c4214da574/checkpoints"
_REAL_ESRGAN = "https://github.com/xinntao/Real-ESRGAN/releases/download"
_BLIND = {"blind": True, "max_sigma": 55.0}
_UNSTATED = "none stated"

MODELS = {
    "dncnn-gray": Model(
        task="denoising",
        summary="DnCNN-B: grey images, sigma 0 to 55",
        url=f"{_DNCNN}/GD_Gray_Blind.mat",
        sha256="37f76da0b71dd2b2789ce91848fe2f184ab486203c9af9ac1b98199b60ea02b0",
        megabytes=2.8,
        score="30.36 dB, Set12, sigma 25",
        terms=_UNSTATED,
        settings=_BLIND,
    ),
    "dncnn-color": Model(
        task="denoising",
        summary="DnCNN-B: colour images, sigma 0 to 55",
        url=f"{_DNCNN}/GD_Color_Blind.mat",
        sha256="57db5437a44037e7675a99042fe7b14d3dcdf1c333d3ec665855566e8a59795c",
        megabytes=2.8,
        score="31.90 dB, Set5, sigma 25",
        terms=_UNSTATED,
        settings=_BLIND,
    ),
    "dncnn3": Model(
        task="denoising",
        summary="DnCNN-3: grey noise and JPEG blocks",
        url=f"{_DNCNN}/DnCNN3.mat",
        sha256="3962377d522b6728417e364bf7a589cf34ddfb592af0bd9769e53f8123d17677",
        megabytes=2.8,
        score="30.19 dB, Set12, sigma 25",
        terms=_UNSTATED,
        settings=_BLIND,
    ),
    "nbsn-sidd": Model(
        task="denoising",
        summary="TM-BSN's U-Net: the noise of real cameras",
        url=f"{_GITHUB}/parkjun210/TM-BSN/efde5a84e3ffa70258d4a1f460c581e2cc94d4ee/ckpt/NBSN_SIDD.pth",
        sha256="4f13ce9297207e7657a2319023f18f0cfc1a23c85feb6078d525ab768e269b60",
        megabytes=4.1,
        score="36.07 dB, CC15",
        terms=_UNSTATED,
    ),
    **{
        f"imdn-x{scale}": Model(
            task="editing",
            summary=f"IMDN: enlarges clean images {scale} times",
            url=f"{_IMDN}/IMDN_x{scale}.pth",
            sha256=sha256,
            megabytes=2.9 if scale == 4 else 2.8,
            score=score,
            terms=_UNSTATED,
        )
        for scale, score, sha256 in (
            (2, "38.00 dB, Set5 (paper)", "740b39653592bd3f49955a21cd9e16f2d37f2c413368cc09327601b8fbe42ce1"),
            (3, "34.36 dB, Set5 (paper)", "11b1716a19bc16e5e353e1db798d476169338e631eb170c82d765559888cb028"),
            (4, "32.21 dB, Set5", "e660c38221147217a136debeb99eb304d62d9c0f73ac421ed66281b619719714"),
        )
    },
    "realesrgan-x4": Model(
        task="editing",
        summary="Real-ESRGAN: enlarges degraded photographs 4 times",
        url=f"{_REAL_ESRGAN}/v0.1.0/RealESRGAN_x4plus.pth",
        sha256="4fa0d38905f75ac06eb49a7951b426670021be3018265fd191d2125df9d682f1",
        megabytes=67,
        score="",
        terms="BSD-3-Clause",
    ),
    "realesrgan-compact-x4": Model(
        task="editing",
        summary="Real-ESRGAN's small network, for the same",
        url=f"{_REAL_ESRGAN}/v0.2.5.0/realesr-general-x4v3.pth",
        sha256="8dc7edb9ac80ccdc30c3a5dca6616509367f05fbc184ad95b731f05bece96292",
        megabytes=4.9,
        score="",
        terms="BSD-3-Clause",
    ),
    "simplepose-lite": Model(
        task="pose",
        summary="Ultralight-SimplePose: people, with COCO's 17 joints",
        url=f"{_GITHUB}/dog-qiuqiu/Ultralight-SimplePose/40f9b5d13ef53851d2c2747e2ad884cfb1476291/model/deploy.onnx",
        sha256="401b3204f5998970c17678f8acc53d798ec79ce5c7b02167067c5b71c954a786",
        megabytes=2.4,
        score="AP 0.518, COCO (authors)",
        terms=_UNSTATED,
        facts={"guessed": None},
        detector="detr-r50",
    ),
    "mobilefacenet": Model(
        task="face",
        summary="MobileFaceNet: recognises the faces that yunet finds",
        url=f"{_GITHUB}/Xiaoccer/MobileFaceNet_Pytorch/26bd8d262017e472a3c7f56d62929e2138a70aeb/model/best/068.ckpt",
        sha256="e839247cdbdfc023fb7cadeaf53a4549d50c8fc24ad154c02e35920ea8910d99",
        megabytes=4.1,
        score="99.30%, LFW (authors)",
        terms="none stated; trained on CASIA-WebFace, a research set",
        facts={"threshold": 0.5},  # docs/face.md has its error rates
    ),
    "yunet": Model(
        task="--detector",
        summary="YuNet: finds faces and their five landmarks",
        url=f"{_GITHUB}/ShiqiYu/libfacedetection.train/0047ac24afb1a50a0c6105001c89d1b5b805dbf1/onnx/yunet_n_640_640.onnx",
        sha256="25a606a145a5b6d7271ae138fbd00eba91dad8b83222ae3f2c7ecd0f4a7b0e31",
        megabytes=0.3,
        score="",
        terms="Apache-2.0",
    ),
    "detr-r50": Model(
        task="detection",
        summary="DETR with ResNet-50: COCO's 80 classes",
        url="hf://facebook/detr-resnet-50@1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b/model.safetensors",
        file="detr-resnet-50.safetensors",
        sha256="830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81",
        megabytes=167,
        score="AP 0.420, COCO (paper)",
        terms="Apache-2.0",
        facts={"settings": {"draw_score": 0.8}},  # its best F1; at 0.5, half of what is drawn is wrong
    ),
    "fasterrcnn-r50": Model(
        task="detection",
        summary="torchvision's Faster R-CNN: COCO's 80 classes",
        url="https://download.pytorch.org/models/fasterrcnn_resnet50_fpn_coco-258fb6c6.pth",
        sha256="258fb6c638b15964ddcdd1ae0748c5eef1be9e732750120cc857feed3faac384",
        megabytes=168,
        score="AP 0.370, COCO (torchvision)",
        terms="see torchvision",
    ),
}
