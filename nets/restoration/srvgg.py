"""Real-ESRGAN's compact network, a plain chain of convolutions at the input's size (Wang et al., 2021)."""

from mindspore import Tensor, nn

from stepcell.nets.architectures import Architecture, Published, Settings, Shapes, count
from stepcell.nets.restoration.enlarge import Nearest
from stepcell.nets.restoration.parts import FINE_TUNING, enlarging, he_conv, last_conv, shuffled_scale


class SRVGG(nn.Cell):
    """(N, in_channels, H, W) -> (N, out_channels, sH, sW), added to the input with each pixel repeated.

    `depth` counts the convolutions between the first and the last. The defaults are `realesr-general-x4v3`'s.
    """

    def __init__(
        self, in_channels: int = 3, out_channels: int = 3, scale: int = 4, width: int = 64, depth: int = 32
    ) -> None:
        super().__init__()
        self.channels, self.receptive_field = out_channels, depth + 2
        layers = [
            layer
            for cin in (in_channels, *[width] * depth)
            for layer in (he_conv(cin, width), nn.PReLU(width))
        ]
        self.body = nn.SequentialCell(
            [*layers, last_conv(width, out_channels * scale**2), nn.PixelShuffle(scale)]
        )
        self.nearest = Nearest(scale)

    def construct(self, x: Tensor) -> Tensor:
        return self.body(x) + self.nearest(x[:, : self.channels] if x.shape[1] > self.channels else x)


def _settings(shapes: Shapes) -> Settings:
    width, channels, _, _ = shapes["body.0.weight"]
    layers = count(shapes, r"body\.(\d+)\.weight")
    if shapes["body.1.weight"] != (width,) or "body.1.bias" in shapes or layers < 5:
        raise ValueError("the second layer is no PReLU")
    scale = shuffled_scale(shapes[f"body.{layers - 1}.weight"][0], channels)
    return {**enlarging(channels, scale), "net.width": width, "net.depth": (layers - 3) // 2}


_REAL_ESRGAN = Published(
    title="SRVGG compact (Real-ESRGAN)",
    wrapper="params",
    landmarks=("body.0.weight", "body.1.weight", "body.2.weight", "body.3.weight"),
    detect=_settings,
    name=lambda path, network: path,
    common_names=True,
)

ARCHITECTURE = Architecture(cell=SRVGG, published=(_REAL_ESRGAN,), fine_tuning=FINE_TUNING)
