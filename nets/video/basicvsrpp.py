"""BasicVSR++: four passes through time, each aligned to its last two frames (Chan, Zhou, Xu and Loy, 2022)."""

from collections.abc import Callable
from typing import Any

from mindspore import Tensor, nn, ops

from stepcell.nets.architectures import Architecture, Published, Settings, Shapes, by_rules, count
from stepcell.nets.restoration.parts import ResidualBlock, he_conv, last_conv
from stepcell.nets.video import basicvsr
from stepcell.nets.video.deformable import DeformableConv
from stepcell.nets.video.spynet import warp
from stepcell.runtime.errors import InputError

FARTHEST = 10  # pixels by which a tap may leave the flow
_PASSES = ("backward_1", "forward_1", "backward_2", "forward_2")


def _blocks(cin: int, width: int, depth: int, gain: float = 0.7) -> list[nn.Cell]:
    return [he_conv(cin, width, gain=gain), nn.LeakyReLU(0.1), *(ResidualBlock(width) for _ in range(depth))]


class Alignment(nn.Cell):
    """Fetches the last two states by a deformable convolution whose taps stray from their flows."""

    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.groups = groups
        inputs = (3 * width + 4, width, width)
        layers = [layer for cin in inputs for layer in (he_conv(cin, width), nn.LeakyReLU(0.1))]
        self.offsets = nn.SequentialCell([*layers, last_conv(width, 27 * groups)])
        self.conv = DeformableConv(2 * width, width, groups)

    def construct(self, frame: Tensor, last: Tensor, older: Tensor, near: Tensor, far: Tensor) -> Tensor:
        n, _, h, w = frame.shape
        guide = ops.concat((warp(last, near), frame, warp(older, far), near, far), 1)
        strays, mask = ops.split(self.offsets(guide), (18 * self.groups, 9 * self.groups), 1)
        flows = ops.concat((near[:, 1:], near[:, :1], far[:, 1:], far[:, :1]), 1).reshape(2 * n, 1, -1)
        offsets = FARTHEST * ops.tanh(strays).reshape(2 * n, -1, 2 * h * w) + flows
        return self.conv(ops.concat((last, older), 1), offsets.reshape(n, -1, h, w), ops.sigmoid(mask))


class Pass(nn.Cell):
    """Carries a state along T frames, and lists it. `known` holds their features and the earlier passes' states."""

    def __init__(self, cin: int, width: int, depth: int, groups: int) -> None:
        super().__init__()
        self.align = Alignment(width, groups)
        self.body = nn.SequentialCell(_blocks(cin + width, width, depth))

    def construct(
        self, frames: tuple[Tensor, ...], known: tuple[Tensor, ...], flows: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...]:
        state = ops.zeros_like(frames[0])
        states: tuple[Tensor, ...] = (state,)
        for t in range(len(frames)):
            if t > 0:
                near = flows[t - 1]
                far = near + warp(flows[t - 2], near) if t > 1 else ops.zeros_like(near)
                state = self.align(frames[t], states[-1], states[-2], near, far)
            states += (state + self.body(ops.concat((known[t], state), 1)),)
        return states[1:]


class BasicVSRPlusPlus(basicvsr.ClipNetwork):
    """The defaults are the paper's. A pass has `depth` residual blocks, and there are `blocks` before and after.

    Each of `groups` of the two states' channels has its own taps.
    """

    def __init__(
        self,
        in_channels: int = 3,
        out_channels: int = 3,
        scale: int = 4,
        width: int = 64,
        depth: int = 7,
        levels: int = 6,
        flow_width: int = 32,
        residual: bool = False,
        head_width: int | None = None,
        blocks: int = 5,
        groups: int = 16,
    ) -> None:
        super().__init__(in_channels, out_channels, scale, levels, flow_width, residual)
        if groups < 2 or groups % 2 or 2 * width % groups:
            raise InputError(
                f"BasicVSR++'s {groups} groups must be even, and divide twice its width of {width}."
            )
        self.stem = nn.SequentialCell(_blocks(in_channels, width, blocks, 1.0))
        self.passes = nn.CellList([Pass((1 + i) * width, width, depth, groups) for i in range(len(_PASSES))])
        self.join = nn.SequentialCell(_blocks((1 + len(_PASSES)) * width, width, blocks))
        self.head = nn.SequentialCell(basicvsr.enlarging_layers(width, out_channels, scale, head_width))

    def features(
        self, frames: Tensor, n: int, to_later: tuple[Tensor, ...], to_earlier: tuple[Tensor, ...]
    ) -> list[Tensor]:
        own = ops.split(self.stem(frames), n)
        known = own
        for index in range(len(self.passes)):
            if index % 2:
                states = self.passes[index](own, known, to_earlier)
            else:
                states = self.passes[index](own[::-1], known[::-1], to_later[::-1])[::-1]
            known = tuple([ops.concat((known[t], states[t]), 1) for t in range(len(own))])
        return list(ops.split(self.join(ops.concat(known)), n))


def _settings(shapes: Shapes) -> Settings:
    options = {
        "blocks": count(shapes, r"feat_extract\.main\.2\.(\d+)"),
        "groups": shapes["deform_align.backward_1.conv_offset.6.weight"][0] // 27,
    }
    depth = count(shapes, r"backbone\.backward_1\.main\.2\.(\d+)")
    return basicvsr.published_settings(shapes, shapes["feat_extract.main.0.weight"][0], depth, options)


def _published(title: str, enlarge: str, flow_layer: Callable[[int], str]) -> Published:
    def in_blocks(owner: str, index: int, layer: int | None) -> str:
        return f"{owner}.main.0" if layer is None else f"{owner}.main.2.{index - 2}.conv{layer // 2 + 1}"

    block = r"\.(\d+)(?:\.body\.(\d))?"
    rules: dict[str, Any] = {
        **basicvsr.flow_names(flow_layer),
        rf"stem{block}": lambda *place: in_blocks("feat_extract", *place),
        rf"join{block}": lambda *place: in_blocks("reconstruction", *place),
        rf"passes\.(\d)\.body{block}": lambda own, *place: in_blocks(f"backbone.{_PASSES[own]}", *place),
        r"passes\.(\d)\.align\.offsets": lambda own: f"deform_align.{_PASSES[own]}.conv_offset",
        r"passes\.(\d)\.align\.conv": lambda own: f"deform_align.{_PASSES[own]}",
        **basicvsr.head_names(enlarge, 0),
    }
    return Published(
        title=title,
        wrapper="params" if "BasicSR" in title else "",
        landmarks=(
            "deform_align.forward_2.weight",
            "feat_extract.main.0.weight",
            f"{enlarge.format(2)}.weight",
        ),
        detect=_settings,
        name=by_rules(rules),
        ignored=r"^(spynet\.(mean|std)|step_counter)$",
        exported=basicvsr.with_statistics,
    )


ARCHITECTURE = Architecture(
    cell=BasicVSRPlusPlus,
    preset="basicvsrpp",
    rates=basicvsr.ARCHITECTURE.rates,
    thaw=basicvsr.ARCHITECTURE.thaw,
    published=[_published(f"BasicVSR++ ({base})", *names) for base, names in basicvsr.CODE_BASES.items()],
    fine_tuning=basicvsr.ARCHITECTURE.fine_tuning,
)
