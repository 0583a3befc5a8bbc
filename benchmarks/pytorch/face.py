"""The face ResNet under a margin softmax."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.pytorch.layers import Peer, Source
from stepcell.trainers.face.config import MarginConfig


class Block(nn.Module):
    def __init__(self, source: Source) -> None:
        super().__init__()
        stride, gate = 2 if source["shortcut"] else 1, source["se.gate"]
        self.branch = nn.Sequential(
            source["norm"].norm(), source["branch.0"].conv_bn(act=True), source["branch.1"].conv_bn(stride)
        )
        self.gate = nn.Sequential(gate[0].dense(), gate[1].activation(), gate[2].dense()) if gate else None
        self.shortcut = source["shortcut"].conv_bn(stride) if source["shortcut"] else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = self.branch(x)
        if self.gate is not None:
            y = y * self.gate(y.mean((2, 3))).sigmoid()[:, :, None, None]
        return y + self.shortcut(x)


class Face(Peer):
    def __init__(self, reference: dict[str, Any]) -> None:
        super().__init__(reference)
        network, head = self.source["network"], self.source["network.head"]
        blocks = [Block(block) for stage in network["stages"].children() for block in stage.children()]
        self.features = nn.Sequential(
            network["stem"].conv_bn(act=True), *blocks, head["norm"].norm(), nn.Flatten()
        )
        self.embed = nn.Sequential(head["dense"].dense(), head["out"].norm(nn.BatchNorm1d))
        self.centres = self.source["classifier"].parameter("weight")
        self.identities = reference["facts"]["identities"]
        self.margin = MarginConfig(**self.config["margin"])

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        features, dropout = self.features(images), self.config["net"]["dropout"]
        if dropout:
            features = features * (self.uniform(features) >= dropout) / (1 - dropout)
        centres = functional.normalize(self.centres[: self.identities])
        cosines, own = (
            (functional.normalize(self.embed(features)) @ centres.T).float(),
            labels.long()[:, None],
        )
        logits = (
            cosines.scatter(1, own, bend(cosines.gather(1, own), *self.margin.terms())) * self.margin.scale
        )
        return {"identity": functional.cross_entropy(logits, own[:, 0])}


def bend(cosine: Tensor, a: float, m: float, b: float) -> Tensor:
    if (a, m) == (1, 0):
        return cosine - b
    bent = torch.cos(a * cosine.clamp(-1 + 1e-6, 1 - 1e-6).acos() + m)
    return torch.where(cosine > -math.cos(m), bent, cosine - m * math.sin(m)) - b
