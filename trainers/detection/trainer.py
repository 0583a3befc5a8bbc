"""Object detection: Faster R-CNN, plain or in its two-view form, and DETR."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import attrs
import numpy as np
from mindspore import nn

from stepcell.datasets.detection.canvas import Canvas, OwnShapeCanvas, StretchedCanvas, ZooCanvas
from stepcell.datasets.detection.samples import (
    Augmentation,
    DetectionSamples,
    DetectionTrainingSamples,
    TiledValidationSamples,
    usual_aspect,
)
from stepcell.datasets.detection.tiles import training_tiles, windows
from stepcell.datasets.labels.annotations import Annotations
from stepcell.losses.detection import BoxSampler, DetectionLoss
from stepcell.losses.set_prediction import SetLoss, VarifocalSetLoss
from stepcell.losses.two_view import TwoViewLoss
from stepcell.metrics.boxes import BoxAP
from stepcell.metrics.coco import Objects
from stepcell.nets.backbones import IMAGENET_MEAN, IMAGENET_STD
from stepcell.nets.detection.detr import SetDetector
from stepcell.nets.detection.faster_rcnn import FasterRCNN
from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import Facts, Split
from stepcell.runtime.state import Weights
from stepcell.trainers.configs.backbone import BackboneConfig
from stepcell.trainers.configs.base import Settings
from stepcell.trainers.configs.recipes import Recipe
from stepcell.trainers.detection import recipes
from stepcell.trainers.detection.config import DetectionConfig
from stepcell.trainers.detection.data import DetectionSplits
from stepcell.trainers.detection.predictor import DetectionPredictor
from stepcell.trainers.detection.records import pack
from stepcell.trainers.detection.tiled import TiledPredictor
from stepcell.trainers.detection.weights import fitted
from stepcell.trainers.vision.backbones import build_backbone
from stepcell.trainers.vision.networks import build_named, is_backbone
from stepcell.trainers.vision.trainer import PictureTrainer

log = logging.getLogger(__name__)

PHOTOGRAPH = 4 / 3  # the shape at which weights that come without one are exported


class DetectionTrainer(PictureTrainer):
    """Faster R-CNN with a feature pyramid, its two-view form for unseen domains, and DETR."""

    name = "detection"
    config: DetectionConfig

    def choose_recipe(self, given: Settings) -> Recipe:
        return recipes.choose(self._images.train, given, self.ranks)

    def build_dataset(self, split: Split) -> DetectionSamples:
        config = self.config
        if split == "val":
            found = self._images.val
            # The demo's shapes cannot score a model of other classes, but `export` needs only an input.
            if self.data or self.val_data or set(found.classes) & set(self.classes):
                found = self._validation
            return (TiledValidationSamples if config.tile else DetectionSamples)(
                self._packed(found, split), self.canvas
            )
        if config.two_view and self._is_detr:
            raise InputError("--two_view needs Faster R-CNN's RoIs, and DETR has none.")
        found = self._packed(self._images.train, split)
        found = training_tiles(found, config.tile) if config.tile else found
        canvas, augmentation = self._canvas(usual_aspect(found)), Augmentation(**attrs.asdict(config.augment))
        return DetectionTrainingSamples(
            found, canvas, augmentation, config.two_view, self._is_detr, self.build_augmentation()
        )

    def build_network(self) -> nn.Cell:
        net, canvas = self.config.net, self.canvas
        needs: dict[str, Any] = {"classes": len(self.classes), "canvas": (canvas.height, canvas.width)}
        network = build_named(net, backbone=build_backbone(self._backbone), **needs)
        if is_backbone(network):
            return build_named(attrs.evolve(net, name="fasterrcnn", options={}), backbone=network, **needs)
        return network

    def build_loss(self, network: nn.Cell) -> nn.Cell:
        config, targets = self.config, self.config.targets
        if isinstance(network, SetDetector):
            scenes, queries = cast(DetectionSamples, self.samples("train")), network.query_count
            if scenes.slots > queries:
                message = "An image has %d objects, and DETR learns and finds at most %d. Try --tile."
                log.warning(message, scenes.slots, queries)
            if not network.softmax:
                return VarifocalSetLoss(network, scenes.objects_per_sample, targets.class_weight)
            return SetLoss(
                network,
                scenes.objects_per_sample,
                targets.auxiliary,
                targets.class_weight,
                targets.idle_weight,
            )
        if config.net.onnx.graph:
            raise InputError(
                f"--weights {config.weights}: is an export, which has no logits to train on. "
                "Give the model that it was exported from."
            )
        if not isinstance(network, FasterRCNN):
            raise InputError(
                f"--net.name {config.net.name}: is neither a FasterRCNN, a DETR, nor a backbone with `strides` "
                "and `channels`. For another detector, override build_loss."
            )
        loss = DetectionLoss(
            network,
            network.proposals.with_quota(targets.proposals),
            BoxSampler(targets.anchors, 0.5, positive=0.7, negative=0.3, rescue=targets.rescue),
            BoxSampler(targets.rois, targets.positive_rois, positive=0.5, negative=0.5),
            targets.inside_only,
            targets.beta,
        )
        return TwoViewLoss(loss, config.net.pyramid, config.two_view_weight) if config.two_view else loss

    def adapt_weights(self, weights: Weights, network: nn.Cell) -> Weights:
        known = self.origin.facts.get("classes") if self.origin else None
        count = len(weights.get("head.logits.bias", ())) - 1
        if not self.training and known is None and count not in (-1, len(self.classes)):
            other = ", or the other --net.softmax" if self.config.net.onnx.graph else ""
            raise InputError(
                f"--weights {self.config.weights}: has {count} classes, not {len(self.classes)}. "
                f"Give all their names as --classes{other}."
            )
        return fitted(weights, network, known, self.classes)

    def build_metric(self) -> BoxAP:
        found, config = self._validation, self.tuned_config()
        truth = [
            Objects(found.labels[rows], found.boxes[rows], crowd=found.crowd[rows], areas=found.areas[rows])
            for rows in map(found.objects, range(len(found)))
        ]
        fullest = int(np.bincount(found.owners[~found.crowd]).max())
        tiles = max(len(windows(w, h, config.tile)) for w, h in found.sizes.tolist()) if config.tile else 1
        if fullest > tiles * min(config.max_detections, config.net.proposals):
            message = "An image has %d objects: raise --max_detections (%d) and --net.proposals (%d)."
            log.warning(message, fullest, config.max_detections, config.net.proposals)
        return BoxAP(
            truth,
            self.classes,
            tiles * config.max_detections,
            self._images.origin,
            config.draw_score,
            labelled=self._images.val.classes,
            tunes=config.draw_score == attrs.fields(type(config)).draw_score.default,
        )

    def build_predictor(self, network: nn.Cell) -> DetectionPredictor:
        kind = TiledPredictor if self.config.tile else DetectionPredictor
        return kind(network, self.tuned_config(), self.canvas, self.classes, self._model_facts["class_ids"])

    @property
    def classes(self) -> list[str]:
        """The names that go with the weights, without the background."""
        return list(self._model_facts["classes"])

    @property
    def canvas(self) -> Canvas:
        """The network's input."""
        return self._canvas(self._model_facts["aspect"])

    def _canvas(self, aspect: float) -> Canvas:
        config = self.config
        if config.stretch:
            return StretchedCanvas.of(config.image_size, config.aspect or aspect, IMAGENET_MEAN, IMAGENET_STD)
        canvas = (ZooCanvas if config.net.zoo else Canvas).of(
            config.image_size, config.aspect or aspect, IMAGENET_MEAN, IMAGENET_STD
        )
        if config.short_side is None:
            return canvas
        return OwnShapeCanvas.like(canvas, config.short_side, config.image_size, config.net.torchvision)

    @property
    def _model_facts(self) -> Facts:
        """Foreign weights may name no classes, and without `--data` the demo's must not stand in for them."""
        if self.training or not self.config.weights:
            return self.facts
        if self.origin and "classes" in self.origin.facts:
            return {"aspect": 1.0 if self.config.tile else PHOTOGRAPH, **self.facts}
        if self.data:
            return self.samples("train").facts()
        if self.val_data and not self.config.classes:
            found = self._images.val
            return {"classes": found.classes, "class_ids": found.class_ids, "aspect": usual_aspect(found)}
        if not (self.origin or self.config.classes):
            raise InputError(
                f"--weights {self.config.weights}: is no model that stepcell knows. Its architecture is unknown. "
                "Take a model that docs/models.md lists. A detector that was trained here, or is of your own "
                "class, needs its network's settings, and --classes or --data."
            )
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
        from_scratch = backbone.from_scratch and not self.config.weights
        return attrs.evolve(backbone, frozen_norm=False, frozen_stages=0) if from_scratch else backbone

    @property
    def _is_detr(self) -> bool:
        return issubclass(self.config.net.architecture.cell, SetDetector)
