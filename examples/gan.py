"""Two objectives: a GAN that learns points on a ring. `python cli.py examples/gan.py:Ring`."""

import attrs
import numpy as np
from mindspore import nn, ops

import stepcell


@attrs.frozen(kw_only=True)
class Config(stepcell.TrainConfig):
    """Turn noise into points on a ring of radius 2."""

    steps: int | None = 1500
    batch_size: int = 128
    lr: float = 2e-3
    optimizer: stepcell.OptimizerConfig = stepcell.OptimizerConfig(beta1=0.5)


def perceptron(inputs, outputs):
    return nn.SequentialCell(
        [nn.Dense(inputs, 64), nn.ReLU(), nn.Dense(64, 64), nn.ReLU(), nn.Dense(64, outputs)]
    )


class Points(stepcell.Samples):
    """Samples draw from `rng`, so every epoch is new and a resumed run sees the same points."""

    def __len__(self):
        return 2048

    def sample(self, index, rng):
        angle = rng.uniform(0, 2 * np.pi)
        point = rng.normal(2, 0.05) * np.array([np.cos(angle), np.sin(angle)])
        return rng.standard_normal(4, np.float32), point.astype(np.float32)


class Game(nn.Cell):
    def __init__(self, generator, critic):
        super().__init__()
        self.generator, self.critic = generator, critic


class Fool(Game):
    def construct(self, noise, real):
        return {"generator": ops.softplus(-self.critic(self.generator(noise))).mean()}


class Catch(Game):
    def construct(self, noise, real):
        fake = ops.stop_gradient(self.generator(noise))
        return {"critic": (ops.softplus(self.critic(fake)) + ops.softplus(-self.critic(real))).mean()}


class OffRing(stepcell.Metric):
    main, higher_is_better = "distance", False

    def record(self, index, sample, prediction):
        return prediction

    def summarise(self, records):
        distance = np.abs(np.linalg.norm(records, axis=1) - 2).mean()
        return stepcell.Scores({"distance": distance}, "mean distance of generated points from the ring")


class Ring(stepcell.Trainer):
    config: Config

    def build_dataset(self, split):
        return Points()

    def build_network(self):
        return perceptron(4, 2)

    def build_loss(self, network):
        return Fool(network, perceptron(2, 1))

    def build_objectives(self, network, loss, lr):
        critic = loss.critic
        return [
            stepcell.Objective("generator", loss, self.build_optimizer(network.trainable_params(), lr)),
            stepcell.Objective(
                "critic", Catch(network, critic), self.build_optimizer(critic.trainable_params(), lr)
            ),
        ]

    def build_metric(self):
        return OffRing()
