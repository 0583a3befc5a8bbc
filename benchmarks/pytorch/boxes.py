"""Anchors, box coding, and RoIAlign as one `embedding_bag`."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def sides(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def centres(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] + boxes[..., :2]) / 2


def anchors(shape: torch.Size, stride: int, size: float, ratios: list[float]) -> Tensor:
    cells = torch.cartesian_prod(torch.arange(shape[0]), torch.arange(shape[1])).flip(1)
    middle = (cells[:, None] + 0.5) * stride
    half = size / 2 * torch.tensor(ratios)[:, None] ** torch.tensor([-0.5, 0.5])
    return torch.cat([middle - half, middle + half], -1).reshape(-1, 4)


def encode(boxes: Tensor, references: Tensor) -> Tensor:
    unit = sides(references)
    return torch.cat([(centres(boxes) - centres(references)) / unit, (sides(boxes) / unit).log()], -1)


def decode(deltas: Tensor, references: Tensor) -> Tensor:
    middle = centres(references) + deltas[..., :2] * sides(references)
    half = deltas[..., 2:].clamp(max=math.log(1000 / 16)).exp() * sides(references) / 2
    return torch.cat([middle - half, middle + half], -1)


def roi_align(
    levels: list[Tensor], rois: Tensor, owners: Tensor, finest: float, bins: int, samples: int
) -> Tensor:
    """(M, 4) boxes of the images `owners` -> (M, bins * bins * C). The levels' strides are 4, 8, ..."""
    pixels = torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels], 1)
    level = (0.5 * torch.log2(sides(rois).prod(1) / finest**2 + 1e-6)).clamp(0, len(levels) - 1).long()
    sizes = torch.tensor([x.shape[:1:-1] for x in levels])  # width, height
    starts = (sizes.prod(1).cumsum(0) - sizes.prod(1))[level] + owners * pixels.shape[1]
    scaled, last = rois / (4 * 2**level)[:, None], sizes[level, :, None] - 1
    places = (torch.arange(bins * samples) + 0.5) / (bins * samples)
    spots = (scaled[:, :2, None] - 0.5 + sides(scaled)[:, :, None] * places).clamp(min=0).minimum(last)
    taps = spots.floor()[..., None] + torch.tensor([0, 1])
    shares = ((1 - (spots[..., None] - taps).abs()) / samples).reshape(len(rois), 2, bins, -1)
    taps = taps.long().minimum(last[..., None]).reshape(shares.shape)
    rows = taps[:, 1] * sizes[level, :1, None] + starts[:, None, None]
    indices = rows[:, :, None, :, None] + taps[:, 0, None, :, None, :]
    weights = shares[:, 1, :, None, :, None] * shares[:, 0, None, :, None, :]
    bags = (-1, 4 * samples**2)
    pooled = functional.embedding_bag(
        indices.reshape(bags), pixels.flatten(0, 1), mode="sum", per_sample_weights=weights.reshape(bags)
    )
    return pooled.reshape(len(rois), -1)
