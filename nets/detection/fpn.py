"""The feature pyramid of Lin et al. 2017."""

from collections.abc import Sequence

from mindspore import Tensor, nn

from stepcell.nets.blocks import conv
from stepcell.runtime.blocks import AddEnlarged


class FeaturePyramid(nn.Cell):
    """A backbone's stages, finest first -> as many maps of `width` channels, and one coarser map."""

    def __init__(self, channels: Sequence[int], width: int) -> None:
        super().__init__()
        options = {"weight_init": "xavier_uniform", "bias_init": "zeros"}
        self.laterals = nn.CellList([conv(cin, width, 1, 1, bias=True, **options) for cin in channels])
        self.outputs = nn.CellList([conv(width, width, 3, 1, bias=True, **options) for _ in channels])
        self.merge = AddEnlarged()
        self.subsample = nn.MaxPool2d(1, 2)  # the gradient of x[:, :, ::2, ::2] raises in PyNative

    def construct(self, stages: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        levels: tuple[Tensor, ...] = ()
        above = None
        for i in range(len(stages) - 1, -1, -1):
            merged = self.laterals[i](stages[i])
            if above is not None:
                merged = self.merge(merged, above)
            above = merged
            levels = (self.outputs[i](merged),) + levels
        return levels + (self.subsample(levels[-1]),)
