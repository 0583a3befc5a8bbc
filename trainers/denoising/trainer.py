"""Denoising: a network learns from real pairs, from clean images with added noise, or from noisy images alone."""

from functools import cached_property

import numpy as np
from mindspore import nn

from stepcell.datasets.denoising.clean_images import CleanImages, Item, RealPair
from stepcell.datasets.denoising.noise_level import OPPONENTS, plain_noise
from stepcell.datasets.denoising.noisy_only import PROBE, BlindPatches, HeldOutStrips, NoisyShots
from stepcell.datasets.denoising.samples import NoisyImages, NoisyPatches, PatchOrder
from stepcell.datasets.imaging.depth import bits_in_files
from stepcell.datasets.imaging.images import Frame
from stepcell.losses.blind_spot import BlindSpotLoss
from stepcell.losses.denoising import DenoisingLoss
from stepcell.metrics.denoising import DenoisingMetric, NoiseLeft
from stepcell.nets.restoration.unet import UNet
from stepcell.runtime.errors import InputError, counted
from stepcell.runtime.metric import Metric
from stepcell.runtime.predictor import Predictor
from stepcell.runtime.samples import Facts, Sampler, Samples, Split
from stepcell.runtime.state import Weights
from stepcell.trainers.denoising.choosing import ChoosingPredictor
from stepcell.trainers.denoising.config import DenoisingConfig
from stepcell.trainers.denoising.networks import make_network
from stepcell.trainers.denoising.predictor import DenoisingPredictor
from stepcell.trainers.prediction.depth import depth_to_read, least_bits_after_training, least_bits_of
from stepcell.trainers.vision.trainer import PictureTrainer

_TEACHERS_RATE = 4e-3  # The blind-spot network always starts from scratch.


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
        augment = self.build_augmentation()
        if config.data_format == "noisy":
            return BlindPatches(self._shots, config.patch, config.stride, augment)
        files = self._images.train
        bits = config.bit_depth or _bits_in(files)
        self._refuse_noisy([item for item in files if not isinstance(item, RealPair)], bits)
        return NoisyPatches(files, config.channels, sigmas, config.patch, config.stride, bits, augment)

    def build_sampler(self, samples: Samples) -> Sampler:
        return PatchOrder(samples) if isinstance(samples, NoisyPatches) else super().build_sampler(samples)

    def build_network(self) -> nn.Cell:
        return make_network(self.config)

    def adapt_weights(self, weights: Weights, network: nn.Cell) -> Weights:
        if self.training and self.config.data_format == "noisy" and isinstance(network, UNet):
            return {"gain": np.array([self._shots.gain], np.float32), **weights}
        return weights

    def build_loss(self, network: nn.Cell) -> nn.Cell:
        config = self.config
        if config.data_format != "noisy":
            return DenoisingLoss(network)
        loss = BlindSpotLoss(network, config.channels, self._shots.blind_spot, OPPONENTS[self._shots.colours])
        for weight in loss.teacher.get_parameters():
            weight.usual_rate = _TEACHERS_RATE / config.lr
        return loss

    def build_metric(self) -> Metric:
        if isinstance(self._validation, HeldOutStrips):
            protocol = f"squared error over the noise's variance, estimated on {self._validation.describe()}"
            return NoiseLeft(PROBE, DenoisingMetric(self._images.shots[1], ""), protocol)
        files, origin = self._validation.files, self._images.origin
        colours = "colour" if self.config.channels == 3 else "grey"
        count = counted(len(files), "image")
        parts = [colours, self._validation.describe_noise(), "no border crop", count, origin]
        return DenoisingMetric(files, ", ".join(parts))

    def build_predictor(self, network: nn.Cell) -> Predictor:
        facts = self.facts if self.training or self.origin else {}  # bare tensors know no data
        kind = ChoosingPredictor if self.config.choose_model else DenoisingPredictor
        return kind(network, self.config, facts.get("real_noise", False), self._least_bits())

    @cached_property
    def _images(self) -> CleanImages:
        return CleanImages(self.source, self.config.input_dir, self.config.target_dir)

    @cached_property
    def _shots(self) -> NoisyShots:
        config, (frames, pairs) = self.config, self._images.shots
        found = _bits_in([*frames, *pairs])
        bits = found if self.training else depth_to_read(found, self._least_bits(), "The validation set")
        return NoisyShots(frames, config.channels, config.bit_depth or bits, not (self.data or self.val_data))

    @cached_property
    def _validation(self) -> NoisyImages | HeldOutStrips:
        if self.config.data_format == "noisy":
            return HeldOutStrips(self._shots, self._images.shots[1])
        config, files = self.config, self._images.val
        bits = config.bit_depth or depth_to_read(_bits_in(files), self._least_bits(), "The validation set")
        return NoisyImages(files, config.channels, (config.sigma, config.sigma), bits)

    def _refuse_noisy(self, frames: list[Frame], bits: int | None) -> None:
        config = self.config
        if not (self.data and self.training and frames) or config.data_format:
            return
        if sigma := plain_noise(frames, bits):
            raise InputError(
                f"--data {config.data or config.data_url}: its images are noisy, by about sigma {sigma:.0f}, and the "
                "network would learn that as detail. Pass --preset noisy_only; --data_format repeats, for several "
                "shots of each scene; or --data_format clean, if they are clean."
            )

    def _least_bits(self) -> int | None:
        if not self.training:
            return least_bits_of(self.origin, bool(self.origin and self.origin.facts.get("real_noise")))
        samples = self.samples("train")  # A subclass may bring its own.
        bits = samples.bit_depth if isinstance(samples, NoisyPatches) else None
        return least_bits_after_training(bits, bool(samples.facts().get("real_noise")))


def _bits_in(items: list[Item]) -> int | None:
    shots = ((item.clean, item.noisy) if isinstance(item, RealPair) else (item,) for item in items)
    return bits_in_files(frame for frames in shots for frame in frames)
