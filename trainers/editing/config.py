"""The settings and presets of image and video restoration."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple

import attrs
from attrs import field
from attrs.validators import ge, gt, le, lt, optional

from stepcell.datasets.editing import steps as degradation
from stepcell.nets.architectures import ARCHITECTURES, names_for
from stepcell.trainers.configs.backbone import BackboneConfig
from stepcell.trainers.configs.base import (
    CODE,
    LABELS,
    PATH,
    PREDICTING,
    RUN_ONLY,
    TRAINING,
    ScheduleConfig,
    Settings,
    read_by,
)
from stepcell.trainers.configs.network import NamedNetwork
from stepcell.trainers.configs.pictures import PictureConfig
from stepcell.trainers.editing.presets import DEMOS, PRESETS

NETWORKS = tuple(names_for("editing"))
_MINIATURE = {"net.width": 4, "net.depth": 1, "scale": 2, "patch": 16, "batch_size": 2}
_TERMS = ("l1", "mse", "charbonnier", "psnr", "frequency", "census", "perceptual")


class Job(NamedTuple):
    """Which settings a job takes."""

    home: str
    """The job's class, below `trainers.editing`."""
    scales: tuple[int, ...]
    """The first is the default."""
    takes: str = "image"
    """As in the table of architectures."""
    settings: tuple[str, ...] = ()
    """The settings that only this job takes."""


JOBS = {
    "sr": Job("jobs:SuperResolution", (4, 2, 3, 8)),
    "restore": Job("jobs:Restoration", (1,)),
    "inpaint": Job("inpainting:Inpainting", (1,), settings=("masks", "holes")),
    "video": Job("video:Video", (4, 1, 2, 3), takes="clip"),
    "interpolate": Job("interpolation:Interpolation", (1,), takes="pair"),
}


@attrs.frozen(kw_only=True)
class NetConfig(NamedNetwork):
    """The network. A size that is not given is the published one.

    Args:
        name: fsrcnn, imdn, srvgg, rrdb, swinir, nafnet, mimo, dncnn; basicvsr or basicvsrpp for video; ifrnet to
            interpolate; or your own cell as `module:Class` or `file.py:Class`.
        width: Channels. Published: FSRCNN 56, SwinIR 180, NAFNet, MIMO-UNet and IFRNet 32, the others 64.
        depth: FSRCNN's mapping layers (4), IMDN's blocks (6), SRVGG's inner layers (32), RRDB's blocks (23),
            SwinIR's groups (6), the blocks of NAFNet's last encoder (28), of each stage of MIMO-UNet (8), or of
            each pass of BasicVSR (30) and BasicVSR++ (7).
        levels: NAFNet's or IFRNet's encoder stages (4), or the levels of SPyNet, which is BasicVSR's flow network (6).
        flow_width: SPyNet's channels (32).
        residual: Learn a correction to the bicubic enlargement, which is far quicker. NAFNet, MIMO-UNet and
            SRVGG always learn a correction.
    """

    TASK: ClassVar[str] = "editing"

    name: str = field(default="fsrcnn", metadata=CODE)
    width: int | None = field(default=None, validator=optional(ge(1)))
    depth: int | None = field(default=None, validator=optional(ge(1)))
    levels: int | None = field(default=None, validator=optional([ge(1), le(8)]))
    flow_width: int | None = field(default=None, validator=optional(ge(1)))
    residual: bool = True


@attrs.frozen(kw_only=True)
class LossConfig:
    """The loss: the term that `name` picks, with weight 1, plus every term that is given a weight.

    Args:
        name: The main term.
        l1: The weight of the mean absolute error.
        mse: The weight of the mean squared error.
        charbonnier: The weight of the smoothed absolute error.
        psnr: The weight of the negative PSNR.
        frequency: The weight of the mean absolute error of the Fourier transform.
        census: The weight of the distance between the soft census transforms.
        perceptual: The weight of the distance between the features of `--backbone`.
        adversarial: The weight of the discriminator's verdict, with `--adversarial true`.
        stages: How many of the backbone's four stages the perceptual term compares.
    """

    name: Literal["l1", "mse", "charbonnier", "psnr", "perceptual"] = "mse"
    l1: float | None = field(default=None, validator=optional(ge(0)))
    mse: float | None = field(default=None, validator=optional(ge(0)))
    charbonnier: float | None = field(default=None, validator=optional(ge(0)))
    psnr: float | None = field(default=None, validator=optional(ge(0)))
    frequency: float | None = field(default=None, validator=optional(ge(0)))
    census: float | None = field(default=None, validator=optional(ge(0)))
    perceptual: float | None = field(default=None, validator=optional(ge(0)))
    adversarial: float = field(default=1e-3, validator=gt(0))
    stages: int = field(default=2, validator=[ge(1), le(4)])

    def __attrs_post_init__(self) -> None:
        if not self.weights:
            raise ValueError(f"'{self.name}' is 0 and no other term has a weight")

    @property
    def weights(self) -> dict[str, float]:
        """The terms in use, without the adversarial one."""
        given = {name: getattr(self, name) for name in _TERMS}
        if given[self.name] is None:
            given[self.name] = 1.0
        return {name: weight for name, weight in given.items() if weight}


