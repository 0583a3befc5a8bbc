"""SwinIR, restoration by a Swin transformer (Liang et al., 2021), in all its published forms."""

import math

import numpy as np
from mindspore import Tensor, nn

from stepcell.nets.architectures import Architecture, Arrays, Published, Settings, Shapes, by_rules, count
from stepcell.nets.attention import layer_norm
from stepcell.nets.restoration.enlarge import Bicubic, Nearest, cropped, enlargement_steps, to_multiple
from stepcell.nets.restoration.parts import FINE_TUNING, enlarging, he_conv, last_conv, shuffled_scale
from stepcell.nets.restoration.windows import APART, SwinStage, offsets, regions
from stepcell.runtime.errors import InputError

UPSAMPLERS = ("classical", "lightweight", "realworld")
HEAD_WIDTH = 64
_DIV2K_MEAN = (0.4488, 0.4371, 0.4040)


class PixelNorm(nn.Cell):
    """LayerNorm over the channels of each pixel of (N, C, H, W)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = layer_norm(width)

    def construct(self, x: Tensor) -> Tensor:
        n, c, h, w = x.shape
        return self.norm(x.reshape(n, c, h * w).transpose(0, 2, 1)).transpose(0, 2, 1).reshape(n, c, h, w)


def _closing(width: int, bottleneck: bool) -> nn.Cell:
    """What ends a branch before it is added to its skip."""
    if not bottleneck:
        return he_conv(width, width, gain=0.4)
    narrow = width // 4
    layers = [he_conv(width, narrow), nn.LeakyReLU(0.2), he_conv(narrow, narrow, 1), nn.LeakyReLU(0.2)]
    return nn.SequentialCell([*layers, he_conv(narrow, width, gain=0.4)])


class Group(nn.Cell):
    def __init__(self, stage: SwinStage, closing: nn.Cell) -> None:
        super().__init__()
        self.stage, self.conv = stage, closing

    def construct(self, x: Tensor) -> Tensor:
        return x + self.conv(self.stage(x))


def _head(width: int, channels: int, scale: int, upsampler: str) -> list[tuple[str | None, nn.Cell]]:
    """The layers from the features to the picture, each with its published name."""
    if scale == 1:
        return [("conv_last", last_conv(width, channels))]
    if upsampler == "lightweight":
        return [("upsample.0", last_conv(width, channels * scale**2)), (None, nn.PixelShuffle(scale))]
    layers = [("conv_before_upsample.0", he_conv(width, HEAD_WIDTH)), (None, nn.LeakyReLU(0.01))]
    for index, step in enumerate(enlargement_steps(scale)):
        if upsampler == "classical":
            widen = he_conv(HEAD_WIDTH, HEAD_WIDTH * step**2, gain=0.7)
            layers += [(f"upsample.{2 * index}", widen), (None, nn.PixelShuffle(step))]
        else:
            smooth = (f"conv_up{index + 1}", he_conv(HEAD_WIDTH, HEAD_WIDTH))
            layers += [(None, Nearest(step)), smooth, (None, nn.LeakyReLU(0.2))]
    if upsampler == "realworld":
        layers += [("conv_hr", he_conv(HEAD_WIDTH, HEAD_WIDTH)), (None, nn.LeakyReLU(0.2))]
    return [*layers, ("conv_last", last_conv(HEAD_WIDTH, channels))]


class SwinIR(nn.Cell):
    """(N, in_channels, H, W) -> (N, out_channels, sH, sW). The defaults are the paper's classical form.

    It has `depth` groups of `blocks` transformer blocks. At scale 1, or with `residual`, its output is added to
    the input or its bicubic enlargement. `bottleneck` ends each group with three narrow convolutions for one.
    Inside the network, white is `white`: the JPEG form has 255, and a window of 7.
    """

    def __init__(
        self,
        in_channels: int = 3,
        out_channels: int = 3,
        scale: int = 4,
        width: int = 180,
        depth: int = 6,
        residual: bool = False,
        blocks: int = 6,
        heads: int = 6,
        window: int = 8,
        mlp_ratio: float = 2,
        upsampler: str = "classical",
        bottleneck: bool = False,
        white: float = 1,
    ) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise InputError(f"SwinIR's {heads} heads must divide its width of {width}.")
        if upsampler not in UPSAMPLERS:
            raise InputError(f"SwinIR's upsampler is one of {', '.join(UPSAMPLERS)}, not {upsampler}.")
        self.scale, self.size_multiple, self.white = scale, window, float(white)
        self.receptive_field = depth * (window + (blocks - 1) * (window // 2) + 1) + 6
        self.mean = Tensor(np.array(_DIV2K_MEAN if in_channels == 3 else 0, np.float32).reshape(1, -1, 1, 1))
        self.stem, self.first_norm = he_conv(in_channels, width), PixelNorm(width)
        stages = (SwinStage(width, blocks, heads, window, round(mlp_ratio * width)) for _ in range(depth))
        self.groups = nn.SequentialCell([Group(stage, _closing(width, bottleneck)) for stage in stages])
        self.last_norm, self.smooth = PixelNorm(width), _closing(width, bottleneck)
        self.head_names, layers = zip(*_head(width, out_channels, scale, upsampler), strict=True)
        self.head = nn.SequentialCell(list(layers))
        self.always_residual = scale == 1
        self.bicubic = Bicubic(out_channels, scale) if residual or self.always_residual else None

    def construct(self, x: Tensor) -> Tensor:
        h, w = x.shape[2:]
        first = self.stem((to_multiple(x, self.size_multiple) - self.mean) * self.white)
        features = first + self.smooth(self.last_norm(self.groups(self.first_norm(first))))
        out = cropped(self.head(features), h * self.scale, w * self.scale) / self.white
        return out + (self.mean if self.bicubic is None else self.bicubic(x))


_BLOCK = "layers.0.residual_group.blocks.0"


def _enlargement(shapes: Shapes, channels: int) -> tuple[int, str]:
    if "conv_up1.weight" in shapes:
        return 2 ** count(shapes, r"conv_up(\d)"), "realworld"
    if "conv_last.weight" not in shapes:
        return shuffled_scale(shapes["upsample.0.weight"][0], channels), "lightweight"
    steps = [shapes[f"upsample.{2 * index}.weight"] for index in range(count(shapes, r"upsample\.(\d)"))]
    return math.prod(shuffled_scale(shape[0], HEAD_WIDTH) for shape in steps), "classical"


def _settings(shapes: Shapes) -> Settings:
    width, channels, _, _ = shapes["conv_first.weight"]
    displacements, heads = shapes[f"{_BLOCK}.attn.relative_position_bias_table"]
    window, (scale, upsampler) = (math.isqrt(displacements) + 1) // 2, _enlargement(shapes, channels)
    options = {
        "blocks": count(shapes, r"layers\.0\.residual_group\.blocks\.(\d+)"),
        "heads": heads,
        "window": window,
        "mlp_ratio": shapes[f"{_BLOCK}.mlp.fc1.weight"][0] / width,
        "bottleneck": "conv_after_body.4.weight" in shapes,
        "white": 255 if window == 7 and scale == 1 else 1,  # No file stores it.
    }
    sizes = {"net.width": width, "net.depth": count(shapes, r"layers\.(\d+)"), "net.options": options}
    if scale > 1:
        sizes |= {"net.residual": False, "net.options": options | {"upsampler": upsampler}}
    return {**enlarging(channels, scale), **sizes}


def _name(path: str, network: SwinIR) -> str | None:
    block, theirs = r"groups\.(\d+)\.stage\.blocks\.(\d+)", r"layers.\1.residual_group.blocks.\2"
    return by_rules(
        {
            "stem": "conv_first",
            r"first_norm\.norm": "patch_embed.norm",
            rf"{block}\.attn\.biases": f"{theirs}.attn.relative_position_bias_table",
            rf"{block}\.mlp\.0": f"{theirs}.mlp.fc1",
            rf"{block}\.mlp\.2": f"{theirs}.mlp.fc2",
            block: theirs,
            "groups": "layers",
            r"last_norm\.norm": "norm",
            "smooth": "conv_after_body",
            r"head\.(\d+)": lambda index: network.head_names[index],
        }
    )(path, network)


def _with_buffers(arrays: Arrays, network: SwinIR) -> Arrays:
    """The authors' code saves its indices, and its masks for the patches that each form was trained on."""
    window, buffers = network.size_multiple, {}
    side = window * (8 if network.scale > 1 else 128 // window)
    sides = regions(side, side, window)
    mask = np.float32(APART) * (sides[:, None] != sides[:, :, None])
    for block in (name.removesuffix(".norm1.bias") for name in arrays if name.endswith(".norm1.bias")):
        buffers[f"{block}.attn.relative_position_index"] = offsets(window)
        if int(block.rpartition(".")[2]) % 2:
            buffers[f"{block}.attn_mask"] = mask
    return arrays | buffers


_AUTHORS = Published(
    title="SwinIR",
    landmarks=(
        f"{_BLOCK}.attn.relative_position_bias_table",
        f"{_BLOCK}.attn.qkv.weight",
        "conv_first.weight",
    ),
    detect=_settings,
    name=_name,
    ignored=r"\.(attn_mask|relative_position_index)$",
    exported=_with_buffers,
)

# A patch of 56 is whole windows of 7 and of 8.
ARCHITECTURE = Architecture(
    cell=SwinIR,
    preset="swinir",
    published=(_AUTHORS,),
    fine_tuning={**FINE_TUNING, "patch": 56, "batch_size": 2},
)
