"""Denoising: a network learns from real pairs, or from clean images to which Gaussian noise is added."""

from functools import cached_property

from mindspore import nn

from stepcell.datasets.denoising.clean_images import CleanImages, Item, RealPair
from stepcell.datasets.denoising.samples import NoisyImages, NoisyPatches, PatchOrder
from stepcell.datasets.imaging.depth import bits_in_files
from stepcell.losses.denoising import DenoisingLoss
from stepcell.metrics.denoising import DenoisingMetric
from stepcell.runtime.errors import counted
from stepcell.runtime.metric import Metric
from stepcell.runtime.predictor import Predictor
from stepcell.runtime.samples import Facts, Sampler, Samples, Split
from stepcell.trainers.denoising.config import DenoisingConfig
from stepcell.trainers.denoising.networks import make_network
from stepcell.trainers.denoising.predictor import DenoisingPredictor
from stepcell.trainers.prediction.depth import depth_to_read, least_bits_after_training, least_bits_of
from stepcell.trainers.vision.trainer import PictureTrainer


class DenoisingTrainer(PictureTrainer):
    """Remove real or Gaussian noise, by default with DnCNN."""

    name = "denoising"
    config: DenoisingConfig

    @property
    def facts(self) -> Facts:
        return {**super().facts, "least_bits": self._least_bits()} if self.training else super().facts

    def build_dataset(self, split: Split) -> Samples:
        config = self.config
        if split == "val":
            return self._validation
        sigmas = (0, config.max_sigma) if config.blind else (config.sigma, config.sigma)
        files = self._images.train
        bits = config.bit_depth or _bits_in(files)
        augment = self.build_augmentation()
        return NoisyPatches(files, config.channels, sigmas, config.patch, config.stride, bits, augment)

    def build_sampler(self, samples: Samples) -> Sampler:
        return PatchOrder(samples) if isinstance(samples, NoisyPatches) else super().build_sampler(samples)

    def build_network(self) -> nn.Cell:
        return make_network(self.config)

    def build_loss(self, network: nn.Cell) -> nn.Cell:
        return DenoisingLoss(network)

    def build_metric(self) -> Metric:
        files, origin = self._validation.files, self._images.origin
        colours = "colour" if self.config.channels == 3 else "grey"
        count = counted(len(files), "image")
        parts = [colours, self._validation.describe_noise(), "no border crop", count, origin]
        return DenoisingMetric(files, ", ".join(parts))

    def build_predictor(self, network: nn.Cell) -> Predictor:
        facts = self.facts if self.training or self.origin else {}  # bare tensors know no data
        return DenoisingPredictor(network, self.config, facts.get("real_noise", False), self._least_bits())

    @cached_property
    def _images(self) -> CleanImages:
        return CleanImages(self.source, self.config.input_dir, self.config.target_dir)

    @cached_property
    def _validation(self) -> NoisyImages:
        config, files = self.config, self._images.val
        bits = config.bit_depth or depth_to_read(_bits_in(files), self._least_bits(), "The validation set")
        return NoisyImages(files, config.channels, (config.sigma, config.sigma), bits)

    def _least_bits(self) -> int | None:
        if not self.training:
            return least_bits_of(self.origin, bool(self.origin and self.origin.facts.get("real_noise")))
        samples = self.samples("train")  # A subclass may bring its own.
        bits = samples.bit_depth if isinstance(samples, NoisyPatches) else None
        return least_bits_after_training(bits, bool(samples.facts().get("real_noise")))


def _bits_in(items: list[Item]) -> int | None:
    shots = ((item.clean, item.noisy) if isinstance(item, RealPair) else (item,) for item in items)
    return bits_in_files(frame for frames in shots for frame in frames)
