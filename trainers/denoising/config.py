"""The settings of denoising."""

from collections.abc import Mapping
from typing import ClassVar, Literal

import attrs
from attrs import field
from attrs.validators import ge, gt, le, optional

from stepcell.nets.architectures import ARCHITECTURES
from stepcell.trainers.configs.base import (
    CODE,
    LABELS,
    PREDICTING,
    RUN_ONLY,
    TRAINING,
    ScheduleConfig,
    Settings,
    read_by,
)
from stepcell.trainers.configs.network import NamedNetwork
from stepcell.trainers.configs.pictures import PictureConfig

_BLENDED_OVERLAP = 24  # pixels, of the smallest tiles that fade into each other
_PAPER: Settings = {
    "net": {"depth": 17, "width": 64},
    "stride": 10,
    "steps": None,
    "epochs": 95,
    "batch_size": 128,
    "lr": 1e-3,
    "schedule": {"name": "multistep", "warmup": 0.0, "milestones": [30 / 95, 60 / 95, 90 / 95], "gamma": 0.2},
    "seed": 1,
    "keep": 5,
}
_SMALL_SWINIR: Settings = {
    "net": {"name": "swinir", "width": 32, "depth": 2, "options": {"blocks": 2, "heads": 2}},
    "steps": 1200,
    "batch_size": 4,
    "patch": 24,
    "lr": 2e-3,
}
_SWINIR_PAPER: Settings = {
    "net": {"name": "swinir", "width": 180, "depth": 6},
    "steps": 1_600_000,
    "val_every": 10_000,
    "patch": 128,
    "lr": 2e-4,
    "ema": 0.999,
    "schedule": {"name": "multistep", "warmup": 0.0, "milestones": [0.5, 0.75, 0.875, 0.9375], "gamma": 0.5},
}
_NOISY_ONLY: Settings = {
    "weights": "nbsn-sidd",
    "net.name": "unet",
    "channels": 3,
    "data_format": "noisy",
    "patch": 64,
    "batch_size": 2,
    "steps": 1500,
    "lr": 2e-4,
    "schedule.warmup": 0.1,
    "clip_norm": 1.0,
    "val_every": 750,
}
_SMALL_UNET: Settings = {"net": {"width": 16, "levels": 2}, "lr": 3e-3}


@attrs.frozen(kw_only=True)
class DenoiserConfig(NamedNetwork):
    """The network.

    Args:
        name: `dncnn`; `unet`; one of `editing`'s image networks, such as `swinir` or `nafnet`; or your `module:Class`,
            built with the count of channels and those of these settings that you give: noisy in, clean out.
        depth: DnCNN's convolutions (12), or as in `editing`. Other networks keep their own by default.
        width: DnCNN's channels (32), or likewise.
        receptive_field: How many pixels your own class sees to each side, which tiles then overlap by.
        levels: The encoder stages of NAFNet (4) or the U-Net (5).
        residual: Add the output of FSRCNN, IMDN or RRDB to the input, as the others always do.
        batch_norm: Without it every convolution has a bias, as in the authors' released weights.
        first_bias: With BatchNorm, give the first convolution a bias, as the authors' PyTorch code does.
    """

    TASK: ClassVar[str] = "denoising"

    name: str = field(default="dncnn", metadata=CODE)
    depth: int | None = field(default=None, validator=optional(ge(1)))
    width: int | None = field(default=None, validator=optional(ge(1)))
    receptive_field: int | None = field(default=None, validator=optional(ge(1)))
    batch_norm: bool = True
    first_bias: bool = False
    levels: int | None = field(default=None, validator=optional([ge(1), le(8)]))
    residual: bool = True

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.receptive_field and self.name in ARCHITECTURES:
            raise ValueError(f"'receptive_field' is for a class of your own, not for {self.name}")

    @property
    def margin(self) -> int:
        """The pixels that a tile loses at each inner edge, or 0 where tiles fade into each other instead."""
        is_borrowed = self.name in ARCHITECTURES and ARCHITECTURES[self.name].task != self.TASK
        return 0 if is_borrowed else self.receptive_field or self.depth or 0


