"""The table of networks. To add one, write its file with an `Architecture`, and give it a row here.

A row is imported on use, so that the settings can list the names without MindSpore.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from stepcell.runtime.locate import locate

Shapes = Mapping[str, tuple[int, ...]]
Settings = Mapping[str, Any]
Arrays = dict[str, Any]


class Entry(NamedTuple):
    """What the settings know of a network without importing it."""

    task: str
    """The task whose `--net.name` takes it, or "backbone"."""
    home: str
    """The module below `nets` whose `ARCHITECTURE` it is."""
    takes: str = "image"
    """An "image" (N, C, H, W), a "clip" (N, T, C, H, W), or a "pair" of frames (N, 2C, H, W)."""


ARCHITECTURES = {
    "dncnn": Entry("denoising", "restoration.dncnn"),
    "unet": Entry("denoising", "restoration.unet"),
    "fsrcnn": Entry("editing", "restoration.fsrcnn"),
    "rrdb": Entry("editing", "restoration.rrdb"),
    "nafnet": Entry("editing", "restoration.nafnet"),
    "basicvsr": Entry("editing", "video.basicvsr", takes="clip"),
    "imdn": Entry("editing", "restoration.imdn"),
    "srvgg": Entry("editing", "restoration.srvgg"),
    "swinir": Entry("editing", "restoration.swinir"),
    "mimo": Entry("editing", "restoration.mimo"),
    "basicvsrpp": Entry("editing", "video.basicvsrpp", takes="clip"),
    "ifrnet": Entry("editing", "video.ifrnet", takes="pair"),
    "poseresnet": Entry("pose", "pose.pose_resnet"),
    "omnipose": Entry("pose", "pose.omnipose"),
    "light_head": Entry("pose", "pose.light_head"),
    "hrnet": Entry("pose", "pose.hrnet"),
    **{f"r{depth}": Entry("face", "face.resnet") for depth in (9, 18, 34, 50, 100, 152)},
    **{f"ir{depth}": Entry("face", "face.resnet") for depth in (9, 18, 34, 50, 100, 152)},
    "mobilefacenet": Entry("face", "face.mobilefacenet"),
    "fasterrcnn": Entry("detection", "detection.faster_rcnn"),
    "detr": Entry("detection", "detection.detr"),
    "resnet": Entry("backbone", "backbones.resnet"),
    "mobilenetv3_large": Entry("backbone", "backbones.mobilenet"),
    "mobilenetv3_small": Entry("backbone", "backbones.mobilenet"),
    "dinov2": Entry("backbone", "backbones.vit"),
    "vit": Entry("backbone", "backbones.vit"),
    "onnx_restorer": Entry("editing", "imported.tasks.restorer"),
    "onnx_heatmaps": Entry("pose", "imported.tasks.heat_maps"),
    "onnx_embedder": Entry("face", "imported.tasks.embedder"),
    "onnx_detector": Entry("detection", "imported.tasks.detector"),
    "onnx_backbone": Entry("backbone", "imported.tasks.backbone"),
}
IMPORTED = {row.task: name for name, row in ARCHITECTURES.items() if row.home.startswith("imported.")}
"""For each task, the row whose network an ONNX file brings."""
IMPORTED["denoising"] = IMPORTED["editing"]


def unchanged(arrays: Arrays, network: Any) -> Arrays:
    return arrays


@attrs.frozen(kw_only=True)
class Published:
    """How another code base saves a network: what tells its files, and where their tensors belong."""

    title: str
    """Such as "ESRGAN (BasicSR)"."""
    landmarks: Sequence[str]
    """A few tensor names that each of its files has, and no other architecture's."""
    detect: Callable[[Shapes], Settings]
    """From a file's shapes, the dotted settings without which its weights would compute something else."""
    name: Callable[[str, Any], str | None]
    """From a tensor's path in the network, and the network: its name in the file, or None if it has none.

    The paths of stock layers' tensors end as in PyTorch: `weight`, `bias`, `running_mean`, `running_var`.
    """
    common_names: bool = False
    """Whether any plain chain of layers may have the landmarks, so that only `detect` tells its files."""
    defaults: Settings = attrs.field(factory=dict)
    """The authors' preprocessing, and other settings that a user may change."""
    hinted: Callable[[Shapes, str], Settings] = lambda shapes, file: {}
    """More of those, which follow from a file's shapes and its name."""
    facts: Callable[[Shapes], dict[str, Any]] = lambda shapes: {}
    """What is known of the data, as a model file of the task would hold it."""
    ignored: str = "$^"
    """A pattern for the names of tensors that the network rightly has no place for."""
    imported: Callable[[Arrays, Any], Arrays] = unchanged
    """Rearranges the file's tensors, by the file's names, into the network's layout."""
    exported: Callable[[Arrays, Any], Arrays] = unchanged
    """The inverse of `imported`."""
    wrapper: str = ""
    """The key under which the authors' loader looks for the state dict, or a port's prefix of its names."""
    assumed: Mapping[str, str] = attrs.field(factory=dict)
    """For each setting that changes the function and that no file tells: the warning, unless the user gives it."""


