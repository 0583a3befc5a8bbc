"""Top-down pose estimation: a light head on DINOv2, Simple Baselines, HRNet or OmniPose, for any skeleton."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import attrs
import numpy as np
from mindspore import nn

from stepcell.datasets.labels.annotations import Annotations
from stepcell.datasets.pose.files import PoseSplits, in_joint_order, read_boxes
from stepcell.datasets.pose.framing import Augmentation, Framing
from stepcell.datasets.pose.samples import PoseSamples, TrainingPoses, ValidationPoses, with_joints
from stepcell.datasets.pose.skeleton import DEFAULT_SOURCE, Skeleton, describe_skeleton
from stepcell.losses.pose import JointCrossEntropy, JointMSE
from stepcell.metrics.coco import Objects
from stepcell.metrics.pose import PCK_SHARE, PoseMetric, Ranking
from stepcell.nets.backbones import IMAGENET_MEAN, IMAGENET_STD
from stepcell.nets.pose.light_head import LightHead
from stepcell.runtime.errors import InputError
from stepcell.runtime.redaction import redact
from stepcell.runtime.samples import Facts, Sample, Split
from stepcell.runtime.state import Weights
from stepcell.runtime.turns import turn
from stepcell.trainers.configs.base import Settings
from stepcell.trainers.configs.recipes import Recipe
from stepcell.trainers.pipelines.objects import ObjectFinder, open_finder
from stepcell.trainers.pose import recipes
from stepcell.trainers.pose.config import PoseConfig
from stepcell.trainers.pose.networks import make_network, with_new_joints
from stepcell.trainers.pose.predictor import PosePredictor, candidates
from stepcell.trainers.vision.trainer import PictureTrainer

log = logging.getLogger(__name__)


class PoseTrainer(PictureTrainer):
    """Find the joints of people, hands, animals or tools, with a heat-map network."""

    name = "pose"
    config: PoseConfig

    def choose_recipe(self, given: Settings) -> Recipe:
        return recipes.choose(with_joints(self._annotations.train), given)

    def build_dataset(self, split: Split) -> PoseSamples | list[Sample]:
        config, framing = self.config, self._framing()
        found = self._annotations.train if split == "train" else self._annotations.val
        if split == "train":
            skeleton = self._skeleton(found.joints, found.skeleton, found.mirror)
            if config.augment.flip:
                _say_flips(skeleton)
            augment = Augmentation(**attrs.asdict(config.augment))
            return TrainingPoses(found, skeleton, framing, augment, self.build_augmentation()).checked()
        if not (self.data or self.val_data) and list(found.joints) != self.facts["joints"]:
            # A model away from its data: the figures cannot score it, but `export` needs only an input.
            return [(framing.input(found.pixels(0), framing.crop(found.boxes[0])),)]
        found = in_joint_order(found, self.facts["joints"])
        return ValidationPoses(found, self._model_skeleton(), framing, self._detected(found)).checked()

    def build_network(self) -> nn.Cell:
        return make_network(self.config, len(self.facts["joints"]))

    def build_loss(self, network: nn.Cell) -> nn.Cell:
        if self.config.batch_size < (least := self.config.net.architecture.smallest_batch):
            raise InputError(
                f"--batch_size {self.config.batch_size}: {type(network).__name__} normalises over the batch, "
                f"and needs {least} or more. Raise it."
            )
        return JointCrossEntropy(network) if isinstance(network, LightHead) else JointMSE(network)

    def initial_weights(self, network: nn.Cell) -> Weights:
        weights, backbone = dict(super().initial_weights(network)), self.config.backbone
        if not (weights or backbone.from_scratch or backbone.pretrained.lower() == "imagenet"):
            raise InputError(
                f"--backbone.pretrained: {self.config.net.name} has no backbone. Start it from --weights."
            )
        return weights

    def adapt_weights(self, weights: Weights, network: nn.Cell) -> Weights:
        """On a new skeleton, joints of the same name keep their output weights. The others start afresh."""
        known: Facts = self.origin.facts if self.origin else {}
        if known.get("guessed"):
            crops = "{}x{} {} crops".format(*self.config.input_size, "BGR" if self.config.bgr else "RGB")
            log.info("The file names no skeleton or input size: taking %s, and %s.", known["guessed"], crops)
        joints: list[str] = self.facts["joints"]
        return with_new_joints(weights, network, known.get("joints", joints), joints)

    def build_metric(self) -> PoseMetric:
        samples = self.samples("val")
        if not isinstance(samples, ValidationPoses):
            raise InputError("--val_data: give data with the model's joints. The demo figures have others.")
        found, skeleton, framing = samples.annotations, samples.skeleton, samples.framing
        usual = attrs.fields(type(self.config)).joint_threshold.default
        return PoseMetric(
            main="ap" if skeleton.sigma_source != DEFAULT_SOURCE else "pck",
            truth=[_objects(found, found.objects(image)) for image in range(len(found))],
            labelled=candidates(samples.objects, framing),
            keypoints=samples.objects.keypoints,
            detected=None if samples.detected is None else candidates(samples.detected, framing),
            classes=found.classes,
            joints=skeleton.joints,
            mean_pose=np.array(self.facts.get("mean_pose") or samples.facts()["mean_pose"]),
            ranking=Ranking(skeleton.sigmas, self.tuned_config().joint_threshold, self.config.nms_threshold),
            protocol=self._protocol(samples),
            tunes=self.training and self.config.joint_threshold == usual,
        )

    def build_predictor(self, network: nn.Cell) -> PosePredictor:
        skeleton = self._model_skeleton()
        if self.config.flip_test:
            _say_flips(skeleton)
        return PosePredictor(
            network, self.tuned_config(), self.facts, skeleton, self._framing(), self._finder
        )

    @property
    def _finder(self) -> ObjectFinder | None:
        with turn():  # It must come before the lock of `cached_property`, as it does in `stepcell.load`.
            return self._opened_finder

    @cached_property
    def _opened_finder(self) -> ObjectFinder | None:
        config = self.config
        if not config.detector:
            return None
        return open_finder(config.detector, config, self.facts["classes"], config.detector_classes)

    def _detected(self, images: Annotations) -> Annotations | None:
        """The boxes that AP is measured on, in place of the true ones. As COCO's protocol does, it takes all."""
        config = self.config
        if self._finder:
            return self._finder.annotate(images, config.box_threshold, self.ranks)
        return read_boxes(Path(config.boxes), images, config.box_threshold) if config.boxes else None

    @cached_property
    def _annotations(self) -> PoseSplits:
        return PoseSplits(self.source)

    def _framing(self) -> Framing:
        config = self.config
        colours = IMAGENET_MEAN, IMAGENET_STD, config.bgr
        chances = issubclass(config.net.architecture.cell, LightHead) or bool(
            config.net.options.get("chances")
        )
        classic = config.convention == "classic"
        return Framing(
            config.input_size, config.padding, config.sigma, *colours, classic, chances, config.flip_shift
        )

    def _model_skeleton(self) -> Skeleton:
        return self._skeleton(self.facts["joints"], self.facts["limbs"], self.facts.get("flip_idx"))

    def _skeleton(
        self, joints: Sequence[str], limbs: Sequence[Sequence[int]], mirror: Sequence[int] | None
    ) -> Skeleton:
        config = self.config
        return describe_skeleton(
            joints,
            limbs,
            flip_pairs=config.flip_pairs,
            sigmas=config.oks_sigmas,
            upper_joints=config.upper_joints,
            mirror=mirror,
        )

    def _protocol(self, samples: ValidationPoses) -> str:
        config, skeleton = self.config, samples.skeleton
        source = config.detector or config.boxes
        boxes = f"the boxes of {Path(redact(source)).name}" if source else "true boxes"
        flipped = config.flip_test and skeleton.mirror is not None
        parts = [
            f"{self._annotations.origin}, {len(samples.objects.owners):,} objects",
            "{}x{} crops, {}".format(*config.input_size, "flip test" if flipped else "no flip test"),
            f"PCK at {PCK_SHARE} of the true box's longer side",
            f"AP from {boxes} with {skeleton.sigma_source}",
        ]
        return "; ".join(parts)


def _say_flips(skeleton: Skeleton) -> None:
    log.log(logging.WARNING if skeleton.why_no_mirror else logging.INFO, "%s", skeleton.flip_note())


def _objects(found: Annotations, rows: slice) -> Objects:
    return Objects(
        found.labels[rows],
        found.boxes[rows],
        crowd=found.crowd[rows],
        areas=found.areas[rows],
        keypoints=found.keypoints[rows],
    )
