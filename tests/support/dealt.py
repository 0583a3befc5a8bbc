"""A task for two ranks: an unseeded pipeline of images, and a callback that only rank 1 listens to."""

import json

import mindspore as ms
from mindspore import dataset, nn, ops, train

import stepcell


class Noting(nn.Cell):
    def __init__(self, network):
        super().__init__()
        self.network, self.entropy = network, nn.CrossEntropyLoss()
        self.seen = ms.Parameter(ops.zeros(2), requires_grad=False)

    def construct(self, image, label):
        ops.assign(self.seen, image[:, 0, 0, 0])
        return self.entropy(self.network(image), label)


class Watching(stepcell.Callback):
    def __init__(self, loss):
        self.loss, self.seen = loss, []

    def after_step(self, run):
        self.seen += self.loss.seen.asnumpy().tolist()
        if run.ranks.rank == 1:
            {2: run.save, 4: run.validate, 6: run.stop}.get(run.step, list)()

    def on_end(self, run):
        (run.out / f"seen{run.ranks.rank}.json").write_text(json.dumps(self.seen))


class Dealt(stepcell.Trainer):
    def build_dataset(self, split):
        images = dataset.ImageFolderDataset(str(self.data), shuffle=True, decode=True, num_parallel_workers=1)
        return images.map(dataset.transforms.TypeCast(ms.float32), "image", num_parallel_workers=1)

    def build_network(self):
        return nn.SequentialCell([nn.Flatten(), nn.Dense(3, len(self.facts["classes"]))])

    def build_loss(self, network):
        self.loss = Noting(network)
        return self.loss

    def build_metric(self):
        return train.Accuracy()

    def build_callbacks(self):
        return [Watching(self.loss)]
