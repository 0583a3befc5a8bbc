"""What each verb's `--help` says. It lists the flags that the verb reads, though every verb accepts them all."""

from collections.abc import Mapping

import attrs

_FROM_WEIGHTS = "The network's settings come with --weights. For a bare file, `train --help` lists them."


@attrs.frozen
class Verb:
    summary: str
    note: str = ""
    reworded: Mapping[str, Mapping[str, str]] = attrs.field(factory=dict)
    """The help of flags that mean something else to each verb."""


VERBS = {
    "train": Verb("Train, validate and save."),
    "eval": Verb("Score a model on validation data.", _FROM_WEIGHTS),
    "predict": Verb(
        "Run a model on files.",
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
        _FROM_WEIGHTS,
        {"format": {"metavar": "mindir|onnx|ckpt|pth", "help": "The file's format. Default: mindir."}},
    ),
    "check": Verb(
        "Read all data and test the gradients, without training.",
    ),
    "find_lr": Verb(
        "Raise the learning rate over 100 steps, plot the loss, and suggest --lr.",
    ),
    "replay": Verb(
        "Repeat the step that stopped a run on NaN.",
        reworded={"input": {"help": "The `blackbox` folder of the run."}},
    ),
    "convert": Verb(
        "Write the labels of detection or pose data in another format.",
        reworded={
            "data": {"help": "The labelled images, as for `train`."},
            "out": {"help": "The folder to write to."},
            "format": {"metavar": "coco|yolo|voc", "help": "The format to write. Pose has no voc."},
        },
    ),
}
