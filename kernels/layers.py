"""The cells that chain: a sequence of them runs as one operator, and its list stays as it is."""

from itertools import groupby
from typing import Any

from mindspore import Tensor, float32, nn, ops

from stepcell.kernels import cells
from stepcell.kernels.cells import ATTRIBUTE, BFLOAT16, STOCK, FastPath, Plan, is_float32, pads_same, pair
from stepcell.kernels.fusable import FusableKind, LayerNorm
from stepcell.kernels.layouts import Norm, Product, Unary
from stepcell.kernels.operators import ShapeGuard, chain_operator, filled, floats
from stepcell.kernels.stages import Chain, Shape, Stage, Window
from stepcell.runtime import blocks
from stepcell.runtime.internals import is_wrapped
from stepcell.runtime.randomness import Uniform

_PRODUCT, _NORM, _SKIP, _ACTIVATION = range(4)  # the order of a stage's parts
_reshape = ops.Reshape()


class ChainBuilder:
    """Joins cells into stages. Each method tells whether the kernels cover what it was given."""

    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self.weights: list[Tensor] = []
        self.state: list[Tensor] = []
        self.value = 0  # the number of the value that the next cell reads
        self.last_part = _ACTIVATION  # of the last stage
        self.training, self.frozen = False, True

    def put(self, part: int, *weights: Tensor, **fields: Any) -> bool:
        """Adds a part to the last stage, or to a new one if that stage is past it."""
        if part <= self.last_part:
            self.stages.append(Stage(self.value))
        self.stages[-1] = self.stages[-1]._replace(**fields)
        self.value, self.last_part = len(self.stages), part
        self.weights += weights
        return True

    def put_kernel(self, kernel: blocks.Kernel | None, *weights: Tensor) -> bool:
        """Adds a stage that is one kernel, and that nothing more can join."""
        if kernel is None or kernel.name not in Unary.__members__:
            return False
        self.state.append(floats(*kernel.settings))
        self.frozen &= not any(weight.requires_grad for weight in weights)
        self.put(_PRODUCT, *weights, unary=kernel, unary_weights=len(weights))
        self.branch_from(self.value)
        return all(weight.dtype == float32 for weight in weights)

    def put_scale(self, scale: Tensor) -> bool:
        """Adds a factor for each channel, as a frozen BatchNorm without statistics."""
        zeros, ones = filled(scale.size, 0), filled(scale.size, 1)
        self.state += zeros, ones
        return self.put(_NORM, scale, zeros, norm=Norm.FROZEN, features=scale.size)

    def branch_from(self, value: int) -> None:
        """Makes the next cell start a new stage on this value, which others read too."""
        self.value, self.last_part = value, _ACTIVATION

    def call(self, *children: Any) -> bool:
        """Appends cells, unless one has no kernel, or has a hook or the like that needs a real call."""
        for child in children:
            kind = kind_of(child)
            if not hasattr(kind, "extend") or not (is_fast(child) or "construct" not in vars(child)):
                return False
            if is_wrapped(child) or not is_float32(child) or not kind.extend(self, child):
                return False
            self.training |= child.training
        return True

    def plan(self) -> Plan:
        stages = tuple(self.stages)
        products = {stage.product for stage in stages}
        # The kernels see a dense layer's output as a matrix, without its channels and sides.
        spatial = products - {Product.NONE, Product.DENSE} or any(s.norm or s.learned_slopes for s in stages)
        if not stages or (Product.DENSE in products and spatial):
            return STOCK
        saves = self.training or any(stage.norm == Norm.LIVE for stage in stages)
        chain = Chain(stages, saves, self.frozen and products != {Product.NONE})
        weights, state = (tuple(tensors or [floats(0)]) for tensors in (self.weights, self.state))
        return Plan(*chain_operator(chain, len(weights)), weights, state)


class Layer:
    """A kind of cell that can be a part of a chain."""

    def extend(self, chain: ChainBuilder, cell: Any) -> bool:
        """Appends the cell to the chain, and tells whether the kernels cover it."""
        raise NotImplementedError

    def plan(self, cell: Any) -> Plan:
        chain = ChainBuilder()
        chain.training = cell.training
        return chain.plan() if self.extend(chain, cell) else STOCK

    @staticmethod
    def construct(self: Any, x: Tensor) -> Tensor:
        plan = self._stepcell_fast_path.plan
        table = plan.guard(x)
        if table is False:
            return self._stepcell_fast_path.stock(x)
        y, _ = plan.kernel(x, table, plan.weights, plan.state)  # compiles sooner than an index
        return y


