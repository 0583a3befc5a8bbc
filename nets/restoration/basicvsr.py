"""BasicVSR, video super-resolution by a pass through time in each direction (Chan et al., 2021)."""

from collections.abc import Callable
from typing import Any

from mindspore import Tensor, nn, ops

from stepcell.nets.architectures import Architecture, Arrays, Published, Settings, Shapes, by_rules, count
from stepcell.nets.restoration.enlarge import Bicubic, enlargement_steps
from stepcell.nets.restoration.parts import FINE_TUNING, he_conv, last_conv
from stepcell.nets.restoration.spynet import SPyNet, warp


class ResidualBlock(nn.Cell):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.SequentialCell(
            he_conv(width, width, gain=0.1), nn.ReLU(), he_conv(width, width, gain=0.1)
        )

    def construct(self, x: Tensor) -> Tensor:
        return x + self.body(x)


class Propagation(nn.Cell):
    """Carries a state along T frames (N, C, H, W), moved by the T - 1 flows between them, and lists it."""

    def __init__(self, channels: int, width: int, depth: int) -> None:
        super().__init__()
        self.width = width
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
                state = warp(state, flows[t - 1])
            state = self.body(ops.concat((frames[t], state), 1))
            states += (state,)
        return states


class BasicVSR(nn.Cell):
    """(N, T, in_channels, H, W) -> (N, T, out_channels, sH, sW). The defaults are the paper's.

    The output is added to the bilinear enlargement. With `residual` that is the bicubic one, and the
    propagation sees centred frames. `head_width` is the width at the output's size, by default `width`.
    """

    reach = None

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
    ) -> None:
        super().__init__()
        self.flow = SPyNet(in_channels, flow_width, levels)
        self.backwards = Propagation(in_channels, width, depth)
        self.forwards = Propagation(in_channels, width, depth)
        head = [he_conv(2 * width, width, 1), nn.LeakyReLU(0.1)]
        steps, last = enlargement_steps(scale), head_width or width
        widths = [*[width] * len(steps), last] if steps else [width]
        for step, cout in zip(steps, widths[1:], strict=True):
            head += [he_conv(width, cout * step**2), nn.PixelShuffle(step), nn.LeakyReLU(0.1)]
        self.head = nn.SequentialCell(
            [*head, he_conv(widths[-1], last), nn.LeakyReLU(0.1), last_conv(last, out_channels)]
        )
        self.bicubic = Bicubic(out_channels, scale) if residual else None

    def construct(self, clips: Tensor) -> Tensor:
        n, t, c, h, w = clips.shape
        frames = clips.transpose(1, 0, 2, 3, 4).reshape(t * n, c, h, w)  # time first, so a frame is a slice
        flows = self.flows(frames, n) if t > 1 else ()
        inputs = ops.split(frames if self.bicubic is None else frames - 0.5, n)
        from_later = self.backwards(inputs[::-1], flows[: t - 1][::-1])[::-1]
        from_earlier = self.forwards(inputs, flows[t - 1 :])
        if self.training:
            out = self.head(ops.concat((ops.concat(from_later), ops.concat(from_earlier)), 1))
        else:  # The enlarged features of a whole window of frames would take gigabytes.
            out = ops.concat([self.head(ops.concat((from_later[i], from_earlier[i]), 1)) for i in range(t)])
        if self.bicubic is None:
            out = out + ops.interpolate(frames, out.shape[2:], mode="bilinear")
        else:
            out = out + self.bicubic(frames)
        return out.reshape((t, n) + out.shape[1:]).transpose(1, 0, 2, 3, 4)

    def flows(self, frames: Tensor, n: int) -> tuple[Tensor, ...]:
        """From (T * N, C, H, W): the T - 1 flows that fetch the next frame, then those for the previous."""
        earlier, later = frames[:-n], frames[n:]
        return ops.split(self.flow(ops.concat((earlier, later)), ops.concat((later, earlier))), n)


def _published(title: str, branch: str, enlarge: str, flow_layer: Callable[[int], str]) -> Published:
    """One way to name the layers: of a direction's `branch`, of an enlargement, and within a level of SPyNet."""
    backward = f"backward_{branch}.main"

    def detect(shapes: Shapes) -> Settings:
        if shapes["conv_last.weight"] != (3, 64, 3, 3):
            raise ValueError("the published code fixes the last layers")
        sizes = {"width": shapes[f"{backward}.0.weight"][0], "depth": count(shapes, rf"{backward}\.2\.(\d+)")}
        net = {**sizes, "levels": 6, "flow_width": 32, "residual": False, "options": {"head_width": 64}}
        return {
            "job": "video",
            "scale": 4,
            "channels": 3,
            **{f"net.{name}": value for name, value in net.items()},
        }

    rules: dict[str, Any] = {
        r"flow\.refiners\.(\d)\.(\d)": lambda level, index: (
            f"spynet.basic_module.{level}.basic_module.{flow_layer(index)}"
        ),
        r"(backward|forward)s\.body\.0": rf"\1_{branch}.main.0",
        r"(backward|forward)s\.body\.(\d+)\.body\.(\d)": lambda direction, block, index: (
            f"{direction}_{branch}.main.2.{block - 2}.conv{index // 2 + 1}"
        ),
        r"head\.0": "fusion",
        r"head\.2": enlarge.format(1),
        r"head\.5": enlarge.format(2),
        r"head\.8": "conv_hr",
        r"head\.10": "conv_last",
    }
    return Published(
        title=title,
        landmarks=(f"{backward}.0.weight", "fusion.weight", f"{enlarge.format(2)}.weight"),
        detect=detect,
        name=by_rules(rules),
        ignored=r"^spynet\.(mean|std)$",
        exported=_with_statistics,
    )


def _with_statistics(arrays: Arrays, network: BasicVSR) -> Arrays:
    return {**arrays, "spynet.mean": network.flow.mean.asnumpy(), "spynet.std": network.flow.std.asnumpy()}


ARCHITECTURE = Architecture(
    cell=BasicVSR,
    published=(
        _published("BasicVSR (BasicSR)", "trunk", "upconv{}", str),
        _published(
            "BasicVSR (MMEditing)", "resblocks", "upsample{}.upsample_conv", lambda n: f"{n // 2}.conv"
        ),
    ),
    # SPyNet's six levels need a patch of 64 pixels.
    fine_tuning={
        **FINE_TUNING,
        "loss.name": "charbonnier",
        "patch": 64,
        "batch_size": 1,
        "optimizer.beta2": 0.99,
    },
)
