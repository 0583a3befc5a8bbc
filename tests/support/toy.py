"""A task small enough to train in a moment, with faults to order."""

import time
import zlib

import attrs
import mindspore as ms
import numpy as np
import safetensors.numpy
from mindspore import nn, ops

import stepcell
from stepcell.runtime.state import state_of


@attrs.frozen(kw_only=True)
class ToyConfig(stepcell.TrainConfig):
    width: int = 8
    norm: bool = True
    dropout: float = 0.25
    count: int = 22
    spoilt: int | None = None  # the sample that holds a NaN
    fault: str = ""
    pause: float = 0.0  # seconds for each sample

    steps: int | None = 8
    batch_size: int = 4
    lr: float = 0.05
    log_every: int = 1


@attrs.frozen
class Points(stepcell.Samples):
    config: ToyConfig
    count: int

    def __len__(self):
        return self.count

    def source(self, index):
        return f"[red]point {index}.npy"

    def sample(self, index, rng):
        time.sleep(self.config.pause)
        x = np.random.default_rng(index).standard_normal(3) + 0.1 * rng.standard_normal(3)
        y = np.tanh([x[0] - x[1]])
        return x * np.nan if index == self.config.spoilt and self.count > 5 else x, y


class Loss(nn.Cell):
    def __init__(self, network, fault):
        super().__init__()
        self.network, self.fault = network, fault
        self.unused = nn.Dense(1, 1) if fault == "unused" else None

    def construct(self, x, y):
        out = self.network(x)
        terms = {"fit": ((out - y) ** 2).mean(), "size": 0.01 * (out**2).mean()}
        if self.fault == "term":
            terms["log"] = ops.log(-1 - out**2).mean()
        if self.fault == "gradient":
            terms["root"] = ops.sqrt(out - ops.stop_gradient(out)).mean()
        if self.fault == "vector":
            terms["fit"] = (out - y) ** 2
        return terms


class Toy(stepcell.Trainer):
    config: ToyConfig

    def build_dataset(self, split):
        return Points(self.config, self.config.count if split == "train" else 5)

    def build_network(self):
        width = self.config.width
        norm = [nn.BatchNorm1d(width)] * self.config.norm
        layers = [nn.Dense(3, width, has_bias=False), *norm, nn.Tanh(), stepcell.Dropout(self.config.dropout)]
        return nn.SequentialCell([*layers, nn.Dense(width, 1)])

    def build_loss(self, network):
        return Loss(network, self.config.fault)


class FailsOnRankOne(Toy):
    def build_sampler(self, samples):
        if self.ranks.rank == 1:
            raise ZeroDivisionError("only rank one")
        return super().build_sampler(samples)


class HangsInSecondStep(Toy):
    def build_callbacks(self):
        class Hanging(stepcell.Callback):
            def before_step(self, run):
                if run.step == 1:
                    print("step 2/ never ends", flush=True)
                    time.sleep(3600)

        return [Hanging()]


class SecondStepOverflows(Loss):
    def __init__(self, network, spoilt):
        super().__init__(network, "")
        self.factors = ms.Tensor([1, np.inf if spoilt else 1, 1], ms.float32)
        self.call = ms.Parameter(ms.Tensor(-1), requires_grad=False)

    def construct(self, x, y):
        call = (self.call + 1) % 3
        ops.assign(self.call, call)
        return {"fit": ((self.network(x * self.factors[call]) - y) ** 2).mean()}


class OverflowsOnRankOne(Toy):
    """At each validation, reports a digest of each rank's weights, statistics and moments."""

    def build_loss(self, network):
        return SecondStepOverflows(network, self.ranks.rank == 1)

    def build_objectives(self, network, loss, lr):
        [objective] = super().build_objectives(network, loss, lr)
        self.watched = [*state_of(network).values(), *objective.optimizer.moment1]
        return [objective]

    def build_metric(self):
        watched = self.watched

        class Digests(stepcell.Metric):
            main = "first"

            def record(self, index, sample, prediction):
                return zlib.crc32(b"".join(tensor.asnumpy().tobytes() for tensor in watched))

            def summarise(self, records):
                return stepcell.Scores({"first": records[0], "last": records[-1], "count": len(records)})

        return Digests()


def fit(out, *listeners, trainer=Toy, **settings):
    """Train in this process, uncompiled unless asked; return the result and the events."""
    events = []
    config = stepcell.resolve(trainer.config_class(), {"out": str(out), "mode": "pynative", **settings})
    return trainer(config, [events.append, *listeners], quiet=True).fit(), events


def notices(events):
    return "\n".join(event.text for event in events if isinstance(event, stepcell.Notice))


def weights(run):
    return safetensors.numpy.load_file(run / "model.safetensors")


def variant(**hooks):
    return type("Variant", (Toy,), {"__module__": __name__, **hooks})


def run(verb, trainer=Toy, listeners=(), **settings):
    config = stepcell.resolve(ToyConfig, settings, verb)
    return getattr(trainer(config, listeners, quiet=True), {"eval": "evaluate"}.get(verb, verb))()


def without_curves(monkeypatch):
    """Drawing them takes longer than a toy run."""
    monkeypatch.setattr("stepcell.runtime.reporting.records.draw_curves", lambda folder: folder)
