"""ESRGAN's generator, of residual-in-residual dense blocks (Wang et al., 2018)."""

import re
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
from mindspore import Tensor, nn, ops

from stepcell.nets.architectures import Architecture, Arrays, Published, Settings, Shapes, by_rules, count
from stepcell.nets.restoration.enlarge import Bicubic, Bilinear, Nearest, Unshuffle, enlargement_steps
from stepcell.nets.restoration.parts import FINE_TUNING, enlarging, he_conv, last_conv, shuffled_scale


class DenseBlock(nn.Cell):
    """Five convolutions, each of which sees the input and all earlier outputs."""

    def __init__(self, width: int, growth: int | None = None, bias: bool = True) -> None:
        super().__init__()
        growth = growth or max(1, width // 2)
        self.grow = nn.CellList(
            [
                nn.SequentialCell(
                    [he_conv(width + i * growth, growth, gain=0.1, bias=bias), nn.LeakyReLU(0.2)]
                )
                for i in range(4)
            ]
        )
        self.merge = he_conv(width + 4 * growth, width, gain=0.1, bias=bias)

    def construct(self, x: Tensor) -> Tensor:
        seen = x
        for layer in self.grow:
            seen = ops.concat((seen, layer(seen)), 1)
        return x + 0.2 * self.merge(seen)


class NestedBlock(nn.Cell):
    """Three dense blocks with a skip around them."""

    def __init__(self, width: int, growth: int | None = None, bias: bool = True) -> None:
        super().__init__()
        self.body = nn.SequentialCell([DenseBlock(width, growth, bias) for _ in range(3)])

    def construct(self, x: Tensor) -> Tensor:
        return x + 0.2 * self.body(x)


class RRDB(nn.Cell):
    """(N, in_channels, H, W) -> (N, out_channels, sH, sW). The defaults are the paper's.

    With `residual`, it sees a centred input and its output is added to the bicubic enlargement. A dense
    layer adds `growth` channels, by default half the width. With `unshuffle`, squares of that side become
    channels first, so that Real-ESRGAN's x2 and x1 cost no more for an output pixel than its x4.
    `mindediting`'s form has no biases in its dense blocks, enlarges bilinearly into two more, and clips its output.
    """

    def __init__(
        self,
        in_channels: int = 3,
        out_channels: int = 3,
        scale: int = 4,
        width: int = 64,
        depth: int = 23,
        residual: bool = False,
        growth: int | None = None,
        unshuffle: int = 1,
        mindediting: bool = False,
    ) -> None:
        super().__init__()
        self.scale, self.size_multiple, self.receptive_field = scale, unshuffle, (15 * depth + 5) * unshuffle
        self.clips, self.receptive_field = mindediting, self.receptive_field + 4 * mindediting
        self.unshuffle = Unshuffle(unshuffle) if unshuffle > 1 else None
        self.stem = he_conv(in_channels * unshuffle**2, width)
        # Every block multiplies its input by about 1.2 at the start; the gain takes that out again.
        self.body = nn.SequentialCell(
            [
                *(NestedBlock(width, growth, not mindediting) for _ in range(depth)),
                he_conv(width, width, gain=0.5 / 1.2**depth),
            ]
        )
        head: list[nn.Cell] = []
        factor = scale * unshuffle
        # No published network unshuffles and then enlarges by more than 4. Those trained here do it in one step.
        for step in (factor,) if unshuffle > 1 and factor > 4 else enlargement_steps(factor):
            if mindediting:
                layer = DenseBlock(width, bias=False) if len(head) < 6 else he_conv(width, width)
                head += [Bilinear(step), layer, nn.LeakyReLU(0.2)]
            else:
                head += [Nearest(step), he_conv(width, width), nn.LeakyReLU(0.2)]
        self.head = nn.SequentialCell(
            [*head, he_conv(width, width), nn.LeakyReLU(0.2), last_conv(width, out_channels)]
        )
        self.bicubic = Bicubic(out_channels, scale) if residual else None

    def construct(self, x: Tensor) -> Tensor:
        seen = x if self.bicubic is None else x - 0.5
        features = self.stem(seen if self.unshuffle is None else self.unshuffle(seen))
        out = self.head(features + self.body(features))
        if self.unshuffle is not None:
            out = out[:, :, : x.shape[2] * self.scale, : x.shape[3] * self.scale]
        out = out if self.bicubic is None else out + self.bicubic(x)
        return out.clip(0, 1) if self.clips and not self.training else out


def _published(title: str, stem: str, dense: str, joint: str, head: Callable[[int], list[str]]) -> Published:
    """One way to name the layers.

    Args:
        dense: The template of a dense block's convolution, with its `block`, `dense` block and `layer`.
        joint: That of the convolution after `depth` blocks.
        head: The convolutions after it, for a count of doublings.
    """
    first = dense.format(block=0, dense=1, layer=1)

    def detect(shapes: Shapes) -> Settings:
        layers = {name.removesuffix(".weight"): shape for name, shape in shapes.items()}
        doublings = [n for n in range(5) if set(head(n)) <= set(layers)][-1]
        channels, (width, seen, _, _) = layers[head(doublings)[-1]][0], layers[stem]
        unshuffle = shuffled_scale(seen, channels)
        if 2**doublings % unshuffle:
            raise ValueError("it shrinks")
        return {
            **enlarging(channels, 2**doublings // unshuffle),
            "net.width": width,
            "net.depth": count(shapes, dense.format(block=r"(\d+)", dense=1, layer=1)),
            "net.residual": False,
            "net.options": {"growth": layers[first][0], "unshuffle": unshuffle, "mindediting": False},
        }

    def name(path: str, network: RRDB) -> str | None:
        ours = [index for index, layer in enumerate(network.head) if isinstance(layer, nn.Conv2d)]
        rules: dict[str, Any] = {
            "stem": stem,
            r"body\.(\d+)\.body\.(\d)\.(?:grow\.(\d)\.0|merge)": lambda block, inner, layer: dense.format(
                block=block, dense=inner + 1, layer=5 if layer is None else layer + 1
            ),
            r"body\.(\d+)": lambda depth: joint.format(depth=depth),
            r"head\.(\d+)": lambda index: head(len(ours) - 2)[ours.index(index)],
        }
        return by_rules(rules)(path, network)

    def hinted(shapes: Shapes, file: str) -> Settings:
        """Scales 2 and 3 have the same tensors. Files are named for theirs, as `3x_Name.pth` is."""
        found = detect(shapes)
        enlarges_once = found["scale"] == 2 and found["net.options"]["unshuffle"] == 1
        return (
            {"scale": 3} if enlarges_once and re.search(r"(?i)(?<!\d)3x(?!\d)|(?<!\d)x3(?!\d)", file) else {}
        )

    landmarks = (f"{first}.weight", f"{stem}.weight")
    return Published(title=title, landmarks=landmarks, detect=detect, name=name, hinted=hinted)


def _doubling_twice(arrays: Arrays, network: RRDB) -> Arrays:
    if "conv_up3.weight" in arrays:
        raise ValueError("only forks of BasicSR double three times")
    return arrays


_BASICSR = _published(
    "ESRGAN (BasicSR)",
    "conv_first",
    "body.{block}.rdb{dense}.conv{layer}",
    "conv_body",
    lambda doublings: [*(f"conv_up{n + 1}" for n in range(doublings)), "conv_hr", "conv_last"],
)
_OLD = _published(
    "ESRGAN (old names)",
    "model.0",
    "model.1.sub.{block}.RDB{dense}.conv{layer}.0",
    "model.1.sub.{depth}",
    lambda doublings: [
        f"model.{n}" for n in (*range(3, 3 * doublings + 1, 3), 3 * doublings + 2, 3 * doublings + 4)
    ],
)
_NEW = _published(
    "ESRGAN (new names)",
    "conv_first",
    "RRDB_trunk.{block}.RDB{dense}.conv{layer}",
    "trunk_conv",
    lambda doublings: [*(f"upconv{n + 1}" for n in range(doublings)), "HRconv", "conv_last"],
)


def _port_settings(shapes: Shapes) -> Settings:
    (width, channels, _, _), doublings = shapes["conv_first.weight"], count(shapes, r"upconv(\d)")
    if shapes["conv_last.weight"][0] != channels or "RRDB_trunk.0.RDB1.conv1.bias" in shapes:
        raise ValueError("other channels, or the authors' own form")
    options = {"growth": shapes["RRDB_trunk.0.RDB1.conv1.weight"][0], "unshuffle": 1, "mindediting": True}
    net = {
        "width": width,
        "depth": count(shapes, r"RRDB_trunk\.(\d+)"),
        "residual": False,
        "options": options,
    }
    return {**enlarging(channels, 2**doublings), **{f"net.{name}": value for name, value in net.items()}}


def _port_name(path: str, network: RRDB) -> str | None:
    last = len(network.head) - 1
    rules: dict[str, Any] = {
        r"head\.(\d)\.(?:grow\.(\d)\.0|merge)": lambda index, layer: (
            f"upconv{index // 3 + 1}.conv{5 if layer is None else layer + 1}"
        ),
        r"head\.(\d+)": lambda index: {last: "conv_last", last - 2: "HRconv"}.get(index, "upconv3"),
    }
    return by_rules(rules)(path, network) or _NEW.name(path, network)


def _with_outer_biases(arrays: Arrays, network: RRDB) -> Arrays:
    """Its setting `bias` may have left those out too."""
    outer = [name for name in arrays if re.fullmatch(r"\w+\.weight", name)]
    return {
        name.replace(".weight", ".bias"): np.zeros(len(arrays[name]), np.float32) for name in outer
    } | arrays


_MINDEDITING = attrs.evolve(
    _NEW,
    title="RRDB (MindEditing)",
    detect=_port_settings,
    name=_port_name,
    hinted=lambda shapes, file: {},
    imported=_with_outer_biases,
)

ARCHITECTURE = Architecture(
    cell=RRDB,
    ports=(_MINDEDITING,),
    # BasicSR's code always doubles twice, so other networks are exported under the old names.
    published=(
        attrs.evolve(
            _BASICSR,
            landmarks=(*_BASICSR.landmarks, "conv_up2.weight"),
            exported=_doubling_twice,
            wrapper="params",
        ),
        _OLD,
        _NEW,
    ),
    fine_tuning={**FINE_TUNING, "patch": 32},
)
