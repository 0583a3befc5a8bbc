"""Poses from a heat-map network: the flip test, decoding, and the files that `predict` writes."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.datasets.imaging.images import image_size
from stepcell.datasets.labels.annotations import Annotations, collect
from stepcell.datasets.pose.drawing import panel_picture
from stepcell.datasets.pose.files import read_boxes
from stepcell.datasets.pose.framing import Framing
from stepcell.datasets.pose.geometry import STRIDE, Floats
from stepcell.datasets.pose.skeleton import Skeleton
from stepcell.metrics.pose import Candidates, Ranking
from stepcell.runtime.errors import InputError
from stepcell.runtime.io.written import OutputFolder
from stepcell.runtime.pictures import FigureRow, Panel
from stepcell.runtime.predictor import Outputs
from stepcell.runtime.samples import Facts, Sample
from stepcell.trainers.pipelines.objects import ObjectFinder
from stepcell.trainers.pose.config import PoseConfig
from stepcell.trainers.pose.result import Poses
from stepcell.trainers.prediction.items import Done, Input, Item
from stepcell.trainers.prediction.predictor import PicturePredictor
from stepcell.trainers.prediction.prelabels import Labelling
from stepcell.trainers.prediction.results import Found, write_records

log = logging.getLogger(__name__)

FLAGS = ("input_size", "padding", "sigma", "bgr", "convention", "flip_shift", "flip_pairs", "oks_sigmas")
"""What an exported state dict cannot tell of itself."""
SURE_BOX = 0.5
"""The score above which a box of `--boxes` is drawn and labelled. COCO's results list far weaker ones."""


def candidates(objects: Annotations, framing: Framing) -> Candidates:
    """Boxes as the metric takes them."""
    areas = np.array([framing.crop(box).area(framing.size) for box in objects.boxes])
    return Candidates(objects.owners, objects.labels, objects.boxes, objects.scores, areas)


