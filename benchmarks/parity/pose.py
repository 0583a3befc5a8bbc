"""Simple Baselines on torchvision's ResNets, and HRNet against timm's, each under the authors' names.

The authors' own code is no package. Their heads are stock layers, which are put on those bodies here.
"""

from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.parity.backbones import difference, part, picture, seed

IMAGE = (3, 64, 32)


def simple_baselines(depth: int, joints: int, width: int = 256) -> Any:
    from torch import nn
    from torchvision import models

    resnet, head = models.get_model(f"resnet{depth}"), []
    for cin in (resnet.fc.in_features, width, width):
        head += [nn.ConvTranspose2d(cin, width, 4, 2, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
    layers = OrderedDict(list(resnet.named_children())[:-2])
    layers.update(deconv_layers=nn.Sequential(*head), final_layer=nn.Conv2d(width, joints, 1))
    return nn.Sequential(layers)


def hrnet(width: int, joints: int, modules: tuple[int, ...] = (1, 4, 3), blocks: int = 4) -> Any:
    from timm.models.hrnet import HighResolutionNet, cfg_cls
    from torch import nn

    class Posed(HighResolutionNet):
        def forward(self, x: Any) -> Any:
            x = self.act2(self.bn2(self.conv2(self.act1(self.bn1(self.conv1(x))))))
            return self.final_layer(self.stages(x)[0])

    sizes = {name: dict(own) if isinstance(own, dict) else own for name, own in cfg_cls["hrnet_w32"].items()}
    sizes["stage1"]["num_blocks"] = (blocks,)
    for branches, count in enumerate(modules, 2):
        widths = tuple(width * 2**i for i in range(branches))
        sizes[f"stage{branches}"].update(
            num_modules=count, num_blocks=(blocks,) * branches, num_channels=widths
        )
    network = Posed(sizes, head="")
    network.final_layer = nn.Conv2d(width, joints, 1)
    del network.stage4[-1].fuse_layers[1:]  # For pose, the last module gives the finest branch alone.
    return network


def references() -> dict[str, Any]:
    return {
        "pose_resnet_50_256x192": simple_baselines(50, 17),
        "pose_resnet_101_384x384": simple_baselines(101, 16),
        "pose_hrnet_w32_256x256": hrnet(32, 16),
        "pose_hrnet_w48_384x288": hrnet(48, 17),
    }


def _run(network: Any) -> Any:
    import torch

    with torch.no_grad():
        return network.eval()(torch.from_numpy(picture(IMAGE))).numpy()


def record(folder: Path) -> None:
    import torch

    for case, network in references().items():
        seed(network)
        np.save(folder / f"{case}.npy", _run(network))
        torch.save(network.state_dict(), folder / f"{case}.pth")


def record_for_tests(file: Path) -> None:
    """Small networks' shapes, and a part of each output: tests/formats/pose.npz."""
    entries = {}
    for case, network in {"resnet": simple_baselines(18, 16, 8), "hrnet": hrnet(4, 17, (1, 2, 1), 1)}.items():
        entries[f"{case}/shapes"] = np.bytes_(repr(seed(network)))
        entries[f"{case}/output"] = part(_run(network))
    np.savez_compressed(file, **entries)


def compare(folder: Path) -> dict[str, float]:
    import stepcell
    from stepcell.weights.formats.pytorch import write_pytorch
    from stepcell.weights.published import state_dict

    differences = {}
    for file in sorted(folder.glob("*.npy")):
        model = stepcell.load(file.with_suffix(".pth"))
        differences[file.stem] = difference(model.forward(picture(IMAGE))[0], np.load(file))
        write_pytorch(file.with_suffix(".exported.pth"), state_dict(model.network, model.config)[1])
    return differences


def reload(folder: Path) -> None:
    import torch

    for case, network in references().items():
        network.load_state_dict(torch.load(folder / f"{case}.exported.pth", weights_only=True))
        np.testing.assert_array_equal(_run(network), np.load(folder / f"{case}.npy"))
