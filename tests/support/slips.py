"""A toy task with every kind of hook. The one that the variable SLIP names raises, so unsetting it is the fix."""

import os

import numpy as np
from toy import Loss, Points, Toy

import stepcell
from stepcell.runtime.process.ranks import Ranks

SETTINGS = {"steps": 6, "accumulate": 2, "ema": 0.9, "val_every": 2, "save_every": 100, "count": 16}
SETTINGS |= {"schedule.name": "plateau", "schedule.patience": 1}
now = {"step": 0}


class Slip(Exception):
    pass


def slip(place):
    """SLIP is `place` or `place@rank`. It strikes at step 4, or before any step if `place` ends in `!`."""
    wanted, _, rank = os.environ.get("SLIP", "").partition("@")
    if (wanted, now["step"]) in ((place, 4), (f"{place}!", 0)) and Ranks.current().rank == int(rank or 0):
        raise Slip(place)


class Data(Points):
    def sample(self, index, rng):
        if self.count == 5:
            slip("val sample")
        return super().sample(index, rng)


def stream(config):
    """It is read no sooner than it is needed. Step 5 fails in its second batch."""
    for index in range(200):
        if index % (2 * config.batch_size) == 2 * config.batch_size - 1:
            slip("stream")
        yield Points(config, 200).sample(index, np.random.default_rng(index))


class SlippingLoss(Loss):
    def construct(self, x, y):
        terms = super().construct(x, y)  # This has moved the BatchNorm statistics.
        slip("loss")
        return terms


class Decoder(stepcell.Predictor):
    def decode(self, sample, outputs):
        slip("decode")
        return float(outputs[0][0])

    def draw(self, sample, prediction):
        slip("draw")
        return []


class Worsening(stepcell.Metric):
    """The validation at step 4 is the best, and the others lower the learning rate."""

    main = "score"

    def record(self, index, sample, prediction):
        slip("record")
        return prediction

    def summarise(self, records):
        slip("summarise")
        return stepcell.Scores({"score": 10 * (now["step"] == 4) + float(np.mean(records))})


class Diary(stepcell.Callback):
    """Every call leaves a mark in the checkpoint, before it may fail."""

    def note(self, run, place, *more):
        run.state.setdefault("calls", []).append([place, run.step, *more])
        slip(place)

    def on_start(self, run):
        now["step"] = run.step

    def before_step(self, run):
        self.note(run, "before_step")

    def after_step(self, run):
        now["step"] = run.step
        if run.step == 3:
            run.validate()
        self.note(run, "after_step", run.loss)

    def after_validation(self, run, scores):
        self.note(run, "after_validation", *scores.metrics.values())

    def after_epoch(self, run):
        self.note(run, "after_epoch")


def listener(event):
    if isinstance(event, stepcell.Logged):
        slip("listener")


class Slippery(Toy):
    def __init__(self, config, listeners=(), quiet=False):
        now["step"] = 0
        super().__init__(config, [*listeners, listener], quiet)

    def build_dataset(self, split):
        return Data(self.config, self.config.count if split == "train" else 5)

    def build_loss(self, network):
        return (SlippingLoss if self.config.mode == "pynative" else Loss)(network, "")

    def build_predictor(self, network):
        return Decoder(network)

    def build_metric(self):
        return Worsening()

    def build_callbacks(self):
        return [Diary()]


class Streaming(Slippery):
    def build_dataset(self, split):
        return stream(self.config) if split == "train" else super().build_dataset(split)


class WithoutMetric(Slippery):
    def build_metric(self):
        return None