@attrs.frozen(kw_only=True)
class DiscriminatorConfig:
    """The discriminator of `--adversarial true`. It has an optimizer of the same kind, and the same schedule.

    Args:
        name: `patch` scores patches of 8 pixels; `unet`, Real-ESRGAN's, scores every pixel.
        width: Channels of its first layer.
        lr: Its peak learning rate.
    """

    name: Literal["patch", "unet"] = "patch"
    width: int = field(default=32, validator=ge(1))
    lr: float = field(default=1e-4, validator=gt(0))


@attrs.frozen(kw_only=True)
class EditingConfig(PictureConfig):
    """Super-resolution, deblurring and other same-size pairs, inpainting, video restoration and interpolation.

    Args:
        preset: Those named `paper` have the published sizes and recipes, and `realworld` fine-tunes Real-ESRGAN.
            The others take minutes on a CPU; `quick` is FSRCNN.
        job: `sr` enlarges, `restore` maps between images of one size, `inpaint` fills holes, `video` enlarges
            or restores clips, and `interpolate` makes the frame between two others.
        scale: The enlargement. By default 4 for `sr` and `video`, and 1 otherwise. 8 is for `sr`.
        channels: 1 is luma only, 3 is RGB. By default 1 for super-resolution with FSRCNN, and 3 otherwise.
        adversarial: Train against a discriminator.
        discriminator_weights: For `--discriminator.name unet`: Real-ESRGAN's `netD` file, to start from.
        flow_weights: Weights for BasicVSR's SPyNet, which then stays frozen for a quarter of the run.
        patch: The side of a training patch, in input pixels.
        frames: The length of a training clip.
        stills: Make clips by moving over each image. Images of several sizes always are stills.
        motion: For `interpolate`: the most pixels by which a still moves between the two input frames.
        factor: For `predict` with `interpolate`: how many times the frame rate is raised.
        input_dir: The name of the folder of inputs within the data, if it is an unusual one.
        target_dir: The name of the folder of targets within the data; `.` takes every image.
        blur: The sigma of the Gaussian that makes the inputs at scale 1, where the data has none.
        degrade: Steps that make the inputs in place of that blur or bicubic, such as `[blur: [0.2, 3], noise: 10,
            jpeg: 30]`: blur, sinc, resize, noise, poisson, jpeg and one_of.
        masks: For `inpaint`: a folder of masks to draw from at random. White is a hole.
        hole_share: About how much of an image random holes cover.
        hole_width: The widest random hole, in pixels.
        holes: For `predict` with `inpaint`: a mask, or a folder of masks named as the images. By default the
            transparent pixels.
        score_on: By default `y` past scale 1, and `rgb` at scale 1.
        border: Pixels at each side that are not scored. By default the scale, or none at scale 1.
        tile: Restore larger inputs in overlapping tiles of this side. By default an input is run whole if that
            takes under 4 GB, or in tiles that give the same result. An export has this side, by default 256.
        tile_frames: Longer clips are restored in overlapping parts of this length.
        deblock: For `predict`: clean visibly compressed JPEG pictures with dncnn3 first. It is on without `--weights`.
    """

    TASK: ClassVar[str | None] = "editing"
    PRESETS: ClassVar[Mapping[str, Settings]] = PRESETS
    DEMOS: ClassVar[Mapping[str, Settings]] = DEMOS
    DEFAULT_MODELS: ClassVar[Mapping[str, Settings]] = {
        f"imdn-x{scale}": {"job": "sr", "holes": None, "net.name": "imdn", "scale": scale, "channels": 3}
        for scale in (4, 2, 3)
    }
    WITH_DEFAULT_MODEL: ClassVar[Settings] = {"deblock": True}
    MINIATURES: ClassVar[Mapping[str, Settings]] = {
        "editing": _MINIATURE,
        "GAN": {**_MINIATURE, "adversarial": True, "discriminator.width": 2},
    }
    DEMO: ClassVar[Settings] = {"steps": 1000}

    steps: int | None = 3000
    lr: float = 4e-3
    schedule: ScheduleConfig = ScheduleConfig(warmup=0.03)

    job: Literal["sr", "restore", "inpaint", "video", "interpolate"] = "sr"
    scale: Literal[1, 2, 3, 4, 8] | None = None
    channels: Literal[1, 3] | None = None
    net: NetConfig = field(default=NetConfig(), metadata=TRAINING)
    backbone: BackboneConfig = field(default=BackboneConfig(), metadata=TRAINING | {"of_loss": True})
    loss: LossConfig = field(default=LossConfig(), metadata=TRAINING)
    adversarial: bool = field(default=False, metadata=TRAINING)
    discriminator: DiscriminatorConfig = field(default=DiscriminatorConfig(), metadata=TRAINING)
    discriminator_weights: str | None = field(default=None, metadata=TRAINING | RUN_ONLY | PATH)
    deblock: bool = field(default=False, metadata=PREDICTING)
    flow_weights: str | None = field(default=None, metadata=TRAINING | RUN_ONLY | PATH)

    patch: int = field(default=24, validator=ge(8), metadata=TRAINING)
    frames: int = field(default=5, validator=ge(2))
    stills: bool = field(default=False, metadata=LABELS)
    motion: float = field(default=16.0, validator=gt(0), metadata=LABELS)
    factor: Literal[2, 4] = field(default=2, metadata=read_by("predict") | RUN_ONLY)
    input_dir: str | None = field(default=None, metadata=LABELS)
    target_dir: str | None = field(default=None, metadata=LABELS)
    blur: float = field(default=1.6, validator=gt(0), metadata=LABELS)
    degrade: list[Any] = field(factory=list, metadata=LABELS)
    masks: str | None = field(default=None, metadata=LABELS | PATH)
    hole_share: float = field(default=0.15, validator=[gt(0), lt(1)], metadata=LABELS)
    hole_width: int = field(default=8, validator=ge(2), metadata=LABELS)
    holes: str | None = field(default=None, metadata=read_by("predict") | RUN_ONLY | PATH)

    score_on: Literal["y", "rgb"] | None = field(default=None, metadata=LABELS)
    border: int | None = field(default=None, validator=optional(ge(0)), metadata=LABELS)
    tile: int | None = field(default=None, validator=optional(ge(32)))
    tile_frames: int = field(default=12, validator=ge(3), metadata=read_by("train eval predict export"))

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        job, network = JOBS[self.job], ARCHITECTURES.get(self.net.name)
        if self.enlargement not in job.scales:
            if self.enlargement == 1:
                raise ValueError("'scale' 1 enlarges nothing. For pairs of one size, pass --job restore")
            scales = "|".join(map(str, sorted(job.scales)))
            raise ValueError(f"'scale' must be {scales} with --job {self.job}, not {self.scale}")
        if network and network.takes != job.takes:
            takes = network.takes if job.takes == "image" else job.takes
            own = next(name for name, row in JOBS.items() if row.takes == takes)
            names = [name for name in NETWORKS if ARCHITECTURES[name].takes == takes]
            raise ValueError(
                f"'job' {own} and --net.name {' or '.join(names)} go together. --preset {names[0]} sets both"
            )
        if network and network.task != self.TASK and self.job not in (jobs := self.net.architecture.jobs):
            raise ValueError(f"'job' must be {' or '.join(jobs)} with --net.name {self.net.name}")
        if self.flow_weights and "flow" not in self.net.architecture.rates:
            raise ValueError("'flow_weights' is for a network with SPyNet, such as --net.name basicvsr")
        if self.discriminator_weights and not (self.adversarial and self.discriminator.name == "unet"):
            raise ValueError("'discriminator_weights' is for --adversarial true --discriminator.name unet")
        if self.factor != 2 and self.job != "interpolate":
            raise ValueError("'factor' is for --job interpolate. A model's enlargement is its --scale")
        if self.degrade and self.job in ("inpaint", "interpolate"):
            raise ValueError(f"'degrade' is not for --job {self.job}")
        try:
            degradation.parse(self.degrade)
        except ValueError as error:
            raise ValueError(f"'degrade' {error}") from None
        for name, other in JOBS.items():
            if given := [own for own in other.settings if getattr(self, own) and own not in job.settings]:
                raise ValueError(f"'{given[0]}' is for --job {name}")
        if self.score_on == "rgb" and self.colours == 1:
            raise ValueError("'score_on' rgb needs --channels 3")

    @property
    def enlargement(self) -> int:
        """The scale, with its default."""
        return self.scale or JOBS[self.job].scales[0]

    @property
    def colours(self) -> int:
        """The channels, with their default."""
        return self.channels or (1 if self.job == "sr" and self.net.architecture.on_luma else 3)
