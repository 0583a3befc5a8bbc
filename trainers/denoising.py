"""Denoising: DnCNN learns to remove Gaussian noise that is added to clean images."""

from functools import cached_property
from pathlib import Path

from mindspore import nn

from stepcell.datasets.clean_images import CleanImages
from stepcell.datasets.denoising import NoisyImages, NoisyPatches, PatchOrder
from stepcell.losses.denoising import DenoisingLoss
from stepcell.metrics.denoising import DenoisingMetric
from stepcell.nets.dncnn import DnCNN
from stepcell.runtime.metric import Metric
from stepcell.runtime.predictor import Predictor
from stepcell.runtime.samples import Sampler, Samples, Split
from stepcell.trainers.base import Trainer
from stepcell.trainers.configs.denoising import DenoisingConfig
from stepcell.trainers.denoising_predictor import DenoisingPredictor
from stepcell.trainers.locate import locate


class DenoisingTrainer(Trainer):
    """Remove Gaussian noise with DnCNN."""

    name = "denoising"
    config: DenoisingConfig

    def build_dataset(self, split: Split) -> Samples:
        config = self.config
        fixed = (config.sigma, config.sigma)
        if split == "val":
            return NoisyImages(self._validation[0], config.channels, fixed)
        sigmas = (0, config.max_sigma) if config.blind else fixed
        return NoisyPatches(self._images().train(), config.channels, sigmas, config.patch, config.stride)

    def build_sampler(self, samples: Samples) -> Sampler:
        return PatchOrder(samples) if isinstance(samples, NoisyPatches) else super().build_sampler(samples)

    def build_network(self) -> nn.Cell:
        channels, net = self.config.channels, self.config.net
        if net.name == "dncnn":
            return DnCNN(channels, net.depth, net.width, net.batch_norm, net.first_bias)
        return locate(net.name, "--net.name")(channels)

    def build_loss(self, network: nn.Cell) -> nn.Cell:
        return DenoisingLoss(network)

    def build_metric(self) -> Metric:
        files, origin = self._validation
        colours = "colour" if self.config.channels == 3 else "grey"
        count = f"{len(files):,} image{'s' * (len(files) != 1)}"
        parts = [colours, f"sigma {self.config.sigma:g}", "no border crop", count, origin]
        return DenoisingMetric(files, ", ".join(filter(None, parts)))

    def build_predictor(self, network: nn.Cell) -> Predictor:
        return DenoisingPredictor(network, self.config)

    @cached_property
    def _validation(self) -> tuple[list[Path], str]:
        return self._images().val()

    def _images(self) -> CleanImages:
        config = self.config
        return CleanImages(
            data=self.data,
            val_data=self.val_data,
            train_split=config.train_split,
            val_split=config.val_split,
            skip_bad=config.skip_bad,
            seed=config.seed,
        )
