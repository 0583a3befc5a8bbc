"""Usage: python -m benchmarks.imported_speed

The time of torchvision's ResNet-50, imported from ONNX, over that of our own, as a backbone on the fast path.
"""

import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import stepcell
from benchmarks.parity.__main__ import ROOT

THREADS, ROUNDS, SHAPE = 2, 12, (8, 3, 224, 224)
_EXPORT = """
import sys, torch, torchvision
network, x = torchvision.models.resnet50().eval(), torch.rand(1, 3, 224, 224)
for norm in (part for part in network.modules() if isinstance(part, torch.nn.BatchNorm2d)):
    torch.nn.init.uniform_(norm.weight, 0.2, 0.6)
torch.onnx.export(network, (x,), sys.argv[1], dynamo=False, do_constant_folding=False)
"""


def calls_of(settings: dict[str, Any]) -> dict[str, Callable[[], Any]]:
    import mindspore as ms

    from stepcell.kernels.fastpath import accelerate
    from stepcell.runtime.state import load_state
    from stepcell.weights.placing import pretrained_parts

    config = stepcell.resolve(stepcell.PoseConfig, {"backbone": settings}).backbone
    trained, used = networks = [stepcell.build_backbone(config) for _ in range(2)]
    for network in networks:
        network.init_parameters_data()
        load_state(network, pretrained_parts(network))
        accelerate(network, THREADS)
    x = ms.Tensor(np.random.default_rng(0).random(SHAPE, np.float32))
    trained.set_train()

    def loss(x: Any) -> Any:
        return trained(x)[-1].mean()

    step = ms.jit(ms.value_and_grad(loss, None, trained.trainable_params()))
    return {
        "Gradients, batch of 8": lambda: step(x)[1][0].asnumpy(),
        "Prediction, batch of 8": lambda: used(x)[-1].asnumpy(),
        "Prediction, one picture": lambda: used(x[:1])[-1].asnumpy(),
    }


def main() -> None:
    from stepcell.runtime.process.device import start

    start("CPU", None, THREADS, 1)
    with tempfile.TemporaryDirectory() as folder:
        file = str(Path(folder, "resnet50.onnx"))
        subprocess.run(
            [ROOT / ".venv-bench/bin/python", "-W", "ignore", "-c", _EXPORT, file], check=True, cwd=folder
        )
        sides = calls_of({"pretrained": file}), calls_of({"depth": 50, "width": 64, "pretrained": "none"})
    print("| | Imported (s) | Ours (s) | Ratio |\n|---|---|---|---|")
    for name in sides[0]:
        seconds = np.zeros((1 + ROUNDS, 2))
        for turn, side in np.ndindex(seconds.shape):
            began = time.perf_counter()
            sides[side][name]()
            seconds[turn, side] = time.perf_counter() - began
        imported, ours = np.median(seconds[1:], 0)
        print(f"| {name} | {imported:.3f} | {ours:.3f} | {imported / ours:.2f} |")


if __name__ == "__main__":
    main()
