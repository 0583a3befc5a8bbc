"""Denoising: a network learns from real pairs, or from clean images to which Gaussian noise is added."""

from functools import cached_property

from mindspore import nn

from stepcell.datasets.denoising.clean_images import CleanImages
from stepcell.datasets.denoising.samples import NoisyImages, NoisyPatches, PatchOrder
from stepcell.losses.denoising import DenoisingLoss
from stepcell.metrics.denoising import DenoisingMetric
from stepcell.nets.architectures import ARCHITECTURES
from stepcell.runtime.locate import locate
from stepcell.runtime.metric import Metric
from stepcell.runtime.predictor import Predictor
from stepcell.runtime.samples import Sampler, Samples, Split
from stepcell.trainers.base import Trainer
from stepcell.trainers.configs.denoising import DenoisingConfig
from stepcell.trainers.denoising.predictor import DenoisingPredictor
from stepcell.trainers.networks import build_named


class DenoisingTrainer(Trainer):
    """Remove real or Gaussian noise, by default with DnCNN."""

    name = "denoising"
    config: DenoisingConfig

    def build_dataset(self, split: Split) -> Samples:
        config = self.config
        if split == "val":
            return self._validation
        sigmas = (0, config.max_sigma) if config.blind else (config.sigma, config.sigma)
        files = self._images.train
        return NoisyPatches(files, config.channels, sigmas, config.patch, config.stride, config.bit_depth)

    def build_sampler(self, samples: Samples) -> Sampler:
        return PatchOrder(samples) if isinstance(samples, NoisyPatches) else super().build_sampler(samples)

    def build_network(self) -> nn.Cell:
        channels, net = self.config.channels, self.config.net
        if net.name in ARCHITECTURES:
            return build_named(net, channels=channels, in_channels=channels, out_channels=channels, scale=1)
        return locate(net.name, "--net.name")(channels, **net.options)

    def build_loss(self, network: nn.Cell) -> nn.Cell:
        return DenoisingLoss(network)

    def build_metric(self) -> Metric:
        files, origin = self._validation.files, self._images.origin
        colours = "colour" if self.config.channels == 3 else "grey"
        count = f"{len(files):,} image{'s' * (len(files) != 1)}"
        parts = [colours, self._validation.noise(), "no border crop", count, origin]
        return DenoisingMetric(files, ", ".join(parts))

    def build_predictor(self, network: nn.Cell) -> Predictor:
        facts = self.facts if self.training or self.origin else {}  # bare tensors know no data
        return DenoisingPredictor(network, self.config, real_noise=facts.get("real_noise", False))

    @cached_property
    def _images(self) -> CleanImages:
        return CleanImages(self.source, self.config.input_dir, self.config.target_dir)

    @cached_property
    def _validation(self) -> NoisyImages:
        config = self.config
        return NoisyImages(self._images.val, config.channels, (config.sigma, config.sigma), config.bit_depth)
