"""The settings of a backbone, shared by the tasks that have one."""

from typing import ClassVar, Literal

from attrs import field, frozen, validators

from stepcell.trainers.configs.base import CODE, PATH
from stepcell.trainers.configs.network import NamedNetwork

SMALL_BACKBONE = {"backbone.name": "stepcell.trainers.doctor.backbone:SmallBackbone"}
"""The settings of one that compiles in a moment, for miniatures."""


@frozen(kw_only=True)
class BackboneConfig(NamedNetwork):
    """The backbone.

    Args:
        name: resnet, mobilenetv3_large, mobilenetv3_small, dinov2, vit, or your own `module:Class`, which returns
            feature maps and reports their `strides` and `channels`.
        depth: Layers of the ResNet.
        width: Channels of its stem. Published weights have 64.
        form: Whose ResNet it is: `zoo` for the MindSpore model zoo's v1.5, and `zoo_v1` for its v1.
        pretrained: Where its first weights come from: `imagenet` (the published ones, from the Hugging Face hub),
            a hub name, a file of any format that `--weights` takes, or `none` to train from scratch.
        frozen_norm: Keep BatchNorm's statistics, scale and shift as they were loaded. For small batches.
        frozen_stages: How many parts, of the stem and the four stages in order, do not train. A transformer's
            stages are the quarters of its blocks.
    """

    TASK: ClassVar[str] = "backbone"

    name: str = field(default="resnet", metadata=CODE)
    depth: Literal[18, 34, 50, 101, 152] = 18
    width: int = field(default=64, validator=validators.ge(1))
    form: Literal["torchvision", "zoo", "zoo_v1"] = "torchvision"
    pretrained: str = field(default="imagenet", metadata=PATH | {"words": ("imagenet", "none", "false")})
    frozen_norm: bool = False
    frozen_stages: int = field(default=0, validator=[validators.ge(0), validators.le(5)])

    @property
    def from_scratch(self) -> bool:
        return self.pretrained.lower() in ("none", "false", "")
