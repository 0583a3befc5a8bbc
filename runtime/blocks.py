"""Parts of networks that the CPU fast path has kernels for. As they stand, they run on any device."""

import mindspore as ms
from mindspore import Tensor, nn, ops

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


class Channelwise(nn.Cell):
    """`x * scale + shift` for x (N, C, H, W). Each of the two is (N, C, 1, 1), (1, C, 1, 1) or None."""

    def construct(self, x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
        if scale is not None:
            x = x * scale
        return x if shift is None else x + shift


class AddEnlarged(nn.Cell):
    """`fine` (N, C, H, W) plus `coarse` (N, C, h, w), enlarged by nearest neighbours."""

    def construct(self, fine: Tensor, coarse: Tensor) -> Tensor:
        return fine + ops.ResizeNearestNeighbor(fine.shape[2:])(coarse)  # ONNX has this as one operator


class Suppression(nn.Cell):
    """Boxes with falling scores (K, 5) -> (K,) 1 for each that no earlier survivor overlaps by more than `iou`."""

    def __init__(self, iou: float) -> None:
        super().__init__()
        self.nms = ops.NMSWithMask(iou)

    def construct(self, rows: Tensor) -> Tensor:
        return self.nms(rows)[2].astype(ms.float32)
