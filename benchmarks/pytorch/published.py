"""The published models whose prediction is timed, each built from its state dict."""

import sys

import torch
from torch import Tensor, nn

State = dict[str, Tensor]


def conv(state: State, name: str, stride: int = 1, depthwise: bool = False, pad: bool = True) -> nn.Module:
    weight = state[f"{name}.weight"]
    cout, cin, *size = weight.shape
    groups = cout if depthwise else 1
    layer = nn.Conv2d(cin * groups, cout, size, stride, size[0] // 2 * pad, groups=groups)
    layer.weight.data = weight
    layer.bias.data = state.get(f"{name}.bias", torch.zeros(cout))
    return layer


class DnCNN(nn.Module):
    def __init__(self, state: State) -> None:
        super().__init__()
        numbers = sorted({int(name.split(".")[1]) for name in state})
        layers = [part for n in numbers for part in (conv(state, f"model.{n}"), nn.ReLU(inplace=True))]
        self.noise = nn.Sequential(*layers[:-1])

    def forward(self, x: Tensor) -> Tensor:
        return x - self.noise(x)


def leaky(state: State, name: str) -> nn.Module:
    return nn.Sequential(conv(state, name), nn.LeakyReLU(0.05, inplace=True))


class Distillation(nn.Module):
    def __init__(self, state: State, name: str) -> None:
        super().__init__()
        self.refine = nn.ModuleList(leaky(state, f"{name}.c{n}") for n in (1, 2, 3))
        self.last, self.merge = conv(state, f"{name}.c4"), conv(state, f"{name}.c5")
        narrow, widen = (conv(state, f"{name}.cca.conv_du.{n}") for n in (0, 2))
        self.weigh = nn.Sequential(narrow, nn.ReLU(), widen, nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        parts, rest = [], x
        for layer in self.refine:
            kept, rest = layer(rest).split([16, 48], 1)
            parts.append(kept)
        joined = torch.cat([*parts, self.last(rest)], 1)
        mean = joined.mean((2, 3), keepdim=True)
        spread = (joined - mean).square_().mean((2, 3), keepdim=True).sqrt()
        return x + self.merge(joined * self.weigh(mean + spread))


class IMDN(nn.Module):
    def __init__(self, state: State) -> None:
        super().__init__()
        self.stem, self.fuse, self.smooth = (
            conv(state, "fea_conv"),
            leaky(state, "c.0"),
            conv(state, "LR_conv"),
        )
        self.blocks = nn.ModuleList(Distillation(state, f"IMDB{n}") for n in range(1, 7))
        self.head = nn.Sequential(conv(state, "upsampler.0"), nn.PixelShuffle(4))

    def forward(self, x: Tensor) -> Tensor:
        features = [self.stem(x)]
        for block in self.blocks:
            features.append(block(features[-1]))
        return self.head(features[0] + self.smooth(self.fuse(torch.cat(features[1:], 1))))


def folded(state: State, names: list[str], stride: int = 1, pad: bool = True) -> nn.Module:
    """A convolution with its BatchNorm folded in, and its PReLU if it has one."""
    filters, norm, slopes = names
    layer = conv(state, filters, stride, state[f"{filters}.weight"].shape[1] == 1, pad)
    scale = state[f"{norm}.weight"] / (state[f"{norm}.running_var"] + 1e-5).sqrt()
    layer.weight.data = layer.weight * scale[:, None, None, None]
    layer.bias.data = state[f"{norm}.bias"] - state[f"{norm}.running_mean"] * scale
    if f"{slopes}.weight" not in state:
        return layer
    activation = nn.PReLU(len(scale))
    activation.weight.data = state[f"{slopes}.weight"]
    return nn.Sequential(layer, activation)


class Bottleneck(nn.Module):
    def __init__(self, state: State, number: int) -> None:
        super().__init__()
        self.strided = number in (0, 5, 12)
        names = [[f"blocks.{number}.conv.{first + n}" for n in range(3)] for first in (0, 3, 6)]
        strides = (1, 1 + self.strided, 1)
        self.branch = nn.Sequential(*map(folded, [state] * 3, names, strides))

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) if self.strided else x + self.branch(x)


def mobilefacenet(state: State) -> nn.Module:
    def layer(name: str, stride: int = 1, pad: bool = True) -> nn.Module:
        return folded(state, [f"{name}.{part}" for part in ("conv", "bn", "prelu")], stride, pad)

    stem, blocks = (layer("conv1", 2), layer("dw_conv1")), (Bottleneck(state, n) for n in range(15))
    head = layer("conv2"), layer("linear7", pad=False), layer("linear1"), nn.Flatten()
    return nn.Sequential(*stem, *blocks, *head)


class DETR(nn.Module):
    """transformers' network, which reads the hub's file itself. It gives each query's corners."""

    def __init__(self, state: State) -> None:
        super().__init__()
        sys.modules["kernels"] = None  # transformers would take the folder `kernels` for the hub's package
        from transformers import DetrForObjectDetection

        self.network = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50", use_kernels=False)

    def forward(self, x: Tensor) -> Tensor:
        centres, sides = self.network(x).pred_boxes[:, :, None].split(2, -1)
        return torch.cat([centres - sides / 2, centres + sides / 2], -1)


NETWORKS = {"dncnn-color": DnCNN, "imdn-x4": IMDN, "mobilefacenet": mobilefacenet, "detr-r50": DETR}
