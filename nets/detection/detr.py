"""DETR (Carion et al. 2020): a transformer turns a fixed set of queries into objects, without anchors or NMS."""

import mindspore as ms
from mindspore import Tensor, nn, ops
from mindspore.common.initializer import Normal, initializer

from stepcell.nets.architectures import Architecture
from stepcell.nets.attention import layer_norm
from stepcell.nets.blocks import conv
from stepcell.nets.detection.boxes import corners
from stepcell.nets.detection.detr_names import AUTHORS, HUB, TRANSFORMERS_5
from stepcell.nets.detection.transformer import DecoderLayer, EncoderLayer, SinePositions
from stepcell.runtime.errors import InputError


class SetHead(nn.Cell):
    """States (..., width) -> logits (..., classes + 1), "no object" last, and boxes (..., 4).

    A box is its centre and its size, as fractions of the image.
    """

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.norm, self.logits = layer_norm(width), nn.Dense(width, classes + 1)
        self.boxes = nn.SequentialCell(
            nn.Dense(width, width), nn.ReLU(), nn.Dense(width, width), nn.ReLU(), nn.Dense(width, 4)
        )

    def construct(self, states: Tensor) -> tuple[Tensor, Tensor]:
        states = self.norm(states)
        return self.logits(states).astype(ms.float32), ops.sigmoid(self.boxes(states).astype(ms.float32))


class SetDetector(nn.Cell):
    """Images (N, 3, H, W) and their sizes (N, 2) -> boxes (N, Q, classes, 4) and scores (N, Q, classes).

    An image lies in the top left corner of the canvas, and its size there is its width and height. Boxes are
    corners as fractions of the canvas, as Faster R-CNN's are. A subclass has `states`, which gives a tensor for each
    of `depth` layers, and a `head` that works as `SetHead` does. With `softmax`, a query has a score for its best
    class only. Without, each class has a sigmoid, and the last logit means nothing.
    """

    takes_sizes = True

    def __init__(self, classes: int, query_count: int, depth: int, softmax: bool = True) -> None:
        super().__init__()
        self.classes, self.query_count, self.depth, self.softmax = classes, query_count, depth, softmax
        self.best, self.slice = ops.ReduceMax(keep_dims=True), ops.Slice()

    def construct(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        logits, boxes = self.head(self.states(images, sizes)[-1])
        batch, count = logits.shape[:2]
        scores = ops.Softmax(2)(logits) if self.softmax else ops.sigmoid(logits)
        scores = self.slice(scores, (0, 0, 0), (batch, count, self.classes))
        if self.softmax:
            scores = scores * (scores >= self.best(scores, 2)).astype(ms.float32)
        boxes = corners(boxes) * shares_of(images, sizes)
        return ops.tile(boxes.reshape(batch, count, 1, 4), (1, 1, self.classes, 1)), scores


def shares_of(images: Tensor, sizes: Tensor) -> Tensor:
    """(N, 1, 4): the shares of the canvas's width and height that each image takes, twice over."""
    widths, heights = ops.Split(1, 2)(sizes.astype(ms.float32))
    shares = (widths / images.shape[3], heights / images.shape[2])
    return ops.concat(shares + shares, 1).reshape(-1, 1, 4)


class DETR(SetDetector):
    """A transformer on a backbone's last stage.

    Args:
        backbone: Images -> stages, with their `channels`. The last stage is used.
        classes: Kinds of object.
        width: Channels of the transformer.
        heads: Attention heads, by default 8.
        hidden: Units in each feed-forward block.
        encoders: Encoder layers.
        decoders: Decoder layers.
        queries: The most objects in an image.
        dropout: The share of each block's output that is dropped in training.
        temperature: The longest wavelength of the position code, in image sides.
    """

    def __init__(
        self,
        backbone: nn.Cell,
        classes: int,
        width: int = 256,
        heads: int | None = None,
        hidden: int = 2048,
        encoders: int = 6,
        decoders: int = 6,
        queries: int = 100,
        dropout: float = 0.1,
        temperature: float = 10_000.0,
    ) -> None:
        super().__init__(classes, queries, decoders)
        self.heads_assumed, heads = heads is None, heads or 8
        if width % heads or width % 4:
            raise InputError(f"DETR's width, {width}, must be a multiple of 4 and of its {heads} heads.")
        self.backbone = backbone
        self.project = conv(backbone.channels[-1], width, 1, bias=True)
        self.positions = SinePositions(width, temperature)
        self.encoder = nn.CellList([EncoderLayer(width, heads, hidden, dropout) for _ in range(encoders)])
        self.decoder = nn.CellList([DecoderLayer(width, heads, hidden, dropout) for _ in range(decoders)])
        first = self.decoder[0].attention  # It mixes states that are all 0, so these have no effect.
        for parameter in (*first.query.get_parameters(), *first.key.get_parameters(), first.value.weight):
            parameter.requires_grad = False
        self.queries = ms.Parameter(initializer(Normal(1.0), (queries, width)), name="queries")
        self.head = SetHead(width, classes)

    def states(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, ...]:
        """The queries' states (N, Q, width) after each decoder layer."""
        memory, positions, bias = self.encoded(images, sizes)
        batch, _, width = memory.shape
        keys, queries = memory + positions, ops.tile(self.queries.reshape(1, -1, width), (batch, 1, 1))
        x = ops.zeros(queries.shape, ms.float32)
        states: tuple[Tensor, ...] = ()
        for layer in self.decoder:
            x = layer(x, queries, keys, memory, bias)
            states += (x,)
        return states

    def encoded(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The encoder's tokens (N, L, width), their position codes, and the bias that hides the padding."""
        features = self.project(self.backbone(images)[-1])
        batch, width = features.shape[:2]
        positions, bias = self.positions(sizes, images.shape[2:], features.shape[2:])
        memory = features.reshape(batch, width, -1).transpose(0, 2, 1)
        for layer in self.encoder:
            memory = layer(memory, positions, bias)
        return memory, positions, bias


ARCHITECTURE = Architecture(
    cell=DETR,
    preset="detr",
    published=[HUB, AUTHORS, TRANSFORMERS_5],
    fine_tuning={  # over the preset `detr`
        "steps": 800,
        "batch_size": 2,
        "lr": 1e-4,
        "optimizer.rates": {"backbone": 0.1, "head.logits": 10.0},  # rows for new classes have far to go
        "schedule.name": "cosine",
        "schedule.warmup": 0.05,
        "augment.shrink": 0.3,
        "augment.max_shrink": 1.3,
        "short_side": 480,  # the smallest that it was trained at
    },
)
