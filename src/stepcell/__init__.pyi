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
from .trainers.configs.base import LossScaleConfig, OptimizerConfig, ScheduleConfig, TrainConfig
from .trainers.configs.denoising import DenoisingConfig
from .trainers.configs.detection import DetectionConfig
from .trainers.configs.editing import EditingConfig
from .trainers.configs.face import FaceConfig
from .trainers.configs.layers import resolve
from .trainers.configs.pose import PoseConfig
from .trainers.control.callbacks import Callback, Control
from .trainers.denoising.trainer import DenoisingTrainer
from .trainers.detection.result import Boxes
from .trainers.detection.trainer import DetectionTrainer
from .trainers.editing.trainer import EditingTrainer
from .trainers.face.result import Faces
from .trainers.face.trainer import FaceTrainer
from .trainers.loading import load
from .trainers.pose.result import Poses
from .trainers.pose.trainer import PoseTrainer
from .trainers.step import TrainStep

__version__: str
__all__ = [
    "Accuracy",
    "Baseline",
    "Boxes",
    "Breakdown",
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
    "InputError",
    "Interrupted",
    "Logged",
    "LossScaleConfig",
    "Matrix",
    "Metric",
    "Notice",
    "Objective",
    "OptimizerConfig",
    "Panel",
    "Plot",
    "PoseConfig",
    "PoseTrainer",
    "Poses",
    "Predictor",
    "Progressed",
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
    "load",
    "padded",
    "resolve",
]