@attrs.frozen(kw_only=True)
class Architecture:
    """All that the tasks know of a network.

    Two facts follow from its sizes, and so are attributes of its cell: `receptive_field`, the input pixels that an
    output pixel sees to each side (None if it sees all), and `size_multiple`, on which tiles must start.
    """

    cell: type
    build: Callable[..., Any] | None = None
    """By default `cell`. It gets those of `name`, the `net` settings and the task's needs that it names."""
    published: Sequence[Published] = ()
    """`export --format pth` writes the first that can hold the network."""
    ports: Sequence[Published] = ()
    """MindSpore scripts, which may have the authors' names and compute something else. They go first for a file that
    MindSpore saved, and `export --zoo_names true` writes the first that can hold the network.
    """
    fine_tuning: Settings = attrs.field(factory=dict)
    """The settings under which a run from published weights does them no harm."""
    pretrained: Callable[[Any], str] | None = None
    """From a backbone's settings, the name of its ImageNet weights on the Hugging Face hub, or a `ValueError`."""
    pretrained_rate: float = 1.0
    """The multiple of the learning rate that a pretrained backbone bears, unless `--optimizer.rates` gives one."""
    preset: str | None = None
    """The preset that trains it, where `quick`'s recipe would not."""
    sizes: Settings = attrs.field(factory=dict)
    """The network's sizes in its own task, where the settings give none and the published ones are too slow."""
    smallest_batch: int = 1
    stride: Callable[[Any], int] = lambda settings: 4
    """For pose, from its settings: the input pixels for each pixel of its coarsest features."""
    jobs: Sequence[str] = ()
    """The jobs of editing that it is limited to."""
    on_luma: bool = False
    """Whether it enlarges luma alone, unless told otherwise."""
    rates: Mapping[str, float] = attrs.field(factory=dict)
    """Parts with their own multiple of the learning rate."""
    thaw: Mapping[str, float] = attrs.field(factory=dict)
    """Parts that stay still for a first share of a run, if they start from trained weights."""
    is_users: bool = False
    """Whether it is a class or function of the user's, of which nothing else is known."""


def names_for(task: str) -> list[str]:
    """A task's own networks first. Denoising and editing share those for images."""
    other = {"denoising": "editing", "editing": "denoising"}.get(task)
    shared = [name for name, row in ARCHITECTURES.items() if row.task == other and row.takes == "image"]
    return [name for name, row in ARCHITECTURES.items() if row.task == task] + shared


def architecture(name: str, flag: str = "") -> Architecture:
    """A row of the table, or the user's `module:Class`, which the `flag` gave."""
    if name in ARCHITECTURES:
        return locate(f"stepcell.nets.{ARCHITECTURES[name].home}:ARCHITECTURE")
    own = locate(name, flag)
    return Architecture(cell=own if isinstance(own, type) else object, build=own, is_users=True)


def by_rules(rules: Mapping[str, str | Callable[..., str]]) -> Callable[[str, Any], str | None]:
    """A `Published.name` from patterns for the start of a path. The first that matches is replaced.

    A replacement is a template, or a function of the pattern's groups, of which numbers come as `int`.
    """

    def name(path: str, network: Any = None) -> str | None:
        for pattern, theirs in rules.items():
            if match := re.match(rf"(?:{pattern})(?=\.|$)", path):
                groups = [int(group) if group and group.isdigit() else group for group in match.groups()]
                return (match.expand(theirs) if isinstance(theirs, str) else theirs(*groups)) + path[
                    match.end() :
                ]
        return None

    return name


def count(shapes: Shapes, pattern: str) -> int:
    """How many different texts the pattern's group takes among the names: the length of a list of layers."""
    return len({match[1] for name in shapes if (match := re.match(pattern, name))})
