"""The settings and presets of image and video restoration."""

from collections.abc import Mapping
from typing import ClassVar, Literal, NamedTuple

import attrs
from attrs import field
from attrs.validators import ge, gt, le, lt, optional

from stepcell.nets.architectures import ARCHITECTURES, names_for
from stepcell.trainers.configs.backbone import WithBackbone
from stepcell.trainers.configs.base import CODE, PATH, RUN_ONLY, ScheduleConfig, Settings
from stepcell.trainers.configs.network import NamedNetwork

NETWORKS = tuple(names_for("editing"))


class Job(NamedTuple):
    """Which settings a job takes."""

    home: str
    """Its class, below `trainers.editing`."""
    scales: tuple[int, ...]
    """The first is the default."""
    clips: bool = False
    settings: tuple[str, ...] = ()
    """Those that other jobs refuse."""
    luma_networks: tuple[str, ...] = ()
    """Those that work on luma alone by default."""


JOBS = {
    "sr": Job("jobs:SuperResolution", (4, 2, 3), luma_networks=("fsrcnn",)),
    "restore": Job("jobs:Restoration", (1,)),
    "inpaint": Job("inpainting:Inpainting", (1,), settings=("masks", "holes")),
    "video": Job("video:Video", (4, 1, 2, 3), clips=True),
}


@attrs.frozen(kw_only=True)
class NetConfig(NamedNetwork):
    """The network. A size that is not given is the published one.

    Args:
        name: fsrcnn, imdn, srvgg, rrdb, nafnet, basicvsr, or your own cell as `module:Class` or `file.py:Class`.
        width: Channels. Published: FSRCNN 56, NAFNet 32, the others 64.
        depth: FSRCNN's mapping layers (4), IMDN's blocks (6), SRVGG's inner layers (32), RRDB's blocks (23),
            the blocks of NAFNet's last encoder (28), or BasicVSR's blocks in each direction (30).
        levels: NAFNet's encoder stages (4), or the levels of BasicVSR's flow pyramid (6).
        flow_width: Channels of BasicVSR's flow network (32).
        residual: Learn a correction to the bicubic enlargement, which is far quicker. NAFNet and SRVGG
            always learn a correction.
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
        perceptual: The weight of the distance between the features of `--backbone`.
        adversarial: The weight of the discriminator's verdict, with `--adversarial true`.
        stages: How many of the backbone's four stages the perceptual term compares.
    """

    name: Literal["l1", "mse", "charbonnier", "psnr", "perceptual"] = "mse"
    l1: float | None = field(default=None, validator=optional(ge(0)))
    mse: float | None = field(default=None, validator=optional(ge(0)))
    charbonnier: float | None = field(default=None, validator=optional(ge(0)))
    psnr: float | None = field(default=None, validator=optional(ge(0)))
    perceptual: float | None = field(default=None, validator=optional(ge(0)))
    adversarial: float = field(default=1e-3, validator=gt(0))
    stages: int = field(default=2, validator=[ge(1), le(4)])

    def __attrs_post_init__(self) -> None:
        if not self.weights:
            raise ValueError(f"'{self.name}' is 0 and no other term has a weight")

    @property
    def weights(self) -> dict[str, float]:
        """The terms in use, without the adversarial one."""
        given = {name: getattr(self, name) for name in ("l1", "mse", "charbonnier", "psnr", "perceptual")}
        if given[self.name] is None:
            given[self.name] = 1.0
        return {name: weight for name, weight in given.items() if weight}


@attrs.frozen(kw_only=True)
class DiscriminatorConfig:
    """The discriminator of `--adversarial true`. It has an optimizer of the same kind, and the same schedule.

    Args:
        width: Channels of its first layer.
        lr: Its peak learning rate.
    """

    width: int = field(default=32, validator=ge(1))
    lr: float = field(default=1e-4, validator=gt(0))


_SMALL_NAFNET = {
    "net": {"name": "nafnet", "width": 16, "depth": 1, "levels": 2},
    "steps": 800,
    "batch_size": 4,
    "patch": 40,
    "lr": 5e-3,
    "optimizer.beta2": 0.9,
}
_PRESETS: Mapping[str, Settings] = {
    "quick": {},
    "rrdb": {
        "net": {"name": "rrdb", "width": 16, "depth": 1},
        "loss.name": "l1",
        "steps": 1000,
        "batch_size": 8,
        "patch": 16,
        "lr": 3e-3,
    },
    "nafnet": {**_SMALL_NAFNET, "job": "restore", "loss.name": "psnr"},
    "inpaint": {**_SMALL_NAFNET, "job": "inpaint", "loss.name": "l1"},
    "basicvsr": {
        "job": "video",
        "net": {"name": "basicvsr", "width": 16, "depth": 2, "levels": 2, "flow_width": 8},
        "loss.name": "charbonnier",
        "steps": 800,
        "batch_size": 2,
        "patch": 16,
        "frames": 4,
        "lr": 2e-3,
    },
    # The recipes are MindEditing's, with the networks as their authors published them.
    "paper": {
        "net.residual": False,
        "epochs": 100,
        "patch": 11,
        "lr": 1e-3,
        "schedule": {"name": "constant", "warmup": 0},
    },
    "rrdb_paper": {
        "net": {"name": "rrdb", "residual": False},
        "loss.name": "l1",
        "epochs": 220,
        "batch_size": 128,
        "patch": 40,
        "lr": 2.2e-4,
        "optimizer.beta2": 0.99,
        "schedule": {"warmup": 0, "floor": 0.045},
    },
    "nafnet_paper": {
        "job": "restore",
        "net": {"name": "nafnet", "residual": False},
        "loss.name": "psnr",
        "steps": 1_050_000,  # 8,000 crops of each of GoPro's pairs
        "val_every": 10_000,
        "patch": 256,
        "lr": 1e-3,
        "optimizer.beta2": 0.9,
        "schedule": {"warmup": 0, "floor": 1e-3},
    },
    "basicvsr_paper": {
        "job": "video",
        "net": {"name": "basicvsr", "residual": False},
        "loss.name": "charbonnier",
        "steps": 300_000,  # 37 crops of each of Vimeo90K's clips
        "val_every": 10_000,
        "batch_size": 8,
        "patch": 64,
        "frames": 14,
        "lr": 2e-4,
        "optimizer.beta2": 0.99,
        "schedule": {"warmup": 0, "floor": 5e-4},
        "tile": 128,
    },
}


