"""Poses from a heat-map network: the flip test, decoding, and the files that `predict` writes."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.datasets.imaging.images import Picture, image_size, write_picture
from stepcell.datasets.imaging.outputs import plan_outputs
from stepcell.datasets.labels.annotations import Annotations, collect
from stepcell.datasets.labels.inspection import unlabelled
from stepcell.datasets.pose.drawing import draw_skeleton, panel_picture
from stepcell.datasets.pose.files import read_boxes
from stepcell.datasets.pose.framing import Framing
from stepcell.datasets.pose.geometry import STRIDE, Floats
from stepcell.datasets.pose.skeleton import Skeleton
from stepcell.metrics.pose import Candidates, Ranking
from stepcell.runtime.pictures import Panel, Row
from stepcell.runtime.predictor import Outputs, Predictor
from stepcell.runtime.samples import Facts, Sample
from stepcell.trainers.configs.pose import PoseConfig


def candidates(objects: Annotations, framing: Framing) -> Candidates:
    """Boxes as the metric takes them."""
    areas = np.array([framing.crop(box).area(framing.size) for box in objects.boxes])
    return Candidates(objects.owners, objects.labels, objects.boxes, objects.scores, areas)


class PosePredictor(Predictor):
    """A sample is a crop and its box. A prediction is (K, 3): x and y in the image, and confidence."""

    def __init__(
        self, network: nn.Cell, config: PoseConfig, facts: Facts, skeleton: Skeleton, framing: Framing
    ) -> None:
        super().__init__(network, config.batch_size)
        self.config, self.facts, self.skeleton, self.framing = config, facts, skeleton, framing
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
        if self.config.boxes:  # a detector's boxes have no labels to make targets of
            return None
        _, box, keypoints = sample
        crop = self.framing.crop(box)
        maps, _ = self.framing.targets(keypoints, crop, self.skeleton)
        if not self.flip_test:
            return (maps,)
        mirrored, _ = self.framing.targets(keypoints, attrs.evolve(crop, mirrored=True), self.skeleton)
        return (self._averaged(maps, mirrored),)

    def draw(self, sample: Sample, prediction: Floats) -> Row:
        planes, box, truth = sample
        picture, crop = self.framing.picture(planes), self.framing.crop(box)

        def panel(title: str, pose: Floats, shown: NDArray[np.bool_]) -> Panel:
            points = crop.to_grid(pose[:, :2], self.framing.size)
            return Panel(title, panel_picture(picture, points, shown, self.skeleton))

        sure = prediction[:, 2] > self.config.joint_threshold
        return [panel("predicted", prediction, sure), panel("labelled", truth, truth[:, 2] > 0)]

    def describe(self) -> dict[str, Any]:
        framing = self.framing
        return {
            "preprocessing": {
                "crop": "the object's box, grown about its centre to the input's shape and then by `padding`",
                "padding": framing.padding,
                "colour": "RGB from 0 to 1, black beyond the image, less `mean`, over `std`",
                "mean": list(framing.mean),
                "std": list(framing.std),
            },
            "outputs": [
                f"heat maps (N, joints, H/{STRIDE}, W/{STRIDE}); a peak's height is its confidence, and map "
                f"pixel x is input pixel {STRIDE}x + {(STRIDE - 1) / 2}, likewise y; no flip test is built in"
            ],
            "joints": list(self.skeleton.joints),
            "limbs": [list(limb) for limb in self.skeleton.limbs],
            "mirror": self.skeleton.mirror and list(self.skeleton.mirror),
            "sigma": framing.sigma,
        }

    def predict(self, source: Path, out: Path) -> list[Path]:
        places = plan_outputs(source, out / "pictures", self.config.skip_bad)
        objects = self._objects(source, places)
        root = source if source.is_dir() else source.parent
        results, written = [], [out / "keypoints.json"]
        for index, (file, place) in enumerate(places.items()):
            image, name = objects.pixels(index), file.relative_to(root)
            for pose, result in list(self._results(objects, index, image)):
                results.append({"file_name": name.as_posix(), **result})
                draw_skeleton(image, pose[:, :2], pose[:, 2] > self.config.joint_threshold, self.skeleton)
            written.append(place.with_name(f"{place.name}.jpg"))
            write_picture(written[-1], Picture(image))
        written[0].write_text(json.dumps(results), encoding="utf-8")
        return written

    def _results(
        self, objects: Annotations, index: int, image: NDArray[np.uint8]
    ) -> Iterator[tuple[Floats, dict[str, Any]]]:
        """The poses in one image that survive OKS-NMS, each with its record in COCO's results format."""
        mine = objects.keep(objects.owners == index)
        if not len(mine.owners):
            return
        poses = np.array([pose for _, pose in self.infer(self.prepare(image, box) for box in mine.boxes)])
        for row, score in zip(*self.ranking(candidates(mine, self.framing), poses), strict=True):
            result = {
                "image_id": objects.image_ids[index : index + 1].tolist()[0],
                "category_id": objects.class_ids[mine.labels[row]],
                "keypoints": poses[row].round(3).ravel().tolist(),
                "score": round(float(score), 6),
            }
            yield poses[row], result

    def _objects(self, source: Path, readable: Collection[Path]) -> Annotations:
        """The boxes of `--boxes` in the readable images, or else one for each whole image."""
        listed = unlabelled(source, self.facts["classes"], self.facts["class_ids"])
        sizes = np.array([image_size(file) for file in readable])
        images = collect(
            source,
            files=[str(file) for file in readable],
            image_ids=listed.image_ids[[Path(file) in readable for file in listed.files.tolist()]],
            sizes=sizes[:, ::-1],
            owners=np.arange(len(sizes)),
            boxes=[self._whole(*size) for size in sizes],
            labels=np.zeros(len(sizes)),
            classes=listed.classes,
            class_ids=listed.class_ids,
        )
        path = self.config.boxes
        return read_boxes(Path(path), images, self.config.box_threshold) if path else images

    def _whole(self, height: int, width: int) -> Floats:
        """The box whose padded crop is the whole image: a photograph has room around its subject already."""
        return np.array([width, height] * 2) * (1 + np.array([-1, -1, 1, 1]) / self.framing.padding) / 2

    def _averaged(self, maps: Floats, mirrored: Floats) -> Floats:
        return np.asarray((maps + mirrored[..., list(self.skeleton.mirror or ()), :, ::-1]) / 2)
