"""Segmentation from a pretrained backbone: `python cli.py examples/segment.py:Segment --data cells`."""

import attrs
import numpy as np
from mindspore import nn, ops

import stepcell


@attrs.frozen(kw_only=True)
class Config(stepcell.PictureConfig):
    """Give each pixel a class. `--data` holds images/ and masks/."""

    backbone: stepcell.BackboneConfig = stepcell.BackboneConfig(name="dinov2")
    cache: stepcell.CacheConfig = stepcell.CacheConfig(cut="backbone")
    crop: int = 96
    steps: int | None = 500
    batch_size: int = 8


class Network(nn.Cell):
    def __init__(self, backbone, classes):
        super().__init__()
        self.backbone = backbone
        self.heads = nn.CellList([nn.Conv2d(width, classes, 3, has_bias=True) for width in backbone.channels])
        self.detail = nn.SequentialCell(nn.Conv2d(3, 16, 5), nn.ReLU(), nn.Conv2d(16, classes, 5))

    def construct(self, image):
        scores = self.detail(image)
        for head, features in zip(self.heads, self.backbone(image)):  # noqa: B905
            scores += ops.interpolate(head(features), image.shape[2:], mode="bilinear")
        return scores


class Masks(stepcell.PicturePredictor):
    returns = stepcell.Mask

    def result(self, item, predictions):
        return stepcell.Mask.of(predictions[0], self.facts["classes"], item.pixels)


class Segment(stepcell.PictureTrainer):
    config: Config

    def build_dataset(self, split):
        return self.pictures(split, self.config.crop, masks=True)

    def build_augmentation(self):
        def augment(sample, rng):
            turns, gain = rng.integers(4), rng.uniform(0.8, 1.2)
            picture = np.rot90(sample.picture * gain, turns).clip(0, 255).astype(np.uint8)
            return sample.replace(picture=picture, mask=np.rot90(sample.mask, turns))

        return augment

    def build_network(self):
        backbone = stepcell.build_backbone(self.config.backbone, stages=3, pyramid=False)
        return Network(backbone, len(self.facts["classes"]))

    def build_loss(self, network):
        return nn.WithLossCell(network, nn.CrossEntropyLoss(ignore_index=-1))

    def build_metric(self):
        return stepcell.MeanIoU(self.facts["classes"])

    def build_predictor(self, network):
        return Masks(network, self.config, self.facts)
