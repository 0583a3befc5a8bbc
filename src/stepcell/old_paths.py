"""Where the modules and names of earlier releases are now. Each is still found under its old path."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

MODULES = {
    "datasets.annotations": "datasets.labels.annotations",
    "datasets.bicubic": "datasets.imaging.bicubic",
    "datasets.box_drawing": "datasets.detection.drawing",
    "datasets.box_lists": "datasets.labels.formats.box_lists",
    "datasets.canvas": "datasets.detection.canvas",
    "datasets.clean_images": "datasets.denoising.clean_images",
    "datasets.coco": "datasets.labels.formats.coco",
    "datasets.coco_tables": "datasets.labels.coco_tables",
    "datasets.degradations": "datasets.editing.degradations",
    "datasets.denoising": "datasets.denoising.samples",
    "datasets.detection": "datasets.detection.samples",
    "datasets.editing": "datasets.editing.samples",
    "datasets.face_demo": "datasets.face.demo",
    "datasets.face_layouts": "datasets.face.layouts",
    "datasets.face_lists": "datasets.face.lists",
    "datasets.face_packs": "datasets.face.packs",
    "datasets.face_records": "datasets.face.records",
    "datasets.face_samples": "datasets.face.samples",
    "datasets.faces": "datasets.face.index",
    "datasets.frequency": "datasets.detection.frequency",
    "datasets.image_outputs": "datasets.imaging.outputs",
    "datasets.images": "datasets.imaging.images",
    "datasets.inspection": "datasets.labels.inspection",
    "datasets.layouts": "datasets.labels.layouts",
    "datasets.pair_layouts": "datasets.paired.layouts",
    "datasets.pair_splits": "datasets.editing.splits",
    "datasets.pairs": "datasets.paired.clips",
    "datasets.photos": "datasets.imaging.photos",
    "datasets.pose": "datasets.pose.samples",
    "datasets.pose_demo": "datasets.pose.demo",
    "datasets.pose_drawing": "datasets.pose.drawing",
    "datasets.pose_files": "datasets.pose.files",
    "datasets.pose_framing": "datasets.pose.framing",
    "datasets.pose_geometry": "datasets.pose.geometry",
    "datasets.pose_skeleton": "datasets.pose.skeleton",
    "datasets.shapes": "datasets.detection.demo",
    "datasets.tiling": "datasets.imaging.tiling",
    "datasets.voc": "datasets.labels.formats.voc",
    "datasets.yolo": "datasets.labels.formats.yolo",
    "nets.basicvsr": "nets.video.basicvsr",
    "nets.boxes": "nets.detection.boxes",
    "nets.discriminator": "nets.restoration.discriminator",
    "nets.dncnn": "nets.restoration.dncnn",
    "nets.domain_heads": "nets.detection.domain_heads",
    "nets.enlarge": "nets.restoration.enlarge",
    "nets.face": "nets.face.resnet",
    "nets.faster_rcnn": "nets.detection.faster_rcnn",
    "nets.fpn": "nets.detection.fpn",
    "nets.fsrcnn": "nets.restoration.fsrcnn",
    "nets.nafnet": "nets.restoration.nafnet",
    "nets.omnipose": "nets.pose.omnipose",
    "nets.pose_resnet": "nets.pose.pose_resnet",
    "nets.resnet": "nets.backbones.resnet",
    "nets.restoration": "nets.restoration.parts",
    "nets.roi_align": "nets.detection.roi_align",
    "nets.rpn": "nets.detection.rpn",
    "nets.rrdb": "nets.restoration.rrdb",
    "nets.spynet": "nets.video.spynet",
    "runtime.archives": "runtime.io.archives",
    "runtime.checkpoints": "runtime.weights.checkpoints",
    "runtime.device": "runtime.process.device",
    "runtime.display": "runtime.reporting.display",
    "runtime.environment": "runtime.process.environment",
    "runtime.export": "runtime.export.formats",
    "runtime.files": "runtime.io.files",
    "runtime.folder": "runtime.io.folder",
    "runtime.launch": "runtime.process.launch",
    "runtime.lines": "runtime.reporting.lines",
    "runtime.matching": "runtime.weights.matching",
    "runtime.mindrecord": "runtime.io.mindrecord",
    "runtime.mirror": "runtime.io.mirror",
    "runtime.model_file": "runtime.weights.model_file",
    "runtime.onnx_cells": "runtime.export.onnx_cells",
    "runtime.onnx_export": "runtime.export.onnx_export",
    "runtime.onnx_functions": "runtime.export.onnx_functions",
    "runtime.profile": "runtime.reporting.profile",
    "runtime.ranks": "runtime.process.ranks",
    "runtime.records": "runtime.reporting.records",
    "runtime.remote": "runtime.io.remote",
    "runtime.signals": "runtime.process.signals",
    "runtime.storage": "runtime.io.storage",
    "runtime.yamlfile": "runtime.io.yamlfile",
    "trainers.assembly": "trainers.engine.assembly",
    "trainers.blackbox": "trainers.diagnostics.blackbox",
    "trainers.checkup": "trainers.diagnostics.check",
    "trainers.compare": "trainers.diagnostics.compare",
    "trainers.configs.trunk": "trainers.configs.backbone",
    "trainers.denoising": "trainers.denoising.trainer",
    "trainers.denoising_predictor": "trainers.denoising.predictor",
    "trainers.detection": "trainers.detection.trainer",
    "trainers.detection_data": "trainers.detection.data",
    "trainers.detection_predictor": "trainers.detection.predictor",
    "trainers.detection_records": "trainers.detection.records",
    "trainers.detection_weights": "trainers.detection.weights",
    "trainers.diagnosis": "trainers.diagnostics.diagnosis",
    "trainers.editing": "trainers.editing.trainer",
    "trainers.editing_networks": "trainers.editing.networks",
    "trainers.editing_predictor": "trainers.editing.predictor",
    "trainers.evaluation": "trainers.engine.validation",
    "trainers.face": "trainers.face.trainer",
    "trainers.face_predictor": "trainers.face.predictor",
    "trainers.locate": "runtime.locate",
    "trainers.loop": "trainers.engine.loop",
    "trainers.monitor": "trainers.engine.monitor",
    "trainers.optimizers": "trainers.engine.optimizers",
    "trainers.pose": "trainers.pose.trainer",
    "trainers.pose_predictor": "trainers.pose.predictor",
    "trainers.pretrained": "trainers.weights.backbones",
    "trainers.resuming": "trainers.engine.resuming",
    "trainers.run": "trainers.engine.run",
    "trainers.schedules": "trainers.engine.schedules",
    "trainers.session": "trainers.engine.session",
    "trainers.weights": "trainers.weights.starting",
}
NAMES = {
    "datasets.detection.drawing": {"sheet_picture": "panel_picture"},
    "datasets.labels.formats.yolo": {"bare_yolo_splits": "datasets.labels.formats.darknet:bare_yolo_splits"},
    "datasets.paired.clips": {
        "by_folder": "datasets.paired.matching:by_folder",
        "match": "datasets.paired.matching:match",
        "words": "datasets.paired.names:words",
    },
    "datasets.paired.layouts": {"find_parts": "datasets.paired.parts:find_parts"},
    "datasets.pose.drawing": {"sheet_picture": "panel_picture"},
    "runtime.pictures": {"save_sheet": "save_grid"},
    "runtime.weights.matching": {"read_foreign": "runtime.weights.foreign:read_foreign"},
    "trainers.configs.backbone": {"TrunkConfig": "BackboneConfig"},
    "trainers.weights.backbones": {
        "build_trunk": "build_backbone",
        "trunk_path": "nets.backbones.resnet:backbone_path",
        "trunk_weights": "backbone_weights",
    },
}
"""By today's module: each name that has left it, and `module:name` or the name that it has there now."""


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder:
    """Imports nothing ahead of its use, so the table costs the command line no time."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        own = name.removeprefix("stepcell.")
        if own == name or not (own in MODULES or own in NAMES):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:
            return ModuleSpec(name, _Alias(name, ""))
        spec.loader = _Forwarding(name, spec.origin)
        return spec


class _Alias(SourceFileLoader):
    """The old path gives the very module that has moved."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[self.name] = _imported(MODULES[self.name.removeprefix("stepcell.")])


class _Forwarding(SourceFileLoader):
    """A module that is still there, perhaps as a package, answers for the names that have left it."""

    def exec_module(self, module: ModuleType) -> None:
        own = self.name.removeprefix("stepcell.")

        def find(name: str) -> Any:
            if name in NAMES.get(own, ()):
                home, _, new = NAMES[own][name].rpartition(":")
                return getattr(_imported(home or own), new)
            if own in MODULES and name == "__all__":
                return [public for public in vars(_imported(MODULES[own])) if public[0] != "_"]
            # `from package import module` asks here before it imports the module.
            if own in MODULES and name[:2] != "__" and not PathFinder.find_spec(name, module.__path__):
                return getattr(_imported(MODULES[own]), name)
            raise AttributeError(f"module {self.name!r} has no attribute {name!r}")

        super().exec_module(module)
        vars(module)["__getattr__"] = find


def _imported(path: str) -> ModuleType:
    return importlib.import_module(f"stepcell.{path}")
