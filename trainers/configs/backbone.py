"""The settings of a ResNet trunk, shared by the tasks that have one."""

from typing import Literal

from attrs import field, frozen, validators


@frozen(kw_only=True)
class TrunkConfig:
    """A ResNet trunk.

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
    pretrained: str = "imagenet"
    frozen_norm: bool = False
    frozen_stages: int = field(default=0, validator=[validators.ge(0), validators.le(5)])
