"""The ResNet backbone with basic blocks."""

from torch import Tensor, nn

from benchmarks.pytorch.layers import Source


class Block(nn.Module):
    def __init__(self, source: Source) -> None:
        super().__init__()
        stride = 2 if source["shortcut"] else 1
        self.branch = nn.Sequential(
            source["branch.0"].conv_bn(stride, act=True), source["branch.1"].conv_bn()
        )
        self.shortcut = source["shortcut"].conv_bn(stride) if source["shortcut"] else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


class ResNet(nn.Module):
    """Images -> the output of each stage."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.stem = nn.Sequential(source["stem"].conv_bn(2, act=True), nn.MaxPool2d(3, 2, 1))
        stages = source["stages"].children()
        self.stages = nn.ModuleList(nn.Sequential(*map(Block, stage.children())) for stage in stages)

    def forward(self, x: Tensor) -> list[Tensor]:
        outputs = [self.stem(x)]
        for stage in self.stages:
            outputs.append(stage(outputs[-1]))
        return outputs[1:]