@attrs.frozen(kw_only=True)
class DenoisingConfig(PictureConfig):
    """Remove noise. The data is a folder of clean images, to which Gaussian noise is added, of real pairs,
    or with `--preset noisy_only` of noisy images alone.

    Args:
        sigma: The noise's deviation, in grey levels of 255. A blind model is validated at it.
        blind: Train one model for all noise, from none to `--max_sigma`.
        max_sigma: The strongest noise of blind training.
        channels: 3 for colour. With 1, colour files are read as luma.
        patch: The side of a training patch.
        stride: An epoch has as many patches as there are windows this far apart.
        tile: Restore larger images in tiles of this side. By default an image is run whole if that takes under 4 GB,
            or in tiles that give the same result. An export has this side, by default 512.
        input_dir: The name of the folder of noisy shots within the data, if it is an unusual one.
        target_dir: Likewise of the clean images. `.` takes all images as clean.
        strength: For `predict`: how much of the noise to remove. 0 gives the input back.
        choose_model: For `predict`: hand a camera's noise to nbsn-sidd, and grey pictures with white noise to
            dncnn-gray. It is on without `--weights`.
    """

    TASK: ClassVar[str | None] = "denoising"
    PRESETS: ClassVar[Mapping[str, Settings]] = {
        "quick": {},
        "paper": _PAPER,
        "paper_blind": {**_PAPER, "net": {"depth": 20, "width": 64}, "blind": True, "patch": 50},
        "swinir": _SMALL_SWINIR,
        "swinir_paper": _SWINIR_PAPER,
        "large": {"steps": 20_000, "lr": 2e-4},
        "unet": {"net.name": "unet", "patch": 64, "batch_size": 4, "steps": 2000, "lr": 5e-4},
        "noisy_only": _NOISY_ONLY,
    }
    DEMOS: ClassVar[Mapping[str, Settings]] = {
        "swinir": {"steps": 400},
        "unet": {**_SMALL_UNET, "steps": 400},
        "noisy_only": {**_SMALL_UNET, "weights": None, "steps": 600, "val_every": None},
        "large": {"steps": 20, "batch_size": 4},
        # At full size, one sample needs more memory than a laptop has.
        "swinir_paper": {
            "net": _SMALL_SWINIR["net"],
            "patch": 24,
            "batch_size": 4,
            "steps": 20,
            "val_every": None,
        },
    }
    BORROWED_PRESET: ClassVar[str | None] = "large"
    DEFAULT_MODELS: ClassVar[Mapping[str, Settings]] = {
        "dncnn-color": {"net.name": "dncnn", "channels": 3},
        "dncnn-gray": {"net.name": "dncnn", "channels": 1},
    }
    WITH_DEFAULT_MODEL: ClassVar[Settings] = {"choose_model": True}
    DEFAULT_MODEL_NOTE: ClassVar[str] = "An input whose noise suits another model gets that one."
    MINIATURES: ClassVar[Mapping[str, Settings]] = {
        "denoising": {"net.depth": 3, "net.width": 8, "patch": 16, "batch_size": 2}
    }
    DEMO: ClassVar[Settings] = {"net.depth": 6, "steps": 400}

    sigma: float = field(default=25.0, validator=gt(0))
    blind: bool = False
    max_sigma: float = field(default=55.0, validator=gt(0))
    channels: Literal[1, 3] = 1
    patch: int = field(default=40, validator=ge(2), metadata=TRAINING)
    stride: int = field(default=40, validator=ge(1), metadata=TRAINING)
    input_dir: str | None = field(default=None, metadata=LABELS)
    target_dir: str | None = field(default=None, metadata=LABELS)
    strength: float = field(default=1.0, validator=[ge(0), le(1)], metadata=read_by("predict") | RUN_ONLY)
    choose_model: bool = field(default=False, metadata=PREDICTING)
    net: DenoiserConfig = field(default=DenoiserConfig(), metadata=TRAINING)

    steps: int | None = 4000
    batch_size: int = 8
    lr: float = 4e-3
    schedule: ScheduleConfig = field(default=ScheduleConfig(warmup=0.02))

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if (
            self.net.name in ARCHITECTURES
        ):  # As the fields' defaults, one network's sizes would be every network's.
            sizes = {
                name: getattr(self.net, name) or size for name, size in self.net.architecture.sizes.items()
            }
            object.__setattr__(self, "net", attrs.evolve(self.net, **sizes))
        overlap = 2 * self.net.margin or _BLENDED_OVERLAP
        if self.tile is not None and self.tile <= overlap:
            raise ValueError(f"'tile' must be > {overlap}, the overlap of this network's tiles: {self.tile}")
