"""Top-down pose estimation: OmniPose or PoseResNet, for any skeleton."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from mindspore import nn

from stepcell.datasets.labels.annotations import Annotations
from stepcell.datasets.pose.files import PoseSplits, in_order, read_boxes
from stepcell.datasets.pose.framing import Augmentation, Framing
from stepcell.datasets.pose.samples import Poses, TrainingPoses, ValidationPoses
from stepcell.datasets.pose.skeleton import DEFAULT_SOURCE, Skeleton, describe_skeleton
from stepcell.losses.pose import JointMSE
from stepcell.metrics.coco import Objects
from stepcell.metrics.pose import PCK_SHARE, PoseMetric, Ranking
from stepcell.nets.pose.omnipose import OmniPose
from stepcell.nets.pose.pose_resnet import PoseResNet
from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import Sample, Split
from stepcell.runtime.state import Weights
from stepcell.trainers.base import Trainer
from stepcell.trainers.configs.pose import PoseConfig
from stepcell.trainers.pose.predictor import PosePredictor, candidates
from stepcell.trainers.weights.backbones import IMAGENET_MEAN, IMAGENET_STD, backbone_weights, build_backbone

log = logging.getLogger(__name__)


class PoseTrainer(Trainer):
    """Find the joints of people, hands, animals or tools, with OmniPose or PoseResNet."""

    name = "pose"
    config: PoseConfig

    def build_dataset(self, split: Split) -> Poses | list[Sample]:
        config, framing = self.config, self._framing()
        found = self._annotations.train if split == "train" else self._annotations.val
        if split == "train":
            skeleton = self._skeleton(found.joints, found.skeleton)
            if config.augment.flip or config.flip_test:
                log.info("%s", skeleton.flip_note())
            augment = Augmentation(**attrs.asdict(config.augment))
            return TrainingPoses(found, skeleton, framing, augment).checked()
        if not (self.data or self.val_data) and list(found.joints) != self.facts["joints"]:
            # A model away from its data: the figures cannot score it, but `export` needs only an input.
            return [(framing.input(found.pixels(0), framing.crop(found.boxes[0])),)]
        found = in_order(found, self.facts["joints"])
        detected = read_boxes(Path(config.boxes), found, config.box_threshold) if config.boxes else None
        return ValidationPoses(found, self._model_skeleton(), framing, detected).checked()

    def build_network(self) -> nn.Cell:
        net, joints = self.config.net, len(self.facts["joints"])
        if net.name == "poseresnet":
            return PoseResNet(build_backbone(self.config.backbone, net.stages), joints, net.width or 128)
        shape: dict[str, Any] = {"stem_width": net.stem_width, "modules": net.modules, "blocks": net.blocks}
        return OmniPose(joints, net.width or 48, separable=net.separable, **shape)

    def build_loss(self, network: nn.Cell) -> nn.Cell:
        if isinstance(network, OmniPose) and self.config.batch_size < 2:
            raise InputError("--batch_size 1: OmniPose normalises a global mean over the batch. Raise it.")
        return JointMSE(network)

    def initial_weights(self, network: nn.Cell) -> Weights:
        if not isinstance(network, PoseResNet):
            return {}
        return backbone_weights(self.config.backbone, stages=self.config.net.stages)

    def adapt_weights(self, weights: Weights, network: nn.Cell) -> Weights:
        """On a new skeleton, joints of the same name keep their output weights. The others start afresh."""
        joints: list[str] = self.facts["joints"]
        known: list[str] = self.origin.facts.get("joints", joints) if self.origin else joints
        if known == joints:
            return weights
        shared = [name for name in joints if name in known]
        log.info("A new skeleton: %d of its %d joints keep their output weights.", len(shared), len(joints))
        new_rows, old_rows = ([names.index(name) for name in shared] for names in (joints, known))
        adapted = dict(weights)
        for path in ("maps.weight", "maps.bias"):
            fresh = network.state_dict()[path].asnumpy().copy()
            if fresh.shape[1:] == weights[path].shape[1:]:
                fresh[new_rows] = weights[path][old_rows]
            adapted[path] = fresh
        return adapted

    def build_metric(self) -> PoseMetric:
        samples = self.samples("val")
        if not isinstance(samples, ValidationPoses):
            raise InputError("--val_data: give data with the model's joints. The demo figures have others.")
        found, skeleton, framing = samples.annotations, samples.skeleton, samples.framing
        return PoseMetric(
            main="ap" if skeleton.sigma_source != DEFAULT_SOURCE else "pck",
            truth=[_objects(found, found.objects(image)) for image in range(len(found))],
            labelled=candidates(samples.objects, framing),
            keypoints=samples.objects.keypoints,
            detected=None if samples.detected is None else candidates(samples.detected, framing),
            classes=found.classes,
            joints=skeleton.joints,
            mean_pose=np.array(self.facts["mean_pose"]),
            ranking=Ranking(skeleton.sigmas, self.config.joint_threshold, self.config.nms_threshold),
            protocol=self._protocol(samples),
        )

    def build_predictor(self, network: nn.Cell) -> PosePredictor:
        return PosePredictor(network, self.config, self.facts, self._model_skeleton(), self._framing())

    @cached_property
    def _annotations(self) -> PoseSplits:
        return PoseSplits(self.source)

    def _framing(self) -> Framing:
        config = self.config
        return Framing(config.input_size, config.padding, config.sigma, IMAGENET_MEAN, IMAGENET_STD)

    def _model_skeleton(self) -> Skeleton:
        return self._skeleton(self.facts["joints"], self.facts["limbs"])

    def _skeleton(self, joints: Sequence[str], limbs: Sequence[Sequence[int]]) -> Skeleton:
        config = self.config
        return describe_skeleton(
            joints,
            limbs,
            flip_pairs=config.flip_pairs,
            sigmas=config.oks_sigmas,
            upper_joints=config.upper_joints,
        )

    def _protocol(self, samples: ValidationPoses) -> str:
        config, skeleton = self.config, samples.skeleton
        boxes = f"the boxes of {Path(config.boxes).name}" if config.boxes else "true boxes"
        flipped = config.flip_test and skeleton.mirror is not None
        parts = [
            f"{self._annotations.origin}, {len(samples.objects.owners):,} objects",
            "{}x{} crops, {}".format(*config.input_size, "flip test" if flipped else "no flip test"),
            f"PCK at {PCK_SHARE} of the true box's longer side",
            f"AP from {boxes} with {skeleton.sigma_source}",
        ]
        return "; ".join(parts)


def _objects(found: Annotations, rows: slice) -> Objects:
    return Objects(
        found.labels[rows],
        found.boxes[rows],
        crowd=found.crowd[rows],
        areas=found.areas[rows],
        keypoints=found.keypoints[rows],
    )
