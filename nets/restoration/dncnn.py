"""DnCNN (Zhang et al., TIP 2017)."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from mindspore import Tensor, nn
from mindspore.common.initializer import Orthogonal

from stepcell.nets.architectures import Architecture, Arrays, Published, Settings, Shapes
from stepcell.nets.blocks import conv
from stepcell.nets.restoration.parts import GENTLY
from stepcell.runtime.errors import InputError


class DnCNN(nn.Cell):
    """(N, C, H, W) noisy images to clean ones: 3x3 convolutions estimate the noise, which is subtracted.

    An output pixel sees `depth` pixels to each side. With `bias`, which is the default without BatchNorm, every
    convolution has one. `eps` is BatchNorm's.
    """

    def __init__(
        self,
        channels: int = 1,
        depth: int = 17,
        width: int = 64,
        batch_norm: bool = True,
        first_bias: bool = False,
        bias: bool | None = None,
        eps: float = 1e-4,
    ) -> None:
        super().__init__()
        if depth < 2:
            raise InputError(f"--net.depth must be >= 2, not {depth}.")
        self.receptive_field, self.batch_norm, self.eps = depth, batch_norm, eps
        bias = not batch_norm if bias is None else bias
        # Without BatchNorm, the gain makes up for the half that each ReLU drops.
        start = Orthogonal(1.0 if batch_norm else math.sqrt(2))

        def layer(cin: int, norm: bool, bias: bool) -> nn.SequentialCell:
            filters = conv(cin, width, bias=bias, weight_init=start, bias_init="zeros")
            return nn.SequentialCell(
                [filters, *([nn.BatchNorm2d(width, eps=eps)] if norm else []), nn.ReLU()]
            )

        self.noise = nn.SequentialCell(
            layer(channels, False, bias or first_bias),
            *(layer(width, batch_norm, bias) for _ in range(depth - 2)),
            # Nearly zero: training starts from the noisy image, not from something far worse.
            conv(width, channels, bias=bias, weight_init=Orthogonal(0.01), bias_init="zeros"),
        )

    def construct(self, noisy: Tensor) -> Tensor:
        return noisy - self.noise(noisy)


# From a convolution's index, the depth and whether there is BatchNorm: the names of it and of its BatchNorm.
Layers = Callable[[int, int, bool], tuple[str, str]]


def _published(
    title: str, layers: Layers, eps: Callable[[bool], float], slots: str = "", **more: Any
) -> Published:
    """One way to name the layers. No file stores BatchNorm's epsilon: `eps` gives it, from whether the first
    convolution alone has a bias. `slots` is the prefix of an optimizer's tensors that the file must have too.
    """

    def detect(shapes: Shapes) -> Settings:
        depth, batch_norm = (
            sum(len(shape) == 4 for shape in shapes.values()),
            any("running_var" in name for name in shapes),
        )
        convs = [layers(index, depth, batch_norm)[0] for index in range(depth)]
        width, channels, _, _ = shapes[f"{convs[0]}.weight"]
        kernels = [(width, channels), *[(width, width)] * (depth - 2), (channels, width)]
        if [shapes[f"{name}.weight"] for name in convs] != [(*kernel, 3, 3) for kernel in kernels]:
            raise ValueError("another chain of convolutions")
        if channels not in (1, 3):
            raise ValueError("neither grey nor RGB")
        if (convs[0], depth, width, batch_norm) == ("model.0", 7, 64, False):
            raise ValueError("KAIR's IRCNN has these shapes too, but dilates them")
        first_bias, bias = (f"{name}.bias" in shapes for name in (convs[0], convs[-1]))
        options = {"bias": bias, **({"eps": eps(first_bias and not bias)} if batch_norm else {})}
        net = {"depth": depth, "width": width, "batch_norm": batch_norm, "options": options}
        net |= {} if bias else {"first_bias": first_bias}
        return {"channels": channels, **{f"net.{name}": value for name, value in net.items()}}

    def name(path: str, network: DnCNN) -> str:
        _, index, *within, role = path.split(".")
        return f"{layers(int(index), network.receptive_field, network.batch_norm)[within == ['1']]}.{role}"

    def imported(arrays: Arrays, network: DnCNN) -> Arrays:
        names = [
            layers(index, network.receptive_field, network.batch_norm)
            for index in range(network.receptive_field)
        ]
        if all(
            abs(_flat_response(arrays, names, grey, network.eps) - grey).max() < 0.05 for grey in (0.3, 0.7)
        ):
            raise InputError(
                "This DnCNN predicts the clean image, not the noise. Give its own class as the network."
            )
        return arrays

    landmarks = [f"{layers(index, 3, False)[0]}.weight" for index in (0, 1)]
    return Published(
        title=title,
        landmarks=landmarks + [slots + landmarks[0]] * bool(slots),
        detect=detect,
        name=name,
        common_names=True,
        imported=imported,
        **more,
    )


def _flat_response(arrays: Arrays, names: list[tuple[str, str]], grey: float, eps: float) -> Any:
    """What the layers make of an even grey: no noise, if noise is what they predict."""
    x = np.full(arrays[f"{names[0][0]}.weight"].shape[1], grey)
    for filters, norm in names:
        x = arrays[f"{filters}.weight"].sum((2, 3)) @ np.maximum(x, 0) + arrays.get(f"{filters}.bias", 0)
        if f"{norm}.running_var" in arrays:
            x = (x - arrays[f"{norm}.running_mean"]) / np.sqrt(arrays[f"{norm}.running_var"] + eps)
            x = x * arrays.get(f"{norm}.weight", 1) + arrays.get(f"{norm}.bias", 0)
    return x


def _in_sequence(prefix: str) -> Layers:
    """One list, in which the ReLUs count too."""

    def layers(index: int, depth: int, batch_norm: bool) -> tuple[str, str]:
        place = max(3 * index - 1, 0) if batch_norm else 2 * index
        return f"{prefix}.{place}", f"{prefix}.{place + 1}"

    return layers


def _nested(index: int, depth: int, batch_norm: bool) -> tuple[str, str]:
    return f"layers.{index}.0" if index < depth - 1 else f"layers.{index}", f"layers.{index}.1"


def _with_biases(arrays: Arrays, network: DnCNN) -> Arrays:
    """KAIR's convolutions all have one."""
    kernels = {name.removesuffix("weight"): array for name, array in arrays.items() if array.ndim == 4}
    return {f"{name}bias": np.zeros(len(kernel), np.float32) for name, kernel in kernels.items()} | arrays


ARCHITECTURE = Architecture(
    cell=DnCNN,
    jobs=("restore",),
    sizes={"depth": 12, "width": 32},
    published=(
        _published("DnCNN (KAIR)", _in_sequence("model"), lambda _: 1e-4, exported=_with_biases),
        # The authors' PyTorch code has a bias in the first layer alone. Others keep PyTorch's default epsilon.
        _published("DnCNN (PyTorch)", _in_sequence("dncnn"), lambda authors: 1e-4 if authors else 1e-5),
        _published("DnCNN (nested layers)", _nested, lambda _: 1e-5),
        _published(
            "DnCNN (MatConvNet)", lambda index, *_: (f"conv{index + 1}", f"bn{index + 1}"), lambda _: 1e-5
        ),
    ),
    # The zoo has had two scripts. They differ in BatchNorm's epsilon, and in their optimizer, which a checkpoint shows.
    ports=(
        _published("DnCNN (the model zoo's GPU script)", _in_sequence("dncnn"), lambda _: 1e-5, "adam_m."),
        _published("DnCNN (MindSpore's model zoo)", _in_sequence("dncnn"), lambda _: 1e-4),
    ),
    fine_tuning={**GENTLY, "patch": 50},
)
