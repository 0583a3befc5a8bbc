"""MindSpore's own parts: `python cli.py examples/image_folder.py:Folders --data D`. D has train/ and val/."""

import mindcv
from mindspore import dataset, nn, train
from mindspore.dataset import vision

import stepcell


class Folders(stepcell.Trainer):
    def build_dataset(self, split):
        if self.data is None:
            raise stepcell.InputError("Give --data, with a folder for each class in train/ and in val/.")
        training = split == "train"
        crop = [vision.RandomResizedCrop(64, (0.5, 1)), vision.RandomHorizontalFlip()]
        steps = crop if training else [vision.Resize(72), vision.CenterCrop(64)]
        steps += [vision.Normalize([127.5] * 3, [64] * 3), vision.HWC2CHW()]
        images = dataset.ImageFolderDataset(str(self.data / split), shuffle=training, decode=True)
        return images.map(steps, "image")

    def build_network(self):
        return mindcv.create_model("resnet18", num_classes=len(self.facts["classes"]))

    def build_loss(self, network):
        return nn.WithLossCell(network, nn.CrossEntropyLoss())

    def build_metric(self):
        return {"accuracy": train.Accuracy(), "f1": train.F1()}

    def build_callbacks(self):
        return [train.EarlyStopping("accuracy", patience=5)]
