"""Restoration: super-resolution, deblurring, inpainting and video, with or without a discriminator."""

from functools import cached_property
from pathlib import Path
from typing import Any

import attrs
from mindspore import Parameter, nn
from numpy.typing import NDArray

from stepcell.datasets.editing.layouts import Layout
from stepcell.datasets.editing.samples import Patches, Recipe, Wholes
from stepcell.datasets.editing.splits import PairSplits
from stepcell.datasets.imaging.images import readable_images, require_images
from stepcell.losses.editing import PIXEL_LOSSES, Adversarial, DiscriminatorLoss, Perceptual, RestorationLoss
from stepcell.metrics.restoration import RestorationMetric
from stepcell.nets.restoration.discriminator import PatchDiscriminator
from stepcell.runtime.errors import InputError
from stepcell.runtime.metric import Metric
from stepcell.runtime.predictor import Predictor
from stepcell.runtime.samples import Samples, Split
from stepcell.runtime.state import load_state
from stepcell.runtime.weights.matching import match_weights, read_foreign
from stepcell.trainers.base import Objective, Trainer
from stepcell.trainers.configs.editing import EditingConfig
from stepcell.trainers.editing.networks import make_network
from stepcell.trainers.editing.predictor import EditingPredictor, plain_answer, protocol
from stepcell.trainers.engine.optimizers import make_optimizer
from stepcell.trainers.weights.backbones import IMAGENET_MEAN, IMAGENET_STD, backbone_weights, build_backbone

FLOW_RATE, FLOW_FROZEN = 0.125, 0.25  # SPyNet's share of the rate, and of the run in which it stays still


class EditingTrainer(Trainer):
    """Image and video restoration: super-resolution, deblurring and inpainting."""

    name = "editing"
    config: EditingConfig

    def build_dataset(self, split: Split) -> Samples:
        if split == "train":
            return Patches(self._clips.train, self._recipe, self.config.patch)
        return Wholes(self._clips.val, self._recipe)

    def build_network(self) -> nn.Cell:
        return make_network(self.config)

    def initial_weights(self, network: nn.Cell) -> dict[str, NDArray[Any]]:
        if (file := self.config.flow_weights) is None:
            return {}
        wanted = {path: value.shape for path, value in network.flow.state_dict().items()}
        match = match_weights(read_foreign(Path(file)), wanted, f"--flow_weights {file}")
        if match.missing:
            raise InputError(
                f"--flow_weights {file}: has nothing for {match.missing[0]} of SPyNet. "
                "Check --net.levels and --net.flow_width."
            )
        return {f"flow.{path}": value for path, value in match.loaded.items()}

    def build_loss(self, network: nn.Cell) -> nn.Cell:
        config, weights = self.config, self.config.loss.weights
        terms = {
            name: PIXEL_LOSSES[name]() if name in PIXEL_LOSSES else self._perceptual() for name in weights
        }
        if config.adversarial:
            terms["adversarial"] = Adversarial(PatchDiscriminator(config.colours, config.discriminator.width))
        return RestorationLoss(network, terms, weights | {"adversarial": config.loss.adversarial})

    def build_optimizer(self, params: list[Parameter], lr: float) -> nn.Optimizer:
        config, settings = self.config, self.config.optimizer
        if config.net.name == "basicvsr":
            thaw = {"flow": FLOW_FROZEN} if config.flow_weights or config.weights else {}
            settings = attrs.evolve(
                settings, rates={"flow": FLOW_RATE} | settings.rates, thaw=thaw | settings.thaw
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
        baseline, plain = plain_answer(self.config)
        return RestorationMetric(protocol(self.config), baseline, plain, data, self._clips.centre_only)

    def build_predictor(self, network: nn.Cell) -> Predictor:
        return EditingPredictor(network, self.config)

    def _perceptual(self) -> nn.Cell:
        settings, stages = self.config.backbone, self.config.loss.stages
        backbone = build_backbone(attrs.evolve(settings, frozen_stages=5), stages)
        load_state(backbone, backbone_weights(settings, "", stages=stages))
        return Perceptual(backbone, IMAGENET_MEAN, IMAGENET_STD)

    @cached_property
    def _clips(self) -> PairSplits:
        config = self.config
        layout = Layout(
            scale=config.zoom,
            video=config.job == "video",
            masks=config.job == "inpaint",
            input_dir=config.input_dir,
            target_dir=config.target_dir,
            skip_bad=config.skip_bad,
        )
        return PairSplits(self.source, layout, config.stills)

    @cached_property
    def _recipe(self) -> Recipe:
        config = self.config
        masks = require_images(Path(config.masks), "--masks") if config.masks else []
        return Recipe(
            scale=config.zoom,
            channels=config.colours,
            frames=config.frames if config.job == "video" else None,
            blur=config.blur,
            inpaint=config.job == "inpaint",
            hole_share=config.hole_share,
            hole_width=config.hole_width,
            masks=tuple(readable_images(masks, config.skip_bad)),
        )
