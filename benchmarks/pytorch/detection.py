"""Faster R-CNN with a feature pyramid, on data without crowd regions."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision import ops

from benchmarks.pytorch import boxes
from benchmarks.pytorch.layers import Peer
from benchmarks.pytorch.resnet import ResNet

DELTA_STD = torch.tensor([0.1, 0.1, 0.2, 0.2])


class Detection(Peer):
    def __init__(self, reference: dict[str, Any]) -> None:
        super().__init__(reference)
        network, head = self.source["network"], self.source["network.head"]
        self.net, self.targets = self.config["net"], self.config["targets"]
        self.backbone = ResNet(network["backbone"])
        self.laterals = nn.ModuleList(layer.conv() for layer in network["neck.laterals"].children())
        self.outputs = nn.ModuleList(layer.conv() for layer in network["neck.outputs"].children())
        self.rpn = nn.Sequential(network["rpn.hidden.0"].conv(), nn.ReLU(inplace=True))
        self.rpn_logits, self.rpn_deltas = network["rpn.logits"].conv(), network["rpn.deltas"].conv()
        self.hidden = nn.Sequential(head["hidden.0"].dense(), nn.ReLU(), head["hidden.2"].dense(), nn.ReLU())
        self.logits, self.deltas = head["logits"].dense(), head["deltas"].dense()
        self.anchors: list[Tensor] = []

    def compile(self) -> None:
        """The rest has shapes that depend on the data, and would compile again at each step."""
        self.dense_part = torch.compile(self.dense_part)

    def dense_part(self, images: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
        levels = self.pyramid(self.backbone(images))
        hidden = [self.rpn(level) for level in levels]
        logits = torch.cat([self.rpn_logits(x).permute(0, 2, 3, 1).flatten(1) for x in hidden], 1)
        deltas = torch.cat([self.rpn_deltas(x).permute(0, 2, 3, 1).flatten(1) for x in hidden], 1)
        return [level.float() for level in levels], logits.float(), deltas.unflatten(1, (-1, 4)).float()

    def forward(self, images: Tensor, truth: Tensor, labels: Tensor, crowds: Tensor) -> dict[str, Tensor]:
        levels, logits, deltas = self.dense_part(images)
        self.anchors = self.anchors or [
            boxes.anchors(
                level.shape[2:], 4 << i, self.net["anchor_scale"] * (4 << i), self.net["anchor_ratios"]
            )
            for i, level in enumerate(levels)
        ]
        terms = self.rpn_terms(logits, deltas, truth, labels)
        limits = torch.tensor(images.shape[:1:-1] * 2)
        proposals = [
            self.propose(*outputs, limits) for outputs in zip(logits.detach(), deltas.detach(), strict=True)
        ]
        return terms | self.head_terms(levels[:-1], proposals, truth, labels)

    def pyramid(self, stages: list[Tensor]) -> list[Tensor]:
        merged = [lateral(stage) for lateral, stage in zip(self.laterals, stages, strict=True)]
        for i in reversed(range(len(merged) - 1)):
            merged[i] = merged[i] + functional.interpolate(merged[i + 1], merged[i].shape[2:])
        levels = [output(x) for output, x in zip(self.outputs, merged, strict=True)]
        return [*levels, functional.max_pool2d(levels[-1], 1, 2)]

    def rpn_terms(self, logits: Tensor, deltas: Tensor, truth: Tensor, labels: Tensor) -> dict[str, Tensor]:
        anchors, count = torch.cat(self.anchors), self.targets["anchors"]
        wrong = distance = torch.zeros(())
        for i, luck in enumerate(self.uniform(logits)):
            real = truth[i, labels[i] > 0]
            table = ops.box_iou(anchors, real)
            best, match = table.max(1)
            positive = (best >= 0.7) | (table >= table.amax(0).clamp(min=self.targets["rescue"] + 1e-6)).any(
                1
            )
            drawn, hits = draw(positive, (best < 0.3) & ~positive, luck, count, count // 2)
            wanted = (torch.arange(len(drawn)) < len(hits)).float()
            wrong = wrong + functional.binary_cross_entropy_with_logits(
                logits[i, drawn], wanted, reduction="sum"
            )
            goal = boxes.encode(real[match[hits]], anchors[hits])
            distance = distance + functional.smooth_l1_loss(
                deltas[i, hits], goal, reduction="sum", beta=1 / 9
            )
        return {"rpn_class": wrong / (count * len(logits)), "rpn_box": distance / (count * len(logits))}

    def propose(self, logits: Tensor, deltas: Tensor, limits: Tensor) -> Tensor:
        """One image's best boxes, after suppression within each level."""
        count, sizes = self.targets["proposals"], [len(anchors) for anchors in self.anchors]
        found, scores = [], []
        for anchors, score, delta in zip(self.anchors, logits.split(sizes), deltas.split(sizes), strict=True):
            score, best = (score - torch.linspace(0, 0.02, len(score))).topk(min(count, len(score)))
            decoded = boxes.decode(delta[best], anchors[best]).clamp(min=0).minimum(limits)
            kept = ops.nms(decoded, score, 0.7)
            found.append(decoded[kept])
            scores.append(score[kept])
        best = torch.cat(found)[torch.cat(scores).argsort(descending=True)[:count]]
        return functional.pad(best, (0, 0, 0, count - len(best)))

    def head_terms(
        self, levels: list[Tensor], proposals: list[Tensor], truth: Tensor, labels: Tensor
    ) -> dict[str, Tensor]:
        candidates, count = torch.cat([torch.stack(proposals), truth], 1), self.targets["rois"]
        columns = []
        for i, luck in enumerate(self.uniform(candidates[..., 0])):
            real, usable = labels[i] > 0, boxes.sides(candidates[i]).amin(1) > 0
            best, match = ops.box_iou(candidates[i], truth[i, real]).max(1)
            most = round(count * self.targets["positive_rois"])
            drawn, _ = draw(usable & (best >= 0.5), usable & (best < 0.5), luck, count, most)
            rois, match = candidates[i, drawn], match[drawn]
            classes = labels[i, real][match].long() * (best[drawn] >= 0.5)
            goals = boxes.encode(truth[i, real][match], rois) / DELTA_STD
            shares = torch.full(drawn.shape, 1 / (len(drawn) * len(truth)))
            columns.append((rois, torch.full(drawn.shape, i), classes, goals, shares))
        rois, owners, classes, goals, shares = map(torch.cat, zip(*columns, strict=True))
        pooling = (7 * self.net["anchor_scale"], self.net["bins"], self.net["bin_samples"])
        hidden = self.hidden(boxes.roi_align(levels, rois, owners, *pooling))
        wrong = functional.cross_entropy(self.logits(hidden), classes, reduction="none")
        hits = classes.nonzero()[:, 0]
        own = self.deltas(hidden).unflatten(1, (-1, 4))[hits, classes[hits] - 1]
        distance = functional.smooth_l1_loss(own, goals[hits], reduction="none", beta=self.targets["beta"])
        return {"roi_class": wrong @ shares, "roi_box": distance.sum(1) @ shares[hits]}


def draw(positive: Tensor, negative: Tensor, luck: Tensor, count: int, most: int) -> tuple[Tensor, Tensor]:
    """Up to `count` indices, of which the first are up to `most` positives, and those positives."""

    def luckiest(mask: Tensor, limit: int) -> Tensor:
        return (luck * mask).topk(min(limit, int(mask.sum()))).indices

    hits = luckiest(positive, most)
    return torch.cat([hits, luckiest(negative, count - len(hits))]), hits
