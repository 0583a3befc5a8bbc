"""A reader's `mine.py`: a backbone as docs/detection.md describes one."""

from mindspore import nn


def stage(inputs, outputs, stride):
    return nn.SequentialCell(nn.Conv2d(inputs, outputs, stride, stride), nn.BatchNorm2d(outputs), nn.ReLU())


class Backbone(nn.Cell):
    strides, channels = (16, 32), (16, 32)

    def __init__(self):
        super().__init__()
        self.fine = nn.SequentialCell(stage(3, 8, 4), stage(8, 16, 4))
        self.coarse = stage(16, 32, 2)

    def construct(self, image):
        fine = self.fine(image)
        return fine, self.coarse(fine)
