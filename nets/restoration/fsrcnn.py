"""FSRCNN (Dong, Loy and Tang, 2016)."""

import re

from mindspore import Tensor, nn
from mindspore.common.initializer import Normal

from stepcell.nets.architectures import Architecture, Published, Settings, Shapes, by_rules, count
from stepcell.nets.restoration.enlarge import Bicubic
from stepcell.nets.restoration.parts import enlarging, he_conv


class FSRCNN(nn.Cell):
    """(N, in_channels, H, W) -> (N, out_channels, sH, sW). The defaults are the paper's.

    With `residual`, it sees a centred input and its output is added to the bicubic enlargement.
    """

    def __init__(
        self,
        in_channels: int = 1,
        out_channels: int = 1,
        scale: int = 4,
        width: int = 56,
        depth: int = 4,
        residual: bool = False,
    ) -> None:
        super().__init__()
        radius = max(4, scale)  # At scale 8, the paper's 9x9 kernel would leave most pixels a single input.
        self.receptive_field = 2 + depth + -(-radius // scale)
        narrow = max(4, width * 12 // 56)
        shapes = [
            (in_channels, width, 5),
            (width, narrow, 1),
            *[(narrow, narrow, 3)] * depth,
            (narrow, width, 1),
        ]
        self.body = nn.SequentialCell(
            [layer for shape in shapes for layer in (he_conv(*shape), nn.PReLU(shape[1]))]
        )
        # `output_padding` would only append zeros here; less padding at the far side gives PyTorch's result.
        self.enlarge = nn.Conv2dTranspose(
            width,
            out_channels,
            2 * radius + 1,
            scale,
            pad_mode="pad",
            padding=(radius, radius + 1 - scale) * 2,
            has_bias=True,
            weight_init=Normal(0.001),
            bias_init="zeros",
        )
        self.bicubic = Bicubic(out_channels, scale) if residual else None

    def construct(self, x: Tensor) -> Tensor:
        if self.bicubic is None:
            return self.enlarge(self.body(x))
        return self.bicubic(x) + self.enlarge(self.body(x - 0.5))


def _settings(shapes: Shapes) -> Settings:
    width, channels, _, *kernel = shapes["last_part.weight"]
    if kernel != [9, 9]:
        raise ValueError("the script's kernel is the same at every scale")
    net = {
        "net.width": width,
        "net.depth": count(shapes, r"mid_part\.(\d+)\.bias") - 2,
        "net.residual": False,
    }
    return {name: value for name, value in enlarging(channels, 4).items() if name != "scale"} | net


def _named_scale(shapes: Shapes, file: str) -> Settings:
    named = re.search(r"(?i)(?<![a-z\d])x([234])(?!\d)", file)
    return {"scale": int(named[1]) if named else 4}


_MINDEDITING = Published(
    title="FSRCNN (MindEditing)",
    landmarks=("last_part.weight", "first_part.0.weight", "mid_part.0.weight"),
    detect=_settings,
    name=by_rules(
        {
            r"body\.(\d+)": lambda n: f"first_part.{n}" if n < 2 else f"mid_part.{n - 2}",
            "enlarge": "last_part",
        }
    ),
    hinted=_named_scale,
    assumed={
        "scale": "FSRCNN's tensors do not show its scale. Taking the x2 or x3 in its name, or else 4; see --scale."
    },
    # Its transposed convolution is a 3D one of depth 1.
    imported=lambda arrays, _: arrays | {"last_part.weight": arrays["last_part.weight"][:, :, 0]},
    exported=lambda arrays, _: arrays | {"last_part.weight": arrays["last_part.weight"][:, :, None]},
)

ARCHITECTURE = Architecture(cell=FSRCNN, on_luma=True, ports=(_MINDEDITING,))