@attrs.frozen(kw_only=True)
class EditingConfig(WithBackbone):
    """Super-resolution, deblurring and other same-size pairs, inpainting, and video super-resolution.

    Args:
        preset: `quick` (FSRCNN), `rrdb`, `nafnet`, `inpaint` and `basicvsr` take minutes on a CPU. `paper`
            (FSRCNN), `rrdb_paper`, `nafnet_paper` and `basicvsr_paper` have the published sizes.
        job: `sr` enlarges, `restore` maps between images of one size, `inpaint` fills holes, and `video`
            enlarges or restores clips.
        scale: The enlargement. By default 4 for `sr` and `video`, and 1 otherwise.
        channels: 1 is luma only, 3 is RGB. By default 1 for super-resolution with FSRCNN, and 3 otherwise.
        adversarial: Train against a discriminator.
        flow_weights: Weights for BasicVSR's SPyNet, which then stays frozen for a quarter of the run.
        patch: The side of a training patch, in input pixels.
        frames: The length of a training clip.
        stills: For `video`: make clips by moving over each image. Images of several sizes always are stills.
        input_dir: The name of the folder of inputs within the data, if it is an unusual one.
        target_dir: The name of the folder of targets within the data; `.` takes every image.
        blur: The sigma of the Gaussian that makes the inputs at scale 1, where the data has none.
        masks: For `inpaint`: a folder of masks to draw from at random. White is a hole.
        hole_share: About how much of an image random holes cover.
        hole_width: The widest random hole, in pixels.
        holes: For `predict` with `inpaint`: a mask, or a folder of masks named as the images. By default the
            transparent pixels.
        score_on: By default `y` past scale 1, and `rgb` at scale 1.
        border: Pixels at each side that are not scored. By default the scale, or none at scale 1.
        tile: Larger inputs are restored in overlapping tiles of this side.
        tile_frames: Longer clips are restored in overlapping parts of this length.
    """

    TASK: ClassVar[str | None] = "editing"
    PRESETS: ClassVar[Mapping[str, Settings]] = _PRESETS
    DEMO: ClassVar[Settings] = {"steps": 1000}

    steps: int | None = 3000
    lr: float = 4e-3
    schedule: ScheduleConfig = ScheduleConfig(warmup=0.03)

    job: Literal["sr", "restore", "inpaint", "video"] = "sr"
    scale: Literal[1, 2, 3, 4] | None = None
    channels: Literal[1, 3] | None = None
    net: NetConfig = NetConfig()
    loss: LossConfig = LossConfig()
    adversarial: bool = False
    discriminator: DiscriminatorConfig = DiscriminatorConfig()
    flow_weights: str | None = field(default=None, metadata=RUN_ONLY | PATH)

    patch: int = field(default=24, validator=ge(8))
    frames: int = field(default=5, validator=ge(2))
    stills: bool = False
    input_dir: str | None = None
    target_dir: str | None = None
    blur: float = field(default=1.6, validator=gt(0))
    masks: str | None = field(default=None, metadata=PATH)
    hole_share: float = field(default=0.15, validator=[gt(0), lt(1)])
    hole_width: int = field(default=8, validator=ge(2))
    holes: str | None = field(default=None, metadata=RUN_ONLY)

    score_on: Literal["y", "rgb"] | None = None
    border: int | None = field(default=None, validator=optional(ge(0)))
    tile: int = field(default=256, validator=ge(32))
    tile_frames: int = field(default=12, validator=ge(3))

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        job, network = JOBS[self.job], ARCHITECTURES.get(self.net.name)
        if self.zoom not in job.scales:
            if self.zoom == 1:
                raise ValueError("'scale' 1 enlarges nothing. For pairs of one size, pass --job restore")
            raise ValueError(f"'scale' must be {job.scales[0]} with --job {self.job}: {self.scale}")
        if network and network.clips != job.clips:
            raise ValueError("'job' video and --net.name basicvsr go together. --preset basicvsr sets both")
        if self.flow_weights and self.net.name != "basicvsr":
            raise ValueError("'flow_weights' is for --net.name basicvsr")
        for name, other in JOBS.items():
            if given := [own for own in other.settings if getattr(self, own) and own not in job.settings]:
                raise ValueError(f"'{given[0]}' is for --job {name}")
        if self.score_on == "rgb" and self.colours == 1:
            raise ValueError("'score_on' rgb needs --channels 3")

    @property
    def zoom(self) -> int:
        """The scale, with its default."""
        return self.scale or JOBS[self.job].scales[0]

    @property
    def colours(self) -> int:
        """The channels, with their default."""
        return self.channels or (1 if self.net.name in JOBS[self.job].luma_networks else 3)
