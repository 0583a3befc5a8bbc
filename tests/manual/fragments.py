"""A page's Python, in a process of its own. Each class or hook that a block defines is put to work in a small task."""

import ast
import inspect
import sys
from collections.abc import Sized
from functools import wraps
from pathlib import Path
from types import ModuleType

import attrs
import numpy as np
from mindspore import Tensor, nn
from rules import STEPS

import stepcell
from stepcell.cli import main
from stepcell.kernels.layers import is_fast
from stepcell.runtime.blocks import Shortcut

page = ModuleType("page")
"""The namespace that the page's blocks share."""


def run_block(source, line, file):
    """`file` has the page's blocks on their own lines. MindSpore's compiler reads cells from there."""
    page.__file__, sys.modules["page"] = file, page
    statements, names = ast.parse(source).body, vars(page)
    defined = [node.name for node in statements if isinstance(node, ast.ClassDef | ast.FunctionDef)]
    if defined:  # A fragment leaves out the imports of the file that it is part of.
        names.update(attrs=attrs, nn=nn, np=np, stepcell=stepcell)
    takes_network = "network" not in names and "accelerate(network" in source
    if takes_network:
        page.network = Segment().build_network()
    before = dict(names)
    exec(compile("\n" * (line - 1) + source, file, "exec"), names)
    for name, value in names.items():
        contents = getattr(value, "boxes", value)
        if value is not before.get(name) and isinstance(contents, Sized):
            assert len(contents), f"`{name}` is empty."
    if takes_network:
        assert is_fast(page.network[0])
        assert np.ptp(page.network(Tensor(_cells(0)[0][None])).asnumpy()) > 0
    for name in defined:
        _exercise(names[name], source)


def _exercise(thing, source):
    keys = [*getattr(thing, "__mro__", ()), thing.__name__]
    scaffold = next((SCAFFOLDS[key] for key in keys if key in SCAFFOLDS), None)
    assert scaffold, f"Nothing puts {thing.__name__} to work. Add a scaffold to SCAFFOLDS in {__file__}."
    scaffold(thing, source)


def _fit(trainer, methods_of=None, **settings):
    """Compiled steps with finite losses, in which every public method of the class `methods_of` is called."""
    uncalled = _watch(methods_of) if methods_of else set()
    config = stepcell.resolve(trainer.config_class(), {"steps": STEPS, "batch_size": 2, **settings})
    result = trainer(config, quiet=True).fit()
    assert result.steps == STEPS and np.isfinite([line["loss"] for line in result.history["train"]]).all()
    assert not uncalled, f"The scaffold in {__file__} never calls {uncalled}."
    return result


def _watch(cls):
    """The names of the methods that have not been called yet."""
    uncalled = {name for name, value in vars(cls).items() if inspect.isfunction(value) and name[0] != "_"}

    def watched(method):
        @wraps(method)
        def call(*arguments):
            uncalled.discard(method.__name__)
            return method(*arguments)

        return call

    for name in uncalled:
        setattr(cls, name, watched(vars(cls)[name]))
    return uncalled


def _cells(seed):
    """An image, and the mask of its bright pixels."""
    image = np.random.default_rng(seed).normal(size=(1, 16, 16)).astype(np.float32)
    return image, np.int32(image[0] > 0)


class Segment(stepcell.Trainer):
    def build_dataset(self, split):
        return [_cells(seed) for seed in range(4)]

    def build_network(self):
        return nn.SequentialCell(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 2, 1))

    def build_loss(self, network):
        return nn.WithLossCell(network, nn.CrossEntropyLoss())


def _task(cls, source):
    Path("task.py").write_text(source)
    task, weights = f"task.py:{cls.__name__}", ["--weights", "own/model.safetensors"]
    assert main([task, "--steps", str(STEPS), "--out", "own"]) == 0
    for verb, flags, file in (
        ("eval", weights, "result.json"),
        ("check", [], "result.json"),
        ("export", weights, "model.mindir"),
    ):
        assert main([task, verb, *flags, "--out", verb]) == 0
        assert Path(verb, file).is_file()


def _config(cls, source):
    class Named(nn.Cell):
        def __init__(self, layers):
            super().__init__()
            self.backbone, self.head = layers[:2], layers[2]

        def construct(self, x):
            return self.head(self.backbone(x))

    class Configured(Segment):
        config: cls

        def build_network(self):
            return Named(super().build_network())

    for preset, settings in cls.PRESETS.items():
        config = stepcell.resolve(cls, {"preset": preset})
        assert {name: getattr(config, name) for name in settings} == settings
        _fit(Configured, preset=preset)


def _metric(cls, source):
    class Scored(Segment):
        def build_metric(self):
            return cls()

    assert np.isfinite(_fit(Scored, cls).best[cls.main])


def _samples(cls, source):
    files = [Path(f"cells{seed}.npz") for seed in range(4)]
    for seed, file in enumerate(files):
        np.savez(file, *_cells(seed))

    class Read(Segment):
        def build_dataset(self, split):
            samples = cls(files)
            assert samples.source(0)  # Training asks for it only on a fault.
            return samples

    _fit(Read, cls)


def _callback(cls, source):
    """All samples are of one class, so the first validation scores 1. A callback that stops must stop there."""

    class Solved(Segment):
        def build_dataset(self, split):
            return [(np.ones(3), 0)] * 4

        def build_network(self):
            return nn.Dense(3, 2, weight_init="zeros")

        def build_metric(self):
            return stepcell.Accuracy()

        def build_callbacks(self):
            return [cls()]

    stops = {"steps": 10 * STEPS, "val_every": STEPS} if "run.stop()" in source else {}
    _fit(Solved, cls, **stops)


def _residual_block(cls, source):
    class Residual(Segment):
        def build_network(self):
            return nn.SequentialCell(nn.Conv2d(1, 8, 3), cls(8), cls(8), nn.Conv2d(8, 2, 1))

    _fit(Residual)


class BoxLoss(nn.Cell):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def construct(self, image, boxes):
        return (self.network(image).mean((1, 2, 3)) - boxes.mean((1, 2))).square().mean()


def _collate(hook, source):
    class Ragged(Segment):
        collate = hook

        def build_dataset(self, split):
            return [{"image": np.ones((1, 40 * n, 50 * n)), "boxes": np.ones((n, 4))} for n in range(1, 5)]

        def build_loss(self, network):
            return BoxLoss(network)

    _fit(Ragged)


SCAFFOLDS = {
    stepcell.Trainer: _task,
    stepcell.TrainConfig: _config,
    stepcell.Metric: _metric,
    stepcell.Samples: _samples,
    stepcell.Callback: _callback,
    Shortcut: _residual_block,
    "collate": _collate,
}
"""By a class's base, or by a class's or a function's name."""
