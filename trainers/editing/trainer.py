"""Restoration: super-resolution, deblurring, inpainting, video and interpolation, with or without a discriminator."""

from functools import cached_property

import attrs
from mindspore import Parameter, nn

from stepcell.datasets.editing.samples import ClipSamples, Recipe
from stepcell.datasets.editing.splits import PairSplits
from stepcell.datasets.imaging.depth import bits_in_files
from stepcell.losses.editing import PIXEL_LOSSES, Adversarial, DiscriminatorLoss, Perceptual, RestorationLoss
from stepcell.metrics.restoration import RestorationMetric
from stepcell.nets.backbones import IMAGENET_MEAN, IMAGENET_STD
from stepcell.nets.restoration.discriminator import DISCRIMINATORS
from stepcell.runtime.metric import Metric
from stepcell.runtime.predictor import Predictor
from stepcell.runtime.samples import Facts, Samples, Split
from stepcell.runtime.state import Weights, load_state
from stepcell.trainers.base import Objective
from stepcell.trainers.editing.config import EditingConfig
from stepcell.trainers.editing.jobs import job_of
from stepcell.trainers.editing.networks import make_network
from stepcell.trainers.editing.predictor import EditingPredictor, protocol
from stepcell.trainers.editing.weights import (
    discriminator_weights,
    flow_weights,
    require_same_residual,
    require_same_scale,
)
from stepcell.trainers.engine.optimizers import make_optimizer
from stepcell.trainers.prediction.depth import depth_to_read, least_bits_after_training, least_bits_of
from stepcell.trainers.vision.backbones import build_backbone, pretrained_weights
from stepcell.trainers.vision.trainer import PictureTrainer


class EditingTrainer(PictureTrainer):
    """Image and video restoration: super-resolution, deblurring, inpainting and interpolation."""

    name = "editing"
    config: EditingConfig

    @property
    def facts(self) -> Facts:
        return {**super().facts, "least_bits": self._least_bits()} if self.training else super().facts

    def build_dataset(self, split: Split) -> Samples:
        recipe = attrs.evolve(self._recipe, bit_depth=self.config.bit_depth or self._bits_in(split))
        if split == "train":
            recipe = attrs.evolve(recipe, user_augment=self.build_augmentation())
        return job_of(self.config).samples(self._clips, split, recipe)

    def build_network(self) -> nn.Cell:
        return make_network(self.config)

    def initial_weights(self, network: nn.Cell) -> Weights:
        return flow_weights(self.config.flow_weights, network) if self.config.flow_weights else {}

    def adapt_weights(self, weights: Weights, network: nn.Cell) -> Weights:
        # A subclass's network is its own affair.
        if type(self).build_network is EditingTrainer.build_network:
            if self.origin and self.origin.step and not self.training:
                require_same_scale(self.config, self.origin)
            require_same_residual(weights, network, self.config, self.origin)
        return weights

    def build_loss(self, network: nn.Cell) -> nn.Cell:
        config, weights = self.config, self.config.loss.weights
        terms = {
            name: PIXEL_LOSSES[name]() if name in PIXEL_LOSSES else self._perceptual() for name in weights
        }
        if config.adversarial:
            terms["adversarial"] = Adversarial(self._discriminator())
        return RestorationLoss(network, terms, weights | {"adversarial": config.loss.adversarial})

    def build_optimizer(self, params: list[Parameter], lr: float) -> nn.Optimizer:
        config, settings, own = self.config, self.config.optimizer, self.config.net.architecture
        thaw = own.thaw if config.flow_weights or config.weights else {}
        settings = attrs.evolve(
            settings, rates={**own.rates, **settings.rates}, thaw={**thaw, **settings.thaw}
        )
        return make_optimizer(settings, params, lr, self.total_steps)

    def build_objectives(self, network: nn.Cell, loss: nn.Cell, lr: float) -> list[Objective]:
        if not self.config.adversarial:
            return super().build_objectives(network, loss, lr)
        critic = loss.term("adversarial").discriminator
        return [
            Objective("generator", loss, self.build_optimizer(network.trainable_params(), lr)),
            Objective(
                "discriminator",
                DiscriminatorLoss(network, critic),
                self.build_optimizer(critic.trainable_params(), self.config.discriminator.lr),
            ),
        ]

    def build_metric(self) -> Metric:
        data = f"{self._clips.origin}, {self.samples('val').describe()}"
        baseline, plain = job_of(self.config).plain_answer()
        metric = RestorationMetric(protocol(self.config), baseline, plain, data, self._clips.centre_only)
        metric.picks_best = not (self.config.adversarial or "perceptual" in self.config.loss.weights)
        return metric

    def build_predictor(self, network: nn.Cell) -> Predictor:
        return EditingPredictor(network, self.config, self._least_bits())

    def _bits_in(self, split: Split) -> int | None:
        clips = self._clips.train if split == "train" else self._clips.val
        found = bits_in_files(frame for clip in clips for frame in clip.targets + clip.inputs)
        return found if split == "train" else depth_to_read(found, self._least_bits(), "The validation set")

    def _least_bits(self) -> int | None:
        if not self.training:  # The other jobs keep a picture's brightness, whatever they were trained on.
            return least_bits_of(self.origin, self.config.job in ("restore", "video"))
        samples = self.samples("train")
        if not isinstance(samples, ClipSamples):  # A subclass brought its own.
            return least_bits_after_training(None, False)
        return least_bits_after_training(samples.recipe.bit_depth, any(clip.inputs for clip in samples.clips))

    def _discriminator(self) -> nn.Cell:
        config = self.config
        discriminator = DISCRIMINATORS[config.discriminator.name](config.colours, config.discriminator.width)
        if config.discriminator_weights:
            load_state(discriminator, discriminator_weights(config, discriminator))
        return discriminator

    def _perceptual(self) -> nn.Cell:
        settings, stages = self.config.backbone, self.config.loss.stages
        backbone = build_backbone(attrs.evolve(settings, frozen_stages=5), stages)
        load_state(backbone, pretrained_weights(settings, backbone))
        return Perceptual(backbone, IMAGENET_MEAN, IMAGENET_STD)

    @cached_property
    def _clips(self) -> PairSplits:
        return PairSplits(self.source, job_of(self.config).layout(), self.config.stills)

    @cached_property
    def _recipe(self) -> Recipe:
        return job_of(self.config).recipe()
