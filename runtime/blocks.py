"""Parts of networks that the CPU fast path has kernels for. As they stand, they run on any device."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mindspore import Tensor, nn, ops

Shape = tuple[int, ...]
Cells = tuple[nn.Cell | None, ...]
Paths = tuple[Cells, Cells | None, Cells]


class Shortcut(nn.Cell):
    """The base of residual blocks. The fast path runs a whole sequence of them as one operator."""

    def __init__(self) -> None:
        super().__init__()
        self.add = ops.Add()

    def paths(self) -> Paths:
        """The cells of the branch, of the shortcut, and after their sum. A cell that is None is passed over.

        An empty shortcut is the identity, and one that is None adds nothing.
        """
        raise NotImplementedError

    def construct(self, x: Tensor) -> Tensor:
        branch, shortcut, after = self.paths()
        y = _through(branch, x)
        return _through(after, y if shortcut is None else self.add(y, _through(shortcut, x)))


def _through(cells: Cells, x: Tensor) -> Tensor:
    for cell in cells:
        if cell is not None:
            x = cell(x)
    return x


class ScaledBranches(nn.Cell):
    """The base of blocks that add `branch(x) * scale` to x, for each branch in turn. They chain like `Shortcut`."""

    def __init__(self) -> None:
        super().__init__()
        self.scaled = Channelwise()

    def branches(self) -> tuple[tuple[nn.Cell, Tensor], ...]:
        """Each with its scale (1, C, 1, 1)."""
        raise NotImplementedError

    def construct(self, x: Tensor) -> Tensor:
        for branch, scale in self.branches():
            x = x + self.scaled(branch(x), scale)
        return x


class Channelwise(nn.Cell):
    """`x * scale + shift` for x (N, C, H, W). Each of the two is (N, C, 1, 1), (1, C, 1, 1) or None."""

    def construct(self, x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
        if scale is not None:
            x = x * scale
        return x if shift is None else x + shift


class Kernel(NamedTuple):
    """A C++ kernel, which takes some tensors and then `settings`. The two functions see shapes."""

    name: str
    shape: Callable[..., Shape]
    """`shape(settings, *the kernel's tensors)` gives the output's shape."""
    fits: Callable[..., bool]
    """`fits(settings, *the cell's tensors)` tells whether the kernel can take them."""
    settings: tuple[float, ...] = (0,)
    gradients: int = 0
    """How many tensors, from the first on, get a gradient from `<name>Grad`."""


class Fusable(nn.Cell):
    """A cell with a kernel of its own. The fast path calls `fused` in place of `construct`, but not a subclass's."""

    def kernel(self) -> Kernel | None:
        """The cell's kernel, or None if the cell has been changed beyond what that computes."""
        raise NotImplementedError

    def kernel_weights(self) -> tuple[Tensor, ...]:
        """What the kernel takes after the inputs."""
        return ()

    def fused(self, run: Callable[..., Tensor], *inputs: Any) -> Any:
        """What `construct` gives, where `run(*tensors)` is the kernel."""
        return run(*(inputs + self.kernel_weights()))


def first_shape(settings: Any, first: Shape, *_: Shape) -> Shape:
    """The `Kernel.shape` of a kernel whose output is shaped like its first tensor."""
    return first


def layer_norm_kernel(channels: int, epsilon: float, channels_last: bool) -> Kernel:
    """Takes x, gamma and beta, and normalises over the last axis or over axis 1."""
    return Kernel("LayerNorm", first_shape, _has_channels, (epsilon, channels_last, channels), gradients=3)


def _has_channels(settings: Any, x: Shape) -> bool:
    return len(x) > 1 and x[-1 if settings[1] else 1] == settings[2]


class Gelu(Fusable):
    """GELU by the error function, as PyTorch has it. MindSpore's default is the approximation by tanh."""

    def construct(self, x: Tensor) -> Tensor:
        return x * 0.5 * (1.0 + ops.erf(x * 0.5**0.5))

    def kernel(self) -> Kernel:
        return Kernel("Gelu", first_shape, self.fits, gradients=1)

    @staticmethod
    def fits(settings: Any, x: Shape) -> bool:
        return True


class AddEnlarged(Fusable):
    """`fine` (N, C, H, W) plus `coarse` (N, C, h, w), enlarged by nearest neighbours."""

    def construct(self, fine: Tensor, coarse: Tensor) -> Tensor:
        return fine + ops.ResizeNearestNeighbor(fine.shape[2:])(coarse)

    def kernel(self) -> Kernel:
        return Kernel("AddEnlarged", first_shape, self.fits, gradients=2)

    @staticmethod
    def fits(settings: Any, fine: Shape, coarse: Shape) -> bool:
        return len(fine) == len(coarse) == 4 and fine[:2] == coarse[:2]


class Enlarge(Fusable):
    """(N, C, H, W) -> (N, C, sH, sW), by nearest neighbours."""

    def __init__(self, scale: int) -> None:
        super().__init__()
        self.scale = scale

    def construct(self, x: Tensor) -> Tensor:
        return ops.ResizeNearestNeighbor((self.scale * x.shape[2], self.scale * x.shape[3]))(x)

    def fused(self, run: Callable[..., Tensor], x: Tensor) -> Tensor:
        count, channels, height, width = x.shape
        return run(ops.zeros((count, channels, self.scale * height, self.scale * width), x.dtype), x)

    def kernel(self) -> Kernel:
        return Kernel("AddEnlarged", first_shape, self.fits, gradients=2)

    @staticmethod
    def fits(settings: Any, x: Shape) -> bool:
        return len(x) == 4


class Join(Fusable):
    """Tensors (N, C, H, W) -> some channels of each, side by side. A span is a start, and a stop or None."""

    def __init__(self, *spans: tuple[int, int | None]) -> None:
        super().__init__()
        self.spans = spans

    def construct(self, *tensors: Tensor) -> Tensor:
        parts: tuple[Tensor, ...] = ()
        for x, (start, stop) in zip(tensors, self.spans):  # noqa: B905 - the compiler lacks `strict`
            parts += (x if start == 0 and stop is None else x[:, start:stop],)
        return ops.concat(parts, 1) if len(parts) > 1 else parts[0]

    def kernel(self) -> Kernel:
        edges = tuple(2**24 if edge is None else edge for span in self.spans for edge in span)
        return Kernel("Join", self.output, self.fits, edges, len(self.spans))

    @staticmethod
    def output(edges: tuple[int, ...], *tensors: Shape) -> Shape:
        spans = zip(tensors, edges[::2], edges[1::2], strict=True)
        return tensors[0][0], sum(min(stop, x[1]) - start for x, start, stop in spans), *tensors[0][2:]

    @staticmethod
    def fits(settings: Any, *tensors: Shape) -> bool:
        sides = {(x[0], *x[2:]) for x in tensors}
        if len(sides) > 1 or len(tensors[0]) != 4 or len(settings) != 2 * len(tensors):
            return False
        spans = zip(tensors, settings[::2], settings[1::2], strict=True)
        return all(0 <= start < min(stop, x[1]) for x, start, stop in spans)
