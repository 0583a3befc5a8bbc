"""The settings of a backbone, shared by the tasks that have one."""

from typing import ClassVar, Literal

from attrs import field, frozen, validators

from stepcell.trainers.configs.base import CODE, PATH
from stepcell.trainers.configs.network import NamedNetwork
from stepcell.trainers.configs.pictures import PictureConfig


@frozen(kw_only=True)
class BackboneConfig(NamedNetwork):
    """The backbone.

    Args:
        name: resnet, mobilenetv3_large, mobilenetv3_small, or your own `module:Class`, which returns feature
            maps and reports their `strides` and `channels`.
        depth: Layers of the ResNet.
        width: Channels of its stem. Published weights have 64.
        pretrained: Where its first weights come from: `imagenet` (timm's, from the Hugging Face hub),
            a hub name, a file of any format that `--weights` takes, or `none` to train from scratch.
        frozen_norm: Keep BatchNorm's statistics, scale and shift as they were loaded. For small batches.
        frozen_stages: How many parts, of the stem and the four stages in order, do not train.
    """

    TASK: ClassVar[str] = "backbone"

    name: str = field(default="resnet", metadata=CODE)
    depth: Literal[18, 34, 50, 101, 152] = 18
    width: int = field(default=64, validator=validators.ge(1))
    pretrained: str = field(default="imagenet", metadata=PATH | {"words": ("imagenet", "none", "false")})
    frozen_norm: bool = False
    frozen_stages: int = field(default=0, validator=[validators.ge(0), validators.le(5)])

    @property
    def from_scratch(self) -> bool:
        return self.pretrained.lower() in ("none", "false", "")


@frozen(kw_only=True)
class WithBackbone(PictureConfig):
    """The settings of a task with a backbone. That was released as `trunk`, which is still read as it."""

    backbone: BackboneConfig = BackboneConfig()
    _trunk: BackboneConfig | None = field(default=None, repr=False, eq=False, metadata={"now": "backbone"})

    def __init_subclass__(cls) -> None:
        """A subclass may restate the default under the old name."""
        annotations = vars(cls).get("__annotations__", {})
        if "trunk" in annotations:
            annotations["backbone"] = annotations.pop("trunk")
            cls.backbone = vars(cls)["trunk"]
            del cls.trunk

    @property
    def trunk(self) -> BackboneConfig:
        return self.backbone
