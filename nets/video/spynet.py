"""SPyNet, optical flow from coarse to fine (Ranjan and Black, 2017), and warping by a flow."""

import numpy as np
from mindspore import Tensor, float32, nn, ops

from stepcell.nets.restoration.parts import he_conv, last_conv


def warp(x: Tensor, flow: Tensor, outside: str = "zeros") -> Tensor:
    """Samples `x` (N, C, H, W) at each pixel moved by `flow` (N, 2, H, W): right, then down, in pixels."""
    across, down = ops.split(flow, 1, 1)
    return sample_at(x, across, down, outside).reshape(x.shape)


def sample_at(x: Tensor, across: Tensor, down: Tensor, outside: str = "zeros") -> Tensor:
    """`x` (N, C, H, W) at its pixels moved by (N, ..., H, W), for any number of moves: (N, C, points)."""
    n, _, h, w = x.shape
    # In float32, since float16 cannot place a sample within a large frame.
    across = (ops.arange(w, dtype=float32) + ops.cast(across, float32)) * (2 / max(w - 1, 1)) - 1
    down = (ops.arange(h, dtype=float32).reshape(h, 1) + ops.cast(down, float32)) * (2 / max(h - 1, 1)) - 1
    grid = ops.stack((across.reshape(n, 1, -1), down.reshape(n, 1, -1)), 3)
    # On CPU, the gradient of `grid_sample` logs errors on every call unless the points fill whole blocks.
    count = grid.shape[2]
    spare = -count % 16
    if spare:
        grid = ops.concat((grid, ops.zeros((n, 1, spare, 2), float32)), 2)
    points = ops.grid_sample(ops.cast(x, float32), grid, "bilinear", outside, True)
    return ops.cast((points[:, :, :, :count] if spare else points).reshape(n, -1, count), x.dtype)


def _refiner(channels: int, width: int) -> nn.SequentialCell:
    widths = [2 * channels + 2, width, 2 * width, width, max(1, width // 2)]
    layers = [layer for i in range(4) for layer in (he_conv(widths[i], widths[i + 1], 7), nn.ReLU())]
    return nn.SequentialCell([*layers, last_conv(widths[-1], 2, 7)])


class SPyNet(nn.Cell):
    """Two frames (N, C, H, W) -> the flow (N, 2, H, W) that warps the second onto the first."""

    def __init__(self, channels: int = 3, width: int = 32, levels: int = 6) -> None:
        super().__init__()
        self.levels = levels
        self.refiners = nn.CellList([_refiner(channels, width) for _ in range(levels)])
        self.halve = nn.AvgPool2d(2, 2)
        # ImageNet's statistics, which the published weights expect.
        mean, std = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]) if channels == 3 else ([0.45], [0.226])
        self.mean, self.std = (Tensor(np.array(v, np.float32).reshape(1, -1, 1, 1)) for v in (mean, std))

    def construct(self, reference: Tensor, neighbour: Tensor) -> Tensor:
        h, w = reference.shape[2:]
        multiple = 2 ** (self.levels - 1)
        size = (h + -h % multiple, w + -w % multiple)
        references, neighbours = self.pyramid(reference, size), self.pyramid(neighbour, size)
        flow = ops.zeros((reference.shape[0], 2) + references[0].shape[2:], reference.dtype)
        for level in range(self.levels):
            if level > 0:
                flow = 2 * ops.interpolate(flow, references[level].shape[2:], None, "bilinear", True)
            moved = warp(neighbours[level], flow, "border")
            flow = flow + self.refiners[level](ops.concat((references[level], moved, flow), 1))
        if size == (h, w):
            return flow
        flow = ops.interpolate(flow, (h, w), mode="bilinear")
        return ops.stack((flow[:, 0] * (w / size[1]), flow[:, 1] * (h / size[0])), 1)

    def pyramid(self, frame: Tensor, size: tuple[int, int]) -> list[Tensor]:
        """The frame at `size` and at every half of it, coarsest first."""
        if frame.shape[2:] != size:
            frame = ops.interpolate(frame, size, mode="bilinear")
        frames = [ops.cast((frame - self.mean) / self.std, frame.dtype)]
        for _ in range(self.levels - 1):
            frames = [self.halve(frames[0])] + frames
        return frames
