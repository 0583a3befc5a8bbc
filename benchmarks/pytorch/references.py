"""NAFNet and SwinIR as spandrel has them, and DETR as transformers does, at stepcell's sizes.

They have weights of their own, so only the count of those is checked.
"""

import re
import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.pytorch.layers import Peer


class Reference(Peer):
    def require_size(self) -> None:
        reference = self.source.reference
        ours = sum(reference["weights"][path].size for path in reference["trainable"])
        theirs = sum(weight.numel() for weight in self.parameters() if weight.requires_grad)
        if abs(theirs / ours - 1) > 0.01:
            sys.exit(f"The peer trains {theirs:,} weights, but stepcell {ours:,}.")


class NAFNet(Reference):
    def __init__(self, reference: dict[str, Any]) -> None:
        from spandrel.architectures import NAFNet

        super().__init__(reference)
        net, channels = self.config["net"], reference["batch"][0].shape[1]
        encoders, decoders = [*[1] * (net["levels"] - 1), net["depth"]], [1] * net["levels"]
        blocks = {"middle_blk_num": 1, "enc_blk_nums": encoders, "dec_blk_nums": decoders}
        self.network = NAFNet.NAFNet(img_channel=channels, width=net["width"], **blocks)

    def forward(self, given: Tensor, target: Tensor) -> dict[str, Tensor]:
        return {"psnr": (self.network(given) - target).square().mean((1, 2, 3)).log10().mean()}


class SwinIR(Reference):
    def __init__(self, reference: dict[str, Any]) -> None:
        from spandrel.architectures import SwinIR

        super().__init__(reference)
        net, (given, target) = self.config["net"], reference["batch"]
        self.network = SwinIR.SwinIR(
            img_size=given.shape[-1],
            in_chans=given.shape[1],
            embed_dim=net["width"],
            depths=[net["options"]["blocks"]] * net["depth"],
            num_heads=[net["options"]["heads"]] * net["depth"],
            window_size=8,
            mlp_ratio=2,
            drop_path_rate=0,
            upscale=target.shape[-1] // given.shape[-1],
            upsampler="pixelshuffledirect",
        )

    def forward(self, given: Tensor, target: Tensor) -> dict[str, Tensor]:
        return {"l1": functional.l1_loss(self.network(given), target)}


class DETR(Reference):
    def __init__(self, reference: dict[str, Any]) -> None:
        sys.modules["kernels"] = None  # transformers would take the folder `kernels` for the hub's package
        from transformers import DetrConfig, DetrForObjectDetection

        super().__init__(reference)
        classes = len(reference["weights"]["network.head.logits.bias"]) - 1
        self.network = DetrForObjectDetection(
            DetrConfig(num_labels=classes, dropout=0, auxiliary_loss=True)
        ).train()
        for name, weight in self.network.named_parameters():  # as DETR's authors do, and stepcell
            weight.requires_grad &= not re.search(r"model\.(conv1|layer1)\.", name)

    def compile(self) -> None:
        """The matching is Python."""
        self.network.model.compile()

    def forward(
        self, images: Tensor, boxes: Tensor, labels: Tensor, _: Tensor, sizes: Tensor
    ) -> dict[str, Tensor]:
        mask, targets = torch.zeros_like(images[:, 0], dtype=torch.long), []
        for number, size in enumerate(sizes.long()):
            mask[number, : size[1], : size[0]] = 1
            real = labels[number] > 0
            low, high = boxes[number, real, :2] / size, boxes[number, real, 2:] / size
            centred = torch.cat([(low + high) / 2, high - low], 1)
            targets.append({"class_labels": labels[number, real].long() - 1, "boxes": centred})
        return {"all": self.network(images, mask, labels=targets).loss}
