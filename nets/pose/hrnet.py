"""HRNet (Sun, Xiao, Liu and Wang 2019): branches of several resolutions that keep exchanging their features."""

from collections.abc import Callable, Sequence
from typing import Any

from mindspore import Tensor, nn, ops

from stepcell.nets.architectures import Architecture, Published, Settings, Shapes, by_rules, count
from stepcell.nets.backbones.resnet import Residual, bottleneck
from stepcell.nets.blocks import conv_bn
from stepcell.nets.pose import published
from stepcell.nets.pose.pose_resnet import heat_map_layer
from stepcell.nets.restoration.enlarge import Nearest

ConvFactory = Callable[..., nn.SequentialCell]


class Fusion(nn.Cell):
    """Every branch, brought to the size and width of branch `target` and summed."""

    def __init__(self, widths: Sequence[int], target: int, conv3: ConvFactory) -> None:
        super().__init__()
        self.target = target
        self.sources = tuple(source for source in range(len(widths)) if source != target)
        self.paths = nn.CellList([self._path(widths, source, conv3) for source in self.sources])
        self.add = ops.Add()
        self.relu = nn.ReLU()

    def _path(self, widths: Sequence[int], source: int, conv3: ConvFactory) -> nn.SequentialCell:
        cin, cout = widths[source], widths[self.target]
        if source < self.target:
            down = [conv3(cin, cin, 3, 2, act=nn.ReLU()) for _ in range(self.target - source - 1)]
            return nn.SequentialCell([*down, conv3(cin, cout, 3, 2)])
        return self.enlarging(cin, cout, source - self.target)

    def enlarging(self, cin: int, cout: int, octaves: int) -> nn.SequentialCell:
        return nn.SequentialCell([*conv_bn(cin, cout, 1), Nearest(2**octaves)])

    def construct(self, branches: tuple[Tensor, ...]) -> Tensor:
        total = branches[self.target]
        for i, path in enumerate(self.paths):
            total = self.add(total, path(branches[self.sources[i]]))
        return self.relu(total)


