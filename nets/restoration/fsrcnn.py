"""FSRCNN (Dong, Loy and Tang, 2016)."""

from mindspore import Tensor, nn
from mindspore.common.initializer import Normal

from stepcell.nets.architectures import Architecture
from stepcell.nets.restoration.enlarge import Bicubic
from stepcell.nets.restoration.parts import he_conv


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


ARCHITECTURE = Architecture(cell=FSRCNN, on_luma=True)
