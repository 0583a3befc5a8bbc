from .datasets.augmentation import LabelledPicture
from .datasets.imaging.picture import Picture
from .metrics.segmentation import MeanIoU
from .runtime.errors import InputError, Interrupted, RunError, StepcellError
from .runtime.events import Event, Finished, Logged, Notice, Progressed, Result, Saved, Stepped, Validated
from .runtime.metric import Accuracy, Baseline, Breakdown, Metric, Scores
from .runtime.pictures import Matrix, Panel, Plot
from .runtime.predictor import Predictor
from .runtime.randomness import Dropout, Uniform
from .runtime.samples import Sampler, Samples
from .runtime.sources.batching import padded
from .runtime.sources.streams import Stream
from .trainers.base import Objective, Trainer
from .trainers.configs.backbone import BackboneConfig
from .trainers.configs.base import CacheConfig, LossScaleConfig, OptimizerConfig, ScheduleConfig, TrainConfig
from .trainers.configs.layers import resolve
from .trainers.configs.pictures import PictureConfig
from .trainers.configs.recipes import Recipe
from .trainers.denoising.config import DenoisingConfig
from .trainers.denoising.trainer import DenoisingTrainer
from .trainers.detection.config import DetectionConfig
from .trainers.detection.result import Boxes
from .trainers.detection.trainer import DetectionTrainer
from .trainers.editing.config import EditingConfig
from .trainers.editing.trainer import EditingTrainer
from .trainers.engine.callbacks import Callback, Control
from .trainers.face.config import FaceConfig
from .trainers.face.result import Faces
from .trainers.face.trainer import FaceTrainer
from .trainers.loading import load
from .trainers.pose.config import PoseConfig
from .trainers.pose.result import Poses
from .trainers.pose.trainer import PoseTrainer
from .trainers.prediction.items import Item
from .trainers.prediction.predictor import PicturePredictor
from .trainers.prediction.results import Found, Mask
from .trainers.step import TrainStep
from .trainers.vision.backbones import build_backbone, normalised
from .trainers.vision.trainer import PictureTrainer
from .weights.onnx_import.importing import import_onnx

__version__: str
__all__ = [
    "Accuracy",
    "BackboneConfig",
    "Baseline",
    "Boxes",
    "Breakdown",
    "CacheConfig",
    "Callback",
    "Control",
    "DenoisingConfig",
    "DenoisingTrainer",
    "DetectionConfig",
    "DetectionTrainer",
    "Dropout",
    "EditingConfig",
    "EditingTrainer",
    "Event",
    "FaceConfig",
    "FaceTrainer",
    "Faces",
    "Finished",
    "Found",
    "InputError",
    "Interrupted",
    "Item",
    "LabelledPicture",
    "Logged",
    "LossScaleConfig",
    "Mask",
    "Matrix",
    "MeanIoU",
    "Metric",
    "Notice",
    "Objective",
    "OptimizerConfig",
    "Panel",
    "Picture",
    "PictureConfig",
    "PicturePredictor",
    "PictureTrainer",
    "Plot",
    "PoseConfig",
    "PoseTrainer",
    "Poses",
    "Predictor",
    "Progressed",
    "Recipe",
    "Result",
    "RunError",
    "Sampler",
    "Samples",
    "Saved",
    "ScheduleConfig",
    "Scores",
    "StepcellError",
    "Stepped",
    "Stream",
    "TrainConfig",
    "TrainStep",
    "Trainer",
    "Uniform",
    "Validated",
    "build_backbone",
    "import_onnx",
    "load",
    "normalised",
    "padded",
    "resolve",
]
