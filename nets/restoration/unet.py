"""A plain U-Net that denoises: Noise2Noise's (Lehtinen et al. 2018), in the form of TM-BSN's student network."""

import numpy as np
from mindspore import Parameter, Tensor, nn

from stepcell.nets.architectures import Architecture, Arrays, Published, Settings, Shapes, count
from stepcell.nets.restoration.enlarge import to_multiple
from stepcell.nets.restoration.parts import GENTLY, he_conv
from stepcell.runtime.blocks import Enlarge, Join

_FIRST, _LAST = "enc1.conv", "dec1_1"


def _layer(cin: int, cout: int) -> tuple[nn.Cell, nn.Cell]:
    return he_conv(cin, cout), nn.LeakyReLU(0.1)


class UNet(nn.Cell):
    """(N, C, H, W) noisy images to clean ones. The encoder has `width` channels, and halves the size `levels` times.

    The layers see the image times `gain`, which brings a dark camera's values to the range that they know.
    """

    def __init__(self, channels: int = 3, width: int = 48, levels: int = 5) -> None:
        super().__init__()
        self.channels, self.levels, self.size_multiple, wide = channels, levels, 2**levels, 2 * width
        self.gain = Parameter(Tensor(np.ones(1, np.float32)), requires_grad=False)
        self.encoder = nn.CellList(
            [nn.SequentialCell(*_layer(width if level else channels, width)) for level in range(levels + 1)]
        )
        self.decoder = nn.CellList(
            [
                nn.SequentialCell(
                    *_layer(width + (wide if level < levels - 1 else width), wide),
                    *(_layer(wide, wide) if level else [he_conv(wide, channels, gain=0.1)]),
                )
                for level in range(levels)
            ]
        )
        self.pool, self.enlarge = nn.MaxPool2d(2, 2), Enlarge(2)
        self.join = Join((0, None), (0, None))

    def construct(self, noisy: Tensor) -> Tensor:
        x = self.encoder[0](to_multiple(noisy * self.gain, self.size_multiple))
        skips: tuple[Tensor, ...] = ()
        for level in range(self.levels):
            skips += (x,)
            x = self.encoder[level + 1](self.pool(x))
        for level in range(self.levels - 1, -1, -1):
            x = self.decoder[level](self.join(self.enlarge(x), skips[level]))
        return x[:, :, : noisy.shape[2], : noisy.shape[3]] / self.gain


def _settings(shapes: Shapes) -> Settings:
    width, channels, _, _ = shapes[f"{_FIRST}.weight"]
    if channels not in (1, 3):
        raise ValueError("neither grey nor RGB")
    return {"channels": channels, "net.width": width, "net.levels": count(shapes, r"enc(\d+)\.") - 1}


def _name(path: str, network: UNet) -> str | None:
    if path == "gain":
        return None
    part, level, place, role = path.split(".")
    if part == "encoder":
        return f"enc{int(level) + 1}.conv.{role}"
    layer = f"dec{int(level) + 1}_{2 if place == '0' else 1}"
    return f"{layer}.{role}" if layer == _LAST else f"{layer}.conv.{role}"


def _for_grey(arrays: Arrays, network: UNet) -> Arrays:
    """A grey network computes the mean of what the colour one makes of three equal channels."""
    if network.channels == 3:
        return arrays
    last = {name: arrays[name].mean(0, keepdims=True) for name in arrays if name.startswith(f"{_LAST}.")}
    return arrays | last | {f"{_FIRST}.weight": arrays[f"{_FIRST}.weight"].sum(1, keepdims=True)}


def _with_gain(arrays: Arrays, network: UNet) -> Arrays:
    gain = network.gain.asnumpy()
    last = {name: arrays[name] / gain for name in arrays if name.startswith(f"{_LAST}.")}
    return arrays | last | {f"{_FIRST}.weight": arrays[f"{_FIRST}.weight"] * gain}


_NBSN = Published(
    title="NBSN (TM-BSN)",
    landmarks=(f"{_FIRST}.weight", "enc2.conv.weight", "dec1_2.conv.weight", f"{_LAST}.weight"),
    detect=_settings,
    name=_name,
    facts=lambda shapes: {"real_noise": True},
    imported=_for_grey,
    exported=_with_gain,
)

ARCHITECTURE = Architecture(
    cell=UNet,
    jobs=("restore",),
    published=(_NBSN,),
    preset="unet",
    fine_tuning={**GENTLY, "lr": 1e-4, "patch": 64},
)
