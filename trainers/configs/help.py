"""What each verb's `--help` lists. Every verb accepts every flag, so that one config file serves them all."""

from collections.abc import Mapping
from typing import Any

import attrs

from stepcell.trainers.configs.base import TrainConfig
from stepcell.trainers.configs.pictures import PictureConfig

_DATA = "data val_data train_split val_split data_format bit_depth skip_bad data_url seed"
_DEVICE = "threads fast_kernels device_target device_id"
_FROM_WEIGHTS = "The network's settings come with --weights. For a bare file, `train --help` lists them."
_LABELS = {"metavar": "coco|yolo|voc"}


@attrs.frozen
class Verb:
    summary: str
    shared: str
    """Which of the settings of every task it reads. Empty: all that are about training."""
    note: str = ""
    reworded: Mapping[str, Mapping[str, str]] = attrs.field(factory=dict)
    """The help of flags that mean something else to each verb."""


VERBS = {
    "train": Verb("Train, validate and save.", ""),
    "eval": Verb(
        "Score a model on validation data.", f"weights out batch_size ranks {_DATA} {_DEVICE}", _FROM_WEIGHTS
    ),
    "predict": Verb(
        "Run a model on files.",
        f"weights input out format bit_depth skip_bad resume batch_size {_DEVICE}",
        _FROM_WEIGHTS,
        {
            "input": {"help": "An image, a video or a folder."},
            "resume": {"help": "Skip the inputs that are done in `--out`."},
            "format": {
                "metavar": "png|jpg|webp|tif|same|coco|yolo|voc",
                "help": "The format of the pictures; or, for detection and pose, of labels that are written too.",
            },
        },
    ),
    "export": Verb(
        "Write a model for another runtime.",
        "weights out format dynamic data val_data",
        _FROM_WEIGHTS,
        {"format": {"metavar": "mindir|onnx|ckpt|pth", "help": "The file's format. Default: mindir."}},
    ),
    "check": Verb(
        "Read all data and test the gradients, without training.",
        f"weights out preset batch_size amp {_DATA} {_DEVICE}",
    ),
    "find_lr": Verb(
        "Raise the learning rate over 100 steps, plot the loss, and suggest --lr.",
        f"weights out preset batch_size accumulate optimizer clip_norm amp mode ranks workers {_DATA} {_DEVICE}",
    ),
    "replay": Verb(
        "Repeat the step that stopped a run on NaN.",
        f"input mode ranks {_DEVICE}",
        reworded={"input": {"help": "The `blackbox` folder of the run."}},
    ),
    "convert": Verb(
        "Write the labels of detection or pose data in another format.",
        f"out format {_DATA}",
        reworded={
            "data": {"help": "The labelled images, as for `train`."},
            "out": {"help": "The folder to write to."},
            "format": _LABELS | {"help": "The format to write. Pose has no voc."},
        },
    ),
}
_READERS = {
    "predict": "gallery threshold holes draw_score strength",
    "train eval predict": "tile tile_frames boxes box_threshold joint_threshold nms_threshold",
    "train eval predict export": "net.candidates net.proposals",
    "train check": "net backbone augment margin targets loss adversarial discriminator patch stride flow_weights "
    "beta_rate model_parallel sample_rate per_identity two_view two_view_weight upper_joints stage",
    "train check eval convert": "classes flip_pairs",
    "train check eval": "blur masks hole_share hole_width input_dir target_dir stills score_on border oks_sigmas "
    "mindrecord_dir",
}
"""The built-in tasks' settings that only some verbs read. A field's metadata `{"verbs": [...]}` says the same."""


def is_listed(name: str, metadata: Mapping[str, Any], verb: str, cls: type[TrainConfig]) -> bool:
    head = name.partition(".")[0]
    own = "train" if verb == "find_lr" else verb  # To a task's settings, it is training.
    if "verbs" in metadata:
        return own in metadata["verbs"]
    if (verb, name) == ("predict", "format"):
        return issubclass(cls, PictureConfig)
    if head in attrs.fields_dict(TrainConfig):
        shared = VERBS[verb].shared.split()
        return head in shared if shared else head not in ("input", "format", "dynamic")
    for verbs, names in _READERS.items() if cls.TASK else ():
        if {name, head} & set(names.split()):
            return own in verbs.split()
    return verb not in ("replay", "convert")
