"""The settings of a ResNet backbone, shared by the tasks that have one."""

from typing import Literal

from attrs import field, frozen, validators

from stepcell.trainers.configs.base import PATH, TrainConfig


@frozen(kw_only=True)
class BackboneConfig:
    """A ResNet backbone.

    Args:
        depth: Layers of the ResNet.
        width: Channels of its stem. Published weights have 64.
        pretrained: Where its first weights come from: `imagenet` (timm's, from the Hugging Face hub),
            a hub name, a file (.safetensors, .npz or .ckpt), or `none` to train from scratch.
        frozen_norm: Keep BatchNorm's statistics, scale and shift as they were loaded. For small batches.
        frozen_stages: How many parts, of the stem and the four stages in order, do not train.
    """

    depth: Literal[18, 34, 50, 101, 152] = 18
    width: int = field(default=64, validator=validators.ge(1))
    pretrained: str = field(default="imagenet", metadata=PATH)
    frozen_norm: bool = False
    frozen_stages: int = field(default=0, validator=[validators.ge(0), validators.le(5)])


@frozen(kw_only=True)
class WithBackbone(TrainConfig):
    """The settings of a task with a backbone. That was released as `trunk`, which is still read as it."""

    backbone: BackboneConfig = BackboneConfig()
    _trunk: BackboneConfig | None = field(default=None, repr=False, eq=False, metadata={"now": "backbone"})

    def __init_subclass__(cls) -> None:
        """A subclass may restate the default under the old name."""
        annotations = vars(cls).get("__annotations__", {})
        if "trunk" in annotations:
            annotations["backbone"] = annotations.pop("trunk")
            cls.backbone = vars(cls)["trunk"]  # type: ignore[misc]
            del cls.trunk

    @property
    def trunk(self) -> BackboneConfig:
        return self.backbone