class PosePredictor(PicturePredictor[Candidates]):
    """A sample is a crop and its box. A prediction is (K, 3): x and y in the image, and confidence.

    A picture may be `given` the `Candidates` in it. Otherwise the `finder` looks for them, and without
    one the picture is one object.
    """

    config: PoseConfig
    returns = Poses
    reports = ("keypoints.json",)
    side_inputs = ("boxes", "detector")

    def __init__(
        self,
        network: nn.Cell,
        config: PoseConfig,
        facts: Facts,
        skeleton: Skeleton,
        framing: Framing,
        finder: ObjectFinder | None = None,
    ) -> None:
        super().__init__(network, config, facts)
        self.skeleton, self.framing = skeleton, framing
        self.finder = finder
        self.flip_test = config.flip_test and skeleton.mirror is not None
        self.ranking = Ranking(skeleton.sigmas, config.joint_threshold, config.nms_threshold)

    def prepare(self, image: NDArray[np.uint8], box: Floats | None = None) -> Sample:
        """An (H, W, 3) RGB image, and the object's box (x1, y1, x2, y2) if it does not fill the image."""
        box = self._whole(*image.shape[:2]) if box is None else np.asarray(box, np.float64)
        return self.framing.input(image, self.framing.crop(box)), box

    def run(self, *batch: NDArray[Any]) -> Outputs:
        [maps] = self.forward(batch[0])
        return (self._averaged(maps, self.forward(batch[0][..., ::-1])[0]) if self.flip_test else maps,)

    def decode(self, sample: Sample, outputs: Outputs) -> Floats:
        return self.framing.keypoints(outputs[0], self.framing.crop(sample[1]))

    def ideal(self, sample: Sample) -> Outputs | None:
        if self.config.boxes or self.finder:  # a detector's boxes have no labels to make targets of
            return None
        _, box, keypoints = sample
        crop = self.framing.crop(box)
        maps, _ = self.framing.targets(keypoints, crop, self.skeleton)
        if not self.flip_test:
            return (maps,)
        mirrored, _ = self.framing.targets(keypoints, attrs.evolve(crop, mirrored=True), self.skeleton)
        return (self._averaged(maps, mirrored),)

    def draw(self, sample: Sample, prediction: Floats) -> FigureRow:
        planes, box, truth = sample
        picture, crop = self.framing.picture(planes), self.framing.crop(box)

        def panel(title: str, pose: Floats, shown: NDArray[np.bool_]) -> Panel:
            points = crop.to_grid(pose[:, :2], self.framing.size)
            return Panel(title, panel_picture(picture, points, shown, self.skeleton))

        sure = prediction[:, 2] > self.config.joint_threshold
        return [panel("predicted", prediction, sure), panel("labelled", truth, truth[:, 2] > 0)]

    def describe(self) -> dict[str, Any]:
        framing, colours = self.framing, "BGR" if self.framing.bgr else "RGB"
        return {
            "preprocessing": {
                "crop": "the object's box, grown about its centre to the input's shape and then by `padding`",
                "padding": framing.padding,
                "colour": f"{colours} from 0 to 1, black beyond the image, less `mean`, over `std`",
                "mean": list(framing.mean),
                "std": list(framing.std),
            },
            "outputs": [
                f"heat maps (N, joints, H/{STRIDE}, W/{STRIDE}); a peak's height is its confidence, and map "
                f"pixel x is input pixel {STRIDE}x + {framing.offset}, likewise y; no flip test is built in"
            ],
            "joints": list(self.skeleton.joints),
            "limbs": [list(limb) for limb in self.skeleton.limbs],
            "mirror": self.skeleton.mirror and list(self.skeleton.mirror),
            "sigma": framing.sigma,
            "chances": framing.chances,
            "joint_threshold": self.config.joint_threshold,
            "flags": {name: getattr(self.config, name) for name in FLAGS},
        }

    def results(self, items: Iterable[Item[Candidates]]) -> Iterator[tuple[Item[Candidates], Found]]:
        if self.finder:
            items = (
                attrs.evolve(item, given=self.in_boxes(found.boxes, found.labels, found.scores))
                for item, found in self.finder.find(items, self.config.box_threshold or self.finder.threshold)
            )
        return super().results(items)

    def samples(self, item: Item[Candidates]) -> list[Sample]:
        pixels = item.pixels
        return [self.prepare(pixels, box) for box in self._candidates(item).boxes]

    def result(self, item: Item[Candidates], predictions: list[Floats]) -> Poses:
        """The poses that survive OKS-NMS."""
        objects = self._candidates(item)
        poses = np.reshape(predictions, (-1, len(self.skeleton.joints), 3))
        rows, scores = self.ranking(objects, poses)
        return Poses(
            keypoints=poses[rows],
            boxes=objects.boxes[rows],
            scores=scores,
            labels=objects.labels[rows],
            names=[self.facts["classes"][label] for label in objects.labels[rows]],
            skeleton=self.skeleton,
            image=item.pixels,
            joint_threshold=self.config.joint_threshold,
            box_scores=objects.scores[rows],
            draw_score=self._draw_score,
        )

    def inputs(self, source: Path) -> list[Input[Candidates]]:
        """Each image is given its boxes of `--boxes`."""
        inputs = super().inputs(source)
        if not (self.config.boxes or self.finder):
            log.info("Each picture is taken for one object. To find people in it, give --detector detr-r50.")
        if not self.config.boxes:
            return inputs
        if videos := [given.path for given in inputs if given.kind == "video"]:
            raise InputError(f"--boxes: holds the boxes of images, and {videos[0]} is a video.")
        images = collect(
            source,
            files=[str(image.path) for image in inputs],
            image_ids=[image.id for image in inputs],
            sizes=[image_size(image.path)[::-1] for image in inputs],
            owners=[],
            boxes=[],
            labels=[],
            classes=self.facts["classes"],
            class_ids=self.facts["class_ids"],
        )
        objects = read_boxes(Path(self.config.boxes), images, self.config.box_threshold)
        return [
            attrs.evolve(image, id=image_id, given=self._listed(objects, objects.objects(index)))
            for index, (image, image_id) in enumerate(zip(inputs, objects.image_ids.tolist(), strict=True))
        ]

    def report(self, results: Iterable[Done], out: OutputFolder) -> None:
        """COCO's results. With a box in them, pycocotools would take each object's area from that."""
        rows = (
            {
                "file_name": done.input.name,
                "image_id": done.input.id,
                "category_id": self.facts["class_ids"][record["label"]],
                "keypoints": [value for joint in record["keypoints"] for value in joint],
                "score": record["score"],
            }
            for done in results
            for record in done.records
        )
        write_records(out, self.reports[0], rows)

    def labelling(self) -> Labelling:
        classes = self.facts["classes"], self.facts["class_ids"]
        return Labelling(*classes, self._draw_score, self.skeleton, self.config.joint_threshold)

    def in_boxes(self, boxes: Floats, labels: NDArray[np.int64], scores: Floats) -> Candidates:
        """What to give a picture, so that a pose is found in each of `boxes` (N, 4)."""
        areas = np.array([self.framing.crop(box).area(self.framing.size) for box in boxes])
        return Candidates(np.zeros(len(boxes), np.int64), labels, boxes, scores, areas)

    @property
    def _draw_score(self) -> float:
        return SURE_BOX if self.config.boxes and not self.config.box_threshold else 0.0

    def _listed(self, objects: Annotations, rows: slice) -> Candidates:
        return self.in_boxes(objects.boxes[rows], objects.labels[rows], objects.scores[rows])

    def _candidates(self, item: Item[Candidates]) -> Candidates:
        if item.given is not None:
            return item.given
        whole = self._whole(*item.picture.pixels.shape[:2])
        return self.in_boxes(whole[None], np.zeros(1, np.int64), np.ones(1))

    def _whole(self, height: int, width: int) -> Floats:
        """The box whose padded crop is the whole image: a photograph has room around its subject already."""
        return np.array([width, height] * 2) * (1 + np.array([-1, -1, 1, 1]) / self.framing.padding) / 2

    def _averaged(self, maps: Floats, mirrored: Floats) -> Floats:
        return np.asarray((maps + self.framing.mirrored_back(mirrored, self.skeleton)) / 2)