class Exchange(nn.Cell):
    """One HRNet module: residual blocks on each branch, then fusions into the first `outputs` branches."""

    FUSION = Fusion

    def __init__(self, widths: Sequence[int], outputs: int, blocks: int, conv3: ConvFactory) -> None:
        super().__init__()

        def block(width: int) -> Residual:
            return Residual([conv3(width, width, act=nn.ReLU()), conv3(width, width)], width, width)

        self.branches = nn.CellList([nn.SequentialCell([block(w) for _ in range(blocks)]) for w in widths])
        self.fusions = nn.CellList([self.FUSION(widths, target, conv3) for target in range(outputs)])

    def construct(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        branches = tuple([branch(inputs[i]) for i, branch in enumerate(self.branches)])
        return tuple([fusion(branches) for fusion in self.fusions])


class Stage(nn.Cell):
    """Adds a coarser branch, made from a map of `cin` channels, and runs `exchanges` on all of them."""

    def __init__(self, cin: int, cout: int, exchanges: list[Exchange], conv3: ConvFactory) -> None:
        super().__init__()
        self.coarser = conv3(cin, cout, 3, 2, act=nn.ReLU())
        self.exchanges = nn.CellList(exchanges)

    def construct(self, branches: tuple[Tensor, ...], source: Tensor) -> tuple[Tensor, ...]:
        branches += (self.coarser(source),)
        for exchange in self.exchanges:
            branches = exchange(branches)
        return branches


class Branches(nn.Cell):
    """The stem and the stages, without a head. The last module fuses into the finest branch alone."""

    def __init__(
        self,
        width: int,
        stem_width: int,
        modules: Sequence[int],
        blocks: int,
        conv3: ConvFactory = conv_bn,
        exchange: type[Exchange] = Exchange,
    ) -> None:
        super().__init__()
        stem_channels = 4 * stem_width
        self.stem = nn.SequentialCell(
            [conv_bn(cin, stem_width, 3, 2, act=nn.ReLU()) for cin in (3, stem_width)]
            + [bottleneck(stem_channels if i else stem_width, stem_width) for i in range(blocks)]
        )
        self.finest = conv3(stem_channels, width, act=nn.ReLU())
        stages = []
        for i, length in enumerate(modules):
            widths = [width * 2**branch for branch in range(i + 2)]
            outputs = [len(widths)] * (length - 1) + [1 if i == len(modules) - 1 else len(widths)]
            exchanges = [exchange(widths, n, blocks, conv3) for n in outputs]
            stages.append(Stage(widths[-2] if i else stem_channels, widths[-1], exchanges, conv3))
        self.stages = nn.CellList(stages)

    def features(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """The finest branch's and the stem's, both at a quarter of the size."""
        stem = source = self.stem(image)
        branches: tuple[Tensor, ...] = (self.finest(stem),)
        for stage in self.stages:
            branches = stage(branches, source)
            source = branches[-1]
        return branches[0], stem


class HRNet(Branches):
    """(N, 3, H, W) -> (N, joints, H/4, W/4), for H and W that are multiples of 32. The defaults are W32.

    Args:
        joints: Heat maps to give.
        width: Channels of the finest branch; each coarser one has twice as many.
        stem_width: Channels of the stem.
        modules: Modules of each stage. The first stage has two branches, and each later stage one more.
        blocks: Residual blocks in the stem and on each branch of a module.
    """

    def __init__(
        self,
        joints: int,
        width: int = 32,
        *,
        stem_width: int = 64,
        modules: Sequence[int] = (1, 4, 3),
        blocks: int = 4,
    ) -> None:
        super().__init__(width, stem_width, modules, blocks)
        self.maps = heat_map_layer(width, joints)

    def construct(self, image: Tensor) -> Tensor:
        return self.maps(self.features(image)[0])


def sizes_in(shapes: Shapes) -> Settings:
    stages = range(2, 2 + count(shapes, r"stage(\d)\."))
    return {
        "net.width": shapes["transition1.0.0.weight"][0],
        "net.stem_width": shapes["conv1.weight"][0],
        "net.modules": [count(shapes, rf"stage{stage}\.(\d+)\.") for stage in stages],
        "net.blocks": count(shapes, r"stage2\.0\.branches\.0\.(\d+)\."),
    }


def _layer(run: int, part: int) -> str:
    return f"{('conv', 'bn')[part]}{run + 1}"


MODULE = r"stages\.(\d)\.exchanges\.(\d+)"
NAMES: dict[str, Any] = {
    r"stem\.([01])\.(\d)": _layer,
    r"stem\.(\d+)\.branch\.(\d)\.(\d)": lambda block, *layer: f"layer1.{block - 2}.{_layer(*layer)}",
    r"stem\.2\.shortcut": "layer1.0.downsample",
    "finest": "transition1.0",
    r"stages\.(\d)\.coarser": lambda stage: f"transition{stage + 1}.{stage + 1}.0",
    rf"{MODULE}\.branches\.(\d)\.(\d+)\.branch\.(\d)\.(\d)": lambda stage, module, branch, block, *layer: (
        f"stage{stage + 2}.{module}.branches.{branch}.{block}.{_layer(*layer)}"
    ),
    # Their list of paths has a gap at the target itself.
    rf"{MODULE}\.fusions\.(\d)\.paths\.(\d)": lambda stage, module, target, path: (
        f"stage{stage + 2}.{module}.fuse_layers.{target}.{path + (path >= target)}"
    ),
    "maps": "final_layer",
}

ARCHITECTURE = Architecture(
    cell=HRNet,
    stride=lambda net: int(4 * 2 ** len(net.modules)),
    published=[
        Published(
            title="HRNet for pose",
            landmarks=("stage2.0.branches.0.0.conv1.weight", "transition1.0.0.weight", published.HEAD),
            detect=sizes_in,
            name=by_rules(NAMES),
            defaults={**published.DEFAULTS, "bgr": False},
            hinted=published.hinted,
            facts=published.facts,
        )
    ],
    fine_tuning=published.FINE_TUNING,
)
