"""ResNets and MobileNetV3 against timm's and torchvision's."""

from pathlib import Path
from typing import Any

import numpy as np

IMAGE = (3, 38, 43)  # after the stem one side is odd and one even, which paddings treat differently
RECORDED = 97  # values of each output that the tests keep


def seeded(shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
    """Values from names and shapes alone. The input still shows after a hundred layers, and so does epsilon."""
    rng, arrays = np.random.default_rng(0), {}
    for name, shape in sorted(shapes.items()):
        if len(shape) == 4:
            arrays[name] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        elif name.endswith("running_var"):
            arrays[name] = rng.uniform(0.03, 0.05, shape)
        elif name.endswith("weight"):
            arrays[name] = rng.uniform(0.15, 0.3, shape)
        else:
            arrays[name] = rng.normal(0, 0.1, shape)
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def picture(shape: tuple[int, ...]) -> Any:
    return np.random.default_rng(1).standard_normal((1, *shape), np.float32)


def seed(network: Any) -> dict[str, tuple[int, ...]]:
    """Give a PyTorch network seeded weights, and return their shapes."""
    import torch

    state = network.eval().state_dict()
    shapes = {name: tuple(state[name].shape) for name in state if not name.endswith("_tracked")}
    network.load_state_dict(state | {name: torch.from_numpy(array) for name, array in seeded(shapes).items()})
    return shapes


def part(output: Any) -> Any:
    return output.flat[np.linspace(0, output.size - 1, RECORDED).astype(int)]


def difference(found: Any, recorded: Any) -> float:
    """As a share of the largest value."""
    return float(np.abs(found - recorded).max() / np.abs(recorded).max())


def references() -> dict[str, tuple[Any, list[str]]]:
    """Each case's classifier, and its layers that end the strides 4 to 32."""
    import timm
    from torchvision import models

    layers = ["layer1", "layer2", "layer3", "layer4"]
    cases = {}
    for depth in (18, 34, 50, 101, 152):
        cases[f"timm_resnet{depth}"] = timm.create_model(f"resnet{depth}"), layers
        cases[f"torchvision_resnet{depth}"] = models.get_model(f"resnet{depth}"), layers
    for size, groups, blocks in (
        ("large", (1, 2, 4, 6), (3, 6, 12, 16)),
        ("small", (0, 1, 3, 5), (1, 3, 8, 12)),
    ):
        timms, torchvisions = (
            timm.create_model(f"mobilenetv3_{size}_100"),
            models.get_model(f"mobilenet_v3_{size}"),
        )
        cases[f"timm_mobilenetv3_{size}"] = timms, [f"blocks.{group}" for group in groups]
        cases[f"torchvision_mobilenetv3_{size}"] = torchvisions, [f"features.{block}" for block in blocks]
    return cases


def _features(network: Any, layers: list[str]) -> list[Any]:
    import torch

    found = []
    for layer in layers:
        network.get_submodule(layer).register_forward_hook(lambda *call: found.append(call[2].numpy().copy()))
    with torch.no_grad():
        network(torch.from_numpy(picture(IMAGE)))
    return found


def record(folder: Path) -> None:
    import torch

    for case, (network, layers) in references().items():
        seed(network)
        np.savez(folder / f"{case}.npz", *_features(network, layers))
        torch.save(network.state_dict(), folder / f"{case}.pth")


def record_for_tests(file: Path) -> None:
    """The MobileNets' shapes, and a part of each output: tests/formats/backbones.npz."""
    entries = {}
    for case, (network, layers) in references().items():
        if "mobilenet" in case:
            entries[f"{case}/shapes"] = np.bytes_(repr(seed(network)))
            entries[f"{case}/outputs"] = np.array([part(output) for output in _features(network, layers)])
    np.savez_compressed(file, **entries)


def features_of(file: Path) -> list[Any]:
    """What stepcell computes from `--backbone.pretrained FILE` alone."""
    from mindspore import Tensor

    import stepcell
    from stepcell.runtime.state import load_state
    from stepcell.trainers.vision.backbones import build_backbone, pretrained_weights

    config = stepcell.resolve(stepcell.PoseConfig, {"data": ".", "backbone.pretrained": str(file)}).backbone
    backbone = build_backbone(config)
    load_state(backbone, pretrained_weights(config, backbone))
    return [output.asnumpy() for output in backbone(Tensor(picture(IMAGE)))]


def compare(folder: Path) -> dict[str, float]:
    differences = {}
    for file in sorted(folder.glob("*.npz")):
        pairs = zip(features_of(file.with_suffix(".pth")), np.load(file).values(), strict=True)
        differences[file.stem] = max(difference(found, recorded) for found, recorded in pairs)
    return differences


def reload(folder: Path) -> None:
    """A backbone is not exported on its own."""