def _product(
    chain: ChainBuilder, cell: Any, product: Product, channels: tuple[int, int], **fields: Any
) -> bool:
    weights = (cell.weight, cell.bias) if cell.has_bias else (cell.weight,)
    if not is_float32(cell, *weights) or (cell.has_bias and cell.bias.shape != channels[1:]):
        return False
    chain.frozen &= not getattr(cell.weight, "requires_grad", True)
    fields["bfloat16"] = cell.training and BFLOAT16 in vars(cell)
    return chain.put(_PRODUCT, *weights, product=product, channels=channels, biased=cell.has_bias, **fields)


class Convolution(Layer):
    def extend(self, chain: ChainBuilder, cell: Any) -> bool:
        transposed = type(cell) is nn.Conv2dTranspose
        stock = cell.conv2d_transpose if transposed else cell.conv2d
        if type(stock) is not (ops.Conv2DTranspose if transposed else ops.Conv2D):
            return False
        first, second, *size = cell.weight.shape
        window = window_of(stock)
        depthwise = 1 < stock.group == first and second == 1
        channels = (first, first) if depthwise else (first, second) if transposed else (second, first)
        return (
            (depthwise or stock.group == 1)
            and (first, tuple(size)) == (stock.out_channel, window.size)
            and not (transposed and _has_own_output_size(cell, window, channels[1]))
            and _product(
                chain,
                cell,
                Product.TRANSPOSED if transposed else Product.CONVOLUTION,
                channels,
                window=window,
            )
        )


def window_of(convolution: Any) -> Window:
    """That of an `ops.Conv2D` or an `ops.Conv2DTranspose`."""
    padding = (
        (convolution.padding,) * 4 if isinstance(convolution.padding, int) else tuple(convolution.padding)
    )
    sizes = pair(convolution.kernel_size), pair(convolution.stride), pair(convolution.dilation)
    return Window(*sizes, None if pads_same(convolution) else padding)


def _has_own_output_size(cell: nn.Conv2dTranspose, window: Window, channels: int) -> bool:
    """The stock cell works out its output's shape from its own attributes, and not from its operator's."""
    padding = cell.padding_top, cell.padding_bottom, cell.padding_left, cell.padding_right
    own = Window(cell.kernel_size, cell.stride, cell.dilation, None if cell.is_same else padding)
    return own != window or cell.out_channels != channels or cell.is_valid or any(pair(cell.output_padding))


class Dense(Layer):
    def extend(self, chain: ChainBuilder, cell: Any) -> bool:
        stock = cell.matmul
        usual = type(stock) is ops.MatMul and stock.transpose_b and not stock.transpose_a
        covered = usual and not cell.activation_flag and cell.weight.ndim == 2
        return covered and _product(chain, cell, Product.DENSE, cell.weight.shape[::-1])


class BatchNorm(Layer):
    def extend(self, chain: ChainBuilder, cell: Any) -> bool:
        live = bool(cell.training if cell.use_batch_statistics is None else cell.use_batch_statistics)
        stock = cell.bn_train if live else cell.bn_infer
        tensors = cell.gamma, cell.beta, cell.moving_mean, cell.moving_variance
        if type(stock) is not ops.BatchNorm or stock.is_training != live or not is_float32(cell, *tensors):
            return False
        count = cell.gamma.size
        if any(tensor.shape != (count,) for tensor in tensors):
            return False
        chain.state += tensors[2:]
        settings = {"features": count, "epsilon": stock.epsilon, "momentum": stock.momentum}
        return chain.put(_NORM, *tensors[:2], norm=Norm.LIVE if live else Norm.FROZEN, **settings)


class Activation(Layer):
    def extend(self, chain: ChainBuilder, cell: Any) -> bool:
        if type(cell) is nn.PReLU:
            covered = type(cell.prelu) is ops.PReLU and cell.w.ndim == 1 and is_float32(cell, cell.w)
            return covered and chain.put(_ACTIVATION, cell.w, learned_slopes=cell.w.size)
        if type(cell) is nn.ReLU:
            return type(cell.relu) is ops.ReLU and chain.put(_ACTIVATION, slope=0)
        return (
            isinstance(cell.alpha, int | float)
            and cell.alpha <= 1
            and chain.put(_ACTIVATION, slope=cell.alpha)
        )


class Residual(Layer):
    def extend(self, chain: ChainBuilder, cell: Any) -> bool:
        branch, shortcut, after = (path and [c for c in path if c is not None] for path in cell.paths())
        if shortcut is None:
            return chain.call(*branch, *after)
        start = chain.value
        chain.branch_from(start)
        if type(cell.add) is not ops.Add or not chain.call(*shortcut):
            return False
        skip = chain.value
        chain.branch_from(start)
        return chain.call(*branch) and chain.put(_SKIP, skip=skip) and chain.call(*after)


