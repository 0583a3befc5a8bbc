"""The PyTorch contestants, for the Python that has torch.

Usage: python -m benchmarks.with_pytorch CONTESTANT TASK FOLDER
"""

import json
import math
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler

from benchmarks.pacing import Pacer
from benchmarks.pytorch.denoising import Denoising
from benchmarks.pytorch.detection import Detection
from benchmarks.pytorch.editing import Editing
from benchmarks.pytorch.face import Face
from benchmarks.pytorch.layers import Peer
from benchmarks.pytorch.pose import Pose
from benchmarks.pytorch.references import DETR, NAFNet, Reference, SwinIR

PEERS = {"denoising": Denoising, "editing": Editing, "pose": Pose, "face": Face, "detection": Detection}
PEERS |= {"nafnet": NAFNet, "swinir": SwinIR, "detr": DETR}
TOLERANCE = 1e-3
# Rounding can swap two proposals of nearly equal score, and then other boxes are drawn.
ROI_TOLERANCE = 0.05


class Source(Dataset):
    def __init__(self, samples: Any) -> None:
        self.samples, self.rng = samples, np.random.default_rng(0)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        return self.samples.sample(index, self.rng)


def make_optimizer(peer: Peer) -> torch.optim.Optimizer:
    settings, weights = peer.config["optimizer"], [p for p in peer.parameters() if p.requires_grad]
    options = {"lr": peer.config["lr"], "weight_decay": settings["weight_decay"], "fused": True}
    if settings["name"] == "sgd":
        return torch.optim.SGD(weights, momentum=settings["momentum"], **options)
    return (torch.optim.AdamW if settings["name"] == "adamw" else torch.optim.Adam)(weights, **options)


def batches(reference: dict[str, Any], workers: int) -> Iterator[list[Tensor]]:
    """The batch of the loss check, then random ones."""
    yield [torch.from_numpy(array) for array in reference["batch"]]
    source, config = Source(reference["samples"]), reference["config"]
    sampler = RandomSampler(source, num_samples=config["steps"] * config["batch_size"])
    yield from DataLoader(source, config["batch_size"], sampler=sampler, num_workers=workers)


def check(found: dict[str, Tensor], expected: dict[str, float]) -> dict[str, float]:
    """Each term's relative difference from stepcell's. A peer that computes something else is no yardstick."""
    values = {name: term.item() for name, term in found.items()}
    if values.keys() != expected.keys() or not all(
        math.isclose(values[name], value, rel_tol=ROI_TOLERANCE if name.startswith("roi_") else TOLERANCE)
        for name, value in expected.items()
    ):
        sys.exit(f"The peer's loss is {values}, but stepcell's is {expected}.")
    return {name: abs(values[name] / value - 1) for name, value in expected.items()}


def main(contestant: str, task: str, folder: str) -> None:
    reference = pickle.loads(Path(folder, f"{task}.pickle").read_bytes())
    options = contestant.split("+")
    layout = torch.channels_last if "channels_last" in options else torch.contiguous_format
    peer = PEERS[task](reference).to(memory_format=layout)
    if isinstance(peer, Reference):
        peer.require_size()
    del reference["weights"]  # they would count as PyTorch's memory
    optimizer, pacer = make_optimizer(peer), Pacer(Path(folder, f"{contestant}.json"))
    for step, (images, *targets) in enumerate(batches(reference, int("worker" in options))):
        optimizer.zero_grad()
        # The first step is checked, so it is eager and in float32. The second is not timed.
        if step == 1 and "compiled" in options:
            peer.compile()
        with torch.autocast("cpu", torch.bfloat16, enabled=step > 0 and "bfloat16" in options):
            terms = peer(images.contiguous(memory_format=layout), *targets)
        if step == 0:
            differences = {} if isinstance(peer, Reference) else check(terms, reference["terms"])
            Path(folder, f"{contestant}.check").write_text(json.dumps(differences))
        sum(terms.values()).backward()
        if peer.config["clip_norm"]:
            torch.nn.utils.clip_grad_norm_(peer.parameters(), peer.config["clip_norm"])
        optimizer.step()
        pacer.stepped()


if __name__ == "__main__":
    main(*sys.argv[1:])
