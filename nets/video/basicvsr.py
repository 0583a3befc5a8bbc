"""BasicVSR, video super-resolution by a pass through time in each direction (Chan et al., 2021)."""

from collections.abc import Callable
from typing import Any

from mindspore import Tensor, nn, ops

from stepcell.nets.architectures import (
    Architecture,
    Arrays,
    Published,
    Settings,
    Shapes,
    by_rules,
    count,
    unchanged,
)
from stepcell.nets.restoration.enlarge import Bicubic, enlargement_steps
from stepcell.nets.restoration.parts import FINE_TUNING, ResidualBlock, he_conv, last_conv
from stepcell.nets.video.spynet import SPyNet, warp


class Propagation(nn.Cell):
    """Carries a state along T frames (N, C, H, W), moved by the T - 1 flows between them, and lists it."""

    def __init__(self, channels: int, width: int, depth: int, outside: str = "zeros") -> None:
        super().__init__()
        self.width, self.outside = width, outside
        # A gain below 1 keeps the state from growing with the length of the clip.
        join = he_conv(channels + width, width, gain=0.7)
        self.body = nn.SequentialCell(
            [join, nn.LeakyReLU(0.1), *(ResidualBlock(width) for _ in range(depth))]
        )

    def construct(self, frames: tuple[Tensor, ...], flows: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        n, _, h, w = frames[0].shape
        state = ops.zeros((n, self.width, h, w), frames[0].dtype)
        states: tuple[Tensor, ...] = ()
        for t in range(len(frames)):
            if t > 0:
                state = warp(state, flows[t - 1], self.outside)
            state = self.body(ops.concat((frames[t], state), 1))
            states += (state,)
        return states


def enlarging_layers(width: int, channels: int, scale: int, head_width: int | None) -> list[nn.Cell]:
    """From features to the correction. `head_width` is the width at the output's size, by default `width`."""
    steps, last, layers = enlargement_steps(scale), head_width or width, []
    widths = [*[width] * len(steps), last] if steps else [width]
    for step, cout in zip(steps, widths[1:], strict=True):
        layers += [he_conv(width, cout * step**2), nn.PixelShuffle(step), nn.LeakyReLU(0.1)]
    return [*layers, he_conv(widths[-1], last), nn.LeakyReLU(0.1), last_conv(last, channels)]


class ClipNetwork(nn.Cell):
    """(N, T, in_channels, H, W) -> (N, T, out_channels, sH, sW). A subclass has `features` and a `head`.

    The head's output is added to the bilinear enlargement. With `residual` that is the bicubic one, and the
    features are those of centred frames.
    """

    receptive_field = None

    def __init__(
        self, in_channels: int, out_channels: int, scale: int, levels: int, flow_width: int, residual: bool
    ) -> None:
        super().__init__()
        self.flow = SPyNet(in_channels, flow_width, levels)
        self.bicubic = Bicubic(out_channels, scale) if residual else None

    def construct(self, clips: Tensor) -> Tensor:
        n, t, c, h, w = clips.shape
        frames = clips.transpose(1, 0, 2, 3, 4).reshape(t * n, c, h, w)  # time first, so a frame is a slice
        flows = self.flows(frames, n) if t > 1 else ()
        inputs = frames if self.bicubic is None else frames - 0.5
        features = self.features(inputs, n, flows[: t - 1], flows[t - 1 :])
        # Outside training, the enlarged features of a whole window of frames would take gigabytes.
        out = ops.concat(
            [self.head(part) for part in ([ops.concat(features)] if self.training else features)]
        )
        if self.bicubic is None:
            out = out + ops.interpolate(frames, out.shape[2:], mode="bilinear")
        else:
            out = out + self.bicubic(frames)
        return out.reshape((t, n) + out.shape[1:]).transpose(1, 0, 2, 3, 4)

    def flows(self, frames: Tensor, n: int) -> tuple[Tensor, ...]:
        """From (T * N, C, H, W): the T - 1 flows that fetch the next frame, then those for the previous."""
        earlier, later = frames[:-n], frames[n:]
        return ops.split(self.flow(ops.concat((earlier, later)), ops.concat((later, earlier))), n)


class BasicVSR(ClipNetwork):
    """The defaults are the paper's. Each direction has `depth` residual blocks.

    `mindediting`'s form has SPyNet's mean and deviation in reverse order, and repeats the border of a moved state.
    """

    def __init__(
        self,
        in_channels: int = 3,
        out_channels: int = 3,
        scale: int = 4,
        width: int = 64,
        depth: int = 30,
        levels: int = 6,
        flow_width: int = 32,
        residual: bool = False,
        head_width: int | None = None,
        mindediting: bool = False,
    ) -> None:
        super().__init__(in_channels, out_channels, scale, levels, flow_width, residual)
        if mindediting:
            self.flow.mean, self.flow.std = (
                Tensor(x.asnumpy()[:, ::-1].copy()) for x in (self.flow.mean, self.flow.std)
            )
        self.backwards = Propagation(
            in_channels, width, depth, outside := "border" if mindediting else "zeros"
        )
        self.forwards = Propagation(in_channels, width, depth, outside)
        join = [he_conv(2 * width, width, 1), nn.LeakyReLU(0.1)]
        self.head = nn.SequentialCell(join + enlarging_layers(width, out_channels, scale, head_width))

    def features(
        self, frames: Tensor, n: int, to_later: tuple[Tensor, ...], to_earlier: tuple[Tensor, ...]
    ) -> list[Tensor]:
        inputs = ops.split(frames, n)
        from_later = self.backwards(inputs[::-1], to_later[::-1])[::-1]
        from_earlier = self.forwards(inputs, to_earlier)
        return [ops.concat((from_later[t], from_earlier[t]), 1) for t in range(len(inputs))]


# How each names an enlargement, and a layer within a level of SPyNet.
CODE_BASES: dict[str, tuple[str, Callable[[int], str]]] = {
    "BasicSR": ("upconv{}", str),
    "MMEditing": ("upsample{}.upsample_conv", lambda index: f"{index // 2}.conv"),
}


def flow_names(layer: Callable[[int], str]) -> dict[str, Any]:
    return {
        r"flow\.refiners\.(\d)\.(\d)": lambda level, index: (
            f"spynet.basic_module.{level}.basic_module.{layer(index)}"
        )
    }


def head_names(enlarge: str, first: int) -> dict[str, str]:
    """Of the `enlarging_layers` at scale 4, which start at `first` in the head."""
    names = {0: enlarge.format(1), 3: enlarge.format(2), 6: "conv_hr", 8: "conv_last"}
    return {rf"head\.{first + index}": name for index, name in names.items()}


def published_settings(shapes: Shapes, width: int, depth: int, options: Settings) -> Settings:
    if shapes["conv_last.weight"] != (3, 64, 3, 3):
        raise ValueError("the published code fixes the last layers")
    net = {"width": width, "depth": depth, "levels": 6, "flow_width": 32, "residual": False}
    settings = {"job": "video", "scale": 4, "channels": 3, "net.options": {"head_width": 64, **options}}
    return settings | {f"net.{name}": value for name, value in net.items()}


def with_statistics(arrays: Arrays, network: ClipNetwork) -> Arrays:
    return {**arrays, "spynet.mean": network.flow.mean.asnumpy(), "spynet.std": network.flow.std.asnumpy()}


def _published(base: str, branch: str, is_port: bool = False) -> Published:
    """With the code base's name for a direction's `branch`."""
    backward, (enlarge, flow_layer) = f"backward_{branch}.main", CODE_BASES[base]
    rules: dict[str, Any] = {
        **flow_names(flow_layer),
        r"(backward|forward)s\.body\.0": rf"\1_{branch}.main.0",
        r"(backward|forward)s\.body\.(\d+)\.body\.(\d)": lambda direction, block, index: (
            f"{direction}_{branch}.main.2.{block - 2}.conv{index // 2 + 1}"
        ),
        r"head\.0": "fusion",
        **head_names(enlarge, 2),
    }
    return Published(
        title=f"BasicVSR ({'MindEditing' if is_port else base})",
        wrapper="params" if base == "BasicSR" else "",
        landmarks=(f"{backward}.0.weight", "fusion.weight", f"{enlarge.format(2)}.weight"),
        detect=lambda shapes: published_settings(
            shapes,
            shapes[f"{backward}.0.weight"][0],
            count(shapes, rf"{backward}\.2\.(\d+)"),
            {"mindediting": is_port},
        ),
        name=by_rules(rules),
        ignored=r"^spynet\.(mean|std)$",
        exported=unchanged if is_port else with_statistics,
    )


ARCHITECTURE = Architecture(
    cell=BasicVSR,
    rates={"flow": 0.125},
    thaw={"flow": 0.25},
    published=(_published("BasicSR", "trunk"), _published("MMEditing", "resblocks")),
    ports=(_published("MMEditing", "resblocks", is_port=True),),
    # SPyNet's six levels need a patch of 64 pixels.
    fine_tuning={
        **FINE_TUNING,
        "loss.name": "charbonnier",
        "patch": 64,
        "batch_size": 1,
        "optimizer.beta2": 0.99,
    },
)
