"""Face recognition: margin-softmax embeddings in two stages, with a classifier split over ranks."""

import logging
from collections.abc import Collection
from functools import cached_property

import attrs
import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.datasets.face.layouts import FaceSplits
from stepcell.datasets.face.samples import Augmentation, Balanced, TrainingFaces, TrialFaces
from stepcell.losses.margin import IdentityLoss, Margin, MarginSoftmax, Shard
from stepcell.metrics.face import Identification, Verification
from stepcell.runtime.errors import InputError
from stepcell.runtime.metric import Metric
from stepcell.runtime.samples import Sampler, Samples, Split
from stepcell.runtime.state import BATCH_NORMS, Weights, cells_of, is_under
from stepcell.trainers.face.config import FaceConfig
from stepcell.trainers.face.detector import cropped, cropped_trial
from stepcell.trainers.face.predictor import FacePredictor
from stepcell.trainers.vision.networks import build_named, require_output
from stepcell.trainers.vision.trainer import PictureTrainer

log = logging.getLogger(__name__)


class FaceTrainer(PictureTrainer):
    name = "face"
    config: FaceConfig

    def build_dataset(self, split: Split) -> Samples:
        return self._training if split == "train" else self._validation

    def build_network(self) -> nn.Cell:
        config = self.config
        network = build_named(
            config.net,
            size=config.input_size,
            embedding=config.embedding,
            stage=config.stage,
            input_std=config.input_std,
        )
        if config.stage == "beta" and not hasattr(network, "backbone_paths"):
            raise InputError(f"--stage beta: is a slim form of the ResNets, which {config.net.name} lacks.")
        if config.net.architecture.is_users:
            shapes = (2, 3, *config.input_size), (2, config.embedding)
            advice = "Return one embedding for each face, and give its length as --net.embedding."
            require_output(network, *shapes, f"--net.name {config.net.name}", advice)
        return network

    def build_loss(self, network: nn.Cell) -> nn.Cell:
        config = self.config
        for _, cell in cells_of(network) if config.frozen_statistics else ():
            if isinstance(cell, BATCH_NORMS):
                cell.use_batch_statistics = False
        classifier = MarginSoftmax(
            self.facts["identities"],
            config.embedding,
            Margin(*config.margin.terms()),
            scale=config.margin.scale,
            shard=Shard(self.ranks.rank, self.ranks.size) if config.model_parallel else None,
            sample_rate=config.sample_rate,
            seed=config.seed,
        )
        return IdentityLoss(network, classifier)

    def build_lr(self, steps_per_epoch: int) -> NDArray[np.float32]:
        return super().build_lr(steps_per_epoch) * (
            self.config.beta_rate if self.config.stage == "beta" else 1
        )

    def build_sampler(self, samples: Samples) -> Sampler:
        each = self.config.per_identity
        return Balanced(self._training.faces.labels, each) if each else super().build_sampler(samples)

    def build_metric(self) -> Metric:
        samples, trial = self._validation, self._validation.trial
        origin = f"{trial.origin}; {'with' if self.config.flip_test else 'no'} flip test"
        pairs, least = (trial.pairs, trial.same, samples.picture, origin), self._published_threshold()
        if not trial.distractors:
            return Verification(*pairs, least_threshold=least)
        distractors = range(len(samples) - trial.distractors, len(samples))
        return Identification(*pairs, distractors, least_threshold=least)

    def build_predictor(self, network: nn.Cell) -> FacePredictor:
        return FacePredictor(
            network, self.config, self.origin.facts.get("threshold") if self.origin else None
        )

    def initial_weights(self, network: nn.Cell) -> Weights:
        if self.config.stage == "beta":
            raise InputError("--stage beta: starts from a base model. Give its file as --weights.")
        return {}

    def adapt_weights(self, weights: Weights, network: nn.Cell) -> Weights:
        """From a base model to the beta stage, only the backbone carries over."""
        if not (self.config.stage == "beta" and self.origin and self.origin.settings.get("stage") == "base"):
            return weights
        parts = network.backbone_paths()
        kept = {name: value for name, value in weights.items() if any(is_under(name, p) for p in parts)}
        dropped = [name for name in weights if name not in kept]
        log.info("Beta stage: kept %s. Dropped %s and the class weights.", _listed(kept), _listed(dropped))
        return kept

    @cached_property
    def _face_splits(self) -> FaceSplits:
        return FaceSplits(self.source)

    @cached_property
    def _training(self) -> TrainingFaces:
        config, faces = self.config, self._face_splits.training()
        faces = cropped(faces, config, "training") if self.data else faces
        if len(faces.names) < 2:
            raise InputError(
                f"{self.data}: faces of {len(faces.names)} identities are found, and it takes two. "
                "If the images are aligned crops, pass --detector null."
            )
        augment = Augmentation(**attrs.asdict(config.augment))
        return TrainingFaces(faces, config.input_size, augment, config.input_std, self.build_augmentation())

    @cached_property
    def _validation(self) -> TrialFaces:
        config, trial = self.config, self._face_splits.trial
        trial = cropped_trial(trial, config) if self.data or self.val_data else trial
        return TrialFaces(trial, config.input_size, config.input_std)

    def _published_threshold(self) -> float:
        """The threshold for a gallery. The most accurate one on balanced pairs would let many more strangers in."""
        if self.origin and not self.origin.trainer:
            return float(self.origin.facts.get("threshold", -1))
        return -1.0


def _listed(names: Collection[str]) -> str:
    """Tensors by the parts that hold them: `stages.2.0.se.gate.0.bias` lies in `stages.*.se`."""
    paths = (name.split(".") for name in names)
    parts = {f"stages.*.{path[3]}" if path[0] == "stages" else path[0] for path in paths}
    return f"{len(names)} tensors ({', '.join(sorted(parts))})"
