"""Object detection: Faster R-CNN with a feature pyramid, plain or in its two-view form."""

import logging
from functools import cached_property
from pathlib import Path

import attrs
import numpy as np
from mindspore import nn

from stepcell.datasets.detection.canvas import Canvas
from stepcell.datasets.detection.samples import Augmentation, Scenes, TrainingScenes, usual_aspect
from stepcell.datasets.labels.annotations import Annotations
from stepcell.losses.detection import BoxSampler, DetectionLoss
from stepcell.losses.two_view import TwoViewLoss
from stepcell.metrics.boxes import BoxAP
from stepcell.metrics.coco import Objects
from stepcell.nets.detection.boxes import grid_anchors
from stepcell.nets.detection.faster_rcnn import BoxHead, FasterRCNN
from stepcell.nets.detection.fpn import FeaturePyramid
from stepcell.nets.detection.roi_align import PyramidRoIAlign
from stepcell.nets.detection.rpn import Proposals, RpnHead
from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import Facts, Split
from stepcell.runtime.state import Weights
from stepcell.trainers.base import Trainer
from stepcell.trainers.configs.backbone import BackboneConfig
from stepcell.trainers.configs.detection import DetectionConfig
from stepcell.trainers.detection.data import DetectionSplits
from stepcell.trainers.detection.predictor import DetectionPredictor
from stepcell.trainers.detection.records import pack
from stepcell.trainers.detection.weights import for_classes, from_model_zoo
from stepcell.trainers.weights.backbones import IMAGENET_MEAN, IMAGENET_STD, backbone_weights, build_backbone

log = logging.getLogger(__name__)

STRIDES = (4, 8, 16, 32, 64)


class DetectionTrainer(Trainer):
    """Faster R-CNN with a feature pyramid, and its two-view form for unseen domains."""

    name = "detection"
    config: DetectionConfig

    def build_dataset(self, split: Split) -> Scenes:
        config = self.config
        if split == "val":
            return Scenes(self._packed(self._validation, split), self.canvas)
        found = self._packed(self._images.train, split)
        canvas = self._canvas(usual_aspect(found))
        return TrainingScenes(found, canvas, Augmentation(**attrs.asdict(config.augment)), config.two_view)

    def build_network(self) -> FasterRCNN:
        net, backbone = self.config.net, build_backbone(self._backbone)
        # A box with the side of a level's anchors pools from that level or the one below.
        finest = 7 * net.anchor_scale
        return FasterRCNN(
            backbone,
            FeaturePyramid(backbone.channels, net.pyramid),
            RpnHead(net.pyramid, len(net.anchor_ratios)),
            self._proposals(net.candidates, net.proposals),
            PyramidRoIAlign(self._level_shapes[:-1], STRIDES[:-1], finest, net.bins, net.bin_samples),
            BoxHead(net.bins**2 * net.pyramid, net.head, len(self.classes)),
        )

    def build_loss(self, network: FasterRCNN) -> nn.Cell:
        config, targets = self.config, self.config.targets
        loss = DetectionLoss(
            network,
            self._proposals(targets.proposals, targets.proposals),
            BoxSampler(targets.anchors, 0.5, positive=0.7, negative=0.3, rescue=targets.rescue),
            BoxSampler(targets.rois, targets.positive_rois, positive=0.5, negative=0.5),
            targets.inside_only,
            targets.beta,
        )
        return TwoViewLoss(loss, config.net.pyramid, config.two_view_weight) if config.two_view else loss

    def initial_weights(self, network: nn.Cell) -> Weights:
        return backbone_weights(self._backbone)

    def adapt_weights(self, weights: Weights, network: nn.Cell) -> Weights:
        known = self.origin.facts.get("classes") if self.origin else None
        return for_classes(from_model_zoo(weights), known, self.classes)

    def build_metric(self) -> BoxAP:
        found, config = self._validation, self.config
        truth = [
            Objects(found.labels[rows], found.boxes[rows], crowd=found.crowd[rows], areas=found.areas[rows])
            for rows in map(found.objects, range(len(found)))
        ]
        fullest = int(np.bincount(found.owners[~found.crowd]).max())
        if fullest > min(config.max_detections, config.net.proposals):
            message = "An image has %d objects: raise --max_detections (%d) and --net.proposals (%d)."
            log.warning(message, fullest, config.max_detections, config.net.proposals)
        return BoxAP(truth, self.classes, config.max_detections, self._images.origin)

    def build_predictor(self, network: nn.Cell) -> DetectionPredictor:
        class_ids = self._model_facts["class_ids"]
        return DetectionPredictor(network, self.config, self.canvas, self.classes, class_ids)

    @property
    def classes(self) -> list[str]:
        """The names that go with the weights, without the background."""
        return list(self._model_facts["classes"])

    @property
    def canvas(self) -> Canvas:
        """The network's input."""
        return self._canvas(self._model_facts["aspect"])

    def _canvas(self, aspect: float) -> Canvas:
        return Canvas.of(self.config.image_size, self.config.aspect or aspect, IMAGENET_MEAN, IMAGENET_STD)

    @property
    def _model_facts(self) -> Facts:
        """Foreign weights bring no facts, and without `--data` the demo's must not stand in for them."""
        if self.training or self.origin or self.data or not self.config.weights:
            return self.facts
        if self.val_data and not self.config.classes:
            found = self._images.val
            return {"classes": found.classes, "class_ids": found.class_ids, "aspect": usual_aspect(found)}
        if not (classes := self.config.classes):
            raise InputError(f"--weights {self.config.weights}: names no classes. Give --classes or --data.")
        return {"classes": classes, "class_ids": range(1, len(classes) + 1), "aspect": 1.0}

    @cached_property
    def _images(self) -> DetectionSplits:
        return DetectionSplits(self.source, self.config.classes)

    @cached_property
    def _validation(self) -> Annotations:
        """The validation labels, with the model's classes."""
        given = self._images.val
        found = given.relabel(self.classes)
        for note in set(found.notes()) - set(given.notes()):
            log.warning("%s", note)
        if found.crowd.all():
            raise InputError(
                f"{given.source}: its {len(given)} validation images hold no object of the model's classes "
                f"({', '.join(self.classes[:8])}). Check the class names, or give other --val_data."
            )
        return found

    def _packed(self, found: Annotations, split: Split) -> Annotations:
        folder = self.config.mindrecord_dir
        return pack(found, Path(folder).expanduser(), split, self.ranks.rank) if folder else found

    @property
    def _backbone(self) -> BackboneConfig:
        """Only learnt weights and statistics are worth freezing."""
        backbone = self.config.backbone
        from_scratch = backbone.pretrained.lower() in ("none", "false", "") and not self.config.weights
        return attrs.evolve(backbone, frozen_norm=False, frozen_stages=0) if from_scratch else backbone

    @property
    def _level_shapes(self) -> list[tuple[int, int]]:
        return [(-(-self.canvas.height // stride), -(-self.canvas.width // stride)) for stride in STRIDES]

    def _proposals(self, per_level: int, count: int) -> Proposals:
        net = self.config.net
        anchors = [
            grid_anchors(shape, stride, net.anchor_scale * stride, net.anchor_ratios)
            for shape, stride in zip(self._level_shapes, STRIDES, strict=True)
        ]
        return Proposals(anchors, (self.canvas.height, self.canvas.width), per_level, count)