class ScaledResiduals(Layer):
    def extend(self, chain: ChainBuilder, cell: Any) -> bool:
        if type(cell.scaled) is not blocks.Channelwise or is_wrapped(cell.scaled):
            return False
        for branch, scale in cell.branches():
            start, count = chain.value, scale.size
            chain.branch_from(start)
            if not (scale.shape == (1, count, 1, 1) and is_float32(cell, scale) and chain.call(branch)):
                return False
            chain.put_scale(scale)
            chain.put(_SKIP, skip=start)
        return True


class Channelwise:
    """Runs `blocks.Channelwise` as a chain of its own, over the channels of one image or of all."""

    @staticmethod
    def plan(cell: Any) -> Plan:
        return _CHANNELWISE

    def construct(self: Any, x: Tensor, scale: Any = None, shift: Any = None) -> Tensor:
        plan, either = self._stepcell_fast_path.plan, shift if scale is None else scale
        found = plan.guard(x, either, either if shift is None else shift)
        if found is False:
            return self._stepcell_fast_path.stock(x, scale, shift)
        kernel, table, planes, zeros, ones = found
        gamma = ones if scale is None else _reshape(scale, planes[1:2])
        beta = zeros if shift is None else _reshape(shift, planes[1:2])
        return _reshape(kernel(_reshape(x, planes), table, (gamma, beta), (zeros, ones))[0], x.shape)


def _as_scale(x: Shape, first: Shape, second: Shape) -> Any:
    if len(x) != 4 or first != second or first not in ((1, x[1], 1, 1), (x[0], x[1], 1, 1)):
        return False
    planes, chain = (x[0] // first[0], first[0] * first[1], x[2], x[3]), ChainBuilder()
    chain.training = True
    chain.put_scale(filled(planes[1], 1))
    plan = chain.plan()
    return plan.kernel, plan.guard.check(planes), planes, *plan.state


_CHANNELWISE = Plan(ShapeGuard(_as_scale))


class Sequence(Layer):
    def extend(self, chain: ChainBuilder, cell: Any) -> bool:
        return chain.call(*cell.cell_list)

    def steps(self, cell: Any, made: list["Subsequence"]) -> tuple[Any, ...]:
        """The cells of `cell_list`, with neighbours that chain as one. `made` keeps those between calls."""
        steps: list[Any] = []
        for chains, group in groupby(cell.cell_list, lambda child: ChainBuilder().call(child)):
            children = list(group)
            if chains and 1 < len(children) < len(cell.cell_list):
                if not any(part.cell_list == children for part in made):
                    made.append(Subsequence(children))
                children = [part for part in made if part.cell_list == children]
            steps += children
        return tuple(steps)

    @staticmethod
    def construct(self: Any, input_data: Any) -> Any:
        plan = self._stepcell_fast_path.plan
        table = plan.guard(input_data)
        if table is not False:
            y, _ = plan.kernel(input_data, table, plan.weights, plan.state)
            return y
        for step in self._stepcell_fast_path.steps:
            input_data = step(input_data)
        return input_data


class Subsequence(nn.Cell):
    """Neighbouring cells of a sequence, which chain. It is no part of the network's tree."""

    construct = Sequence.construct

    def __init__(self, children: list[nn.Cell]) -> None:
        super().__init__(auto_prefix=False)
        self.__dict__.update({"cell_list": children, ATTRIBUTE: FastPath(self, _SEQUENCE)})


_SEQUENCE = Sequence()
_BY_CONSTRUCT = {
    nn.SequentialCell.construct: _SEQUENCE,
    blocks.Shortcut.construct: Residual(),
    blocks.ScaledBranches.construct: ScaledResiduals(),
}
_BY_CLASS = {
    **dict.fromkeys((nn.Conv2d, nn.Conv2dTranspose), Convolution()),
    **dict.fromkeys((nn.ReLU, nn.PReLU, nn.LeakyReLU), Activation()),
    nn.Dense: Dense(),
    nn.BatchNorm2d: BatchNorm(),
    nn.LayerNorm: LayerNorm,
    nn.MaxPool2d: cells.MaxPool,
    nn.PixelShuffle: cells.PixelShuffle,
    blocks.Channelwise: Channelwise,
    Uniform: cells.Uniform,
}


def kind_of(cell: Any) -> Any:
    """A cell's kind on the fast path, or None. A subclass has none, unless it is a container that only holds others."""
    if isinstance(cell, blocks.Fusable):
        return FusableKind if "kernel" in vars(type(cell)) else None
    return _BY_CLASS.get(type(cell)) or _BY_CONSTRUCT.get(getattr(type(cell), "construct", None))


def is_fast(cell: nn.Cell) -> bool:
    """Whether the cell runs a `construct` of the fast path."""
    kind = kind_of(cell)
    return kind is not None and getattr(cell.construct, "__func__", None) is kind.construct
