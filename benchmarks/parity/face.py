"""IResNet against InsightFace's definition, as Idiap's bob.bio.face ships it.

No library ships this MobileFaceNet: tests/nets/test_face_arithmetic.py holds it to plain NumPy.
"""

import importlib.metadata
import runpy
from pathlib import Path
from typing import Any

import numpy as np

DEPTHS = (18, 34, 50, 100)


def seeded(shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
    """Values from names and shapes alone, so that the tests need not store them. None is 0 or 1."""
    rng, arrays = np.random.default_rng(0), {}
    for name, shape in sorted(shapes.items()):
        values = rng.random(shape, np.float32)
        if len(shape) > 1:
            arrays[name] = (values - 0.5) * float(12 / np.prod(shape[1:])) ** 0.5
        elif name.endswith("running_var"):  # small, so that a wrong epsilon shows
            arrays[name] = 0.03 + 0.02 * values
        else:
            arrays[name] = 0.05 + 0.25 * values
    return arrays


def faces() -> Any:
    return np.random.default_rng(1).random((1, 3, 112, 112), np.float32) * 2 - 1


def reference(depth: int) -> Any:
    """The one file is run alone, since its package imports all of Bob."""
    file = importlib.metadata.distribution("bob.bio.face").locate_file(
        "bob/bio/face/pytorch/backbones/iresnet.py"
    )
    return runpy.run_path(str(file))[f"iresnet{depth}"]().eval()


def _run(network: Any) -> Any:
    """The shapes, and the output with seeded weights."""
    import torch

    state = network.state_dict()
    shapes = {name: tuple(state[name].shape) for name in state if not name.endswith("_tracked")}
    network.load_state_dict(state | {name: torch.from_numpy(array) for name, array in seeded(shapes).items()})
    with torch.no_grad():
        return shapes, network(torch.from_numpy(faces())).numpy()


def record(folder: Path) -> None:
    import torch

    for depth in DEPTHS:
        network = reference(depth)
        np.save(folder / f"iresnet{depth}.npy", _run(network)[1])
        torch.save(network.state_dict(), folder / f"iresnet{depth}.pth")


def record_for_tests(file: Path) -> None:
    """IResNet-18's shapes and output: tests/formats/face.npz."""
    shapes, output = _run(reference(18))
    np.savez_compressed(file, shapes=np.bytes_(repr(shapes)), output=output)


def compare(folder: Path) -> dict[str, float]:
    """Differences are shares of the output's largest value, where that is above 1."""
    import stepcell
    from stepcell.weights.formats.pytorch import write_pytorch
    from stepcell.weights.published import state_dict

    differences = {}
    for depth in DEPTHS:
        file = folder / f"iresnet{depth}.pth"
        recorded, model = np.load(file.with_suffix(".npy")), stepcell.load(file, mode="pynative")
        difference = np.abs(model.forward(faces())[0] - recorded).max()
        differences[file.stem] = float(difference / max(np.abs(recorded).max(), 1))
        write_pytorch(file.with_suffix(".exported.pth"), state_dict(model.network, model.config)[1])
    return differences


def reload(folder: Path) -> None:
    import torch

    for depth in DEPTHS:
        network = reference(depth)
        network.load_state_dict(torch.load(folder / f"iresnet{depth}.exported.pth", weights_only=True))
        with torch.no_grad():
            output = network(torch.from_numpy(faces()))
        np.testing.assert_allclose(output, np.load(folder / f"iresnet{depth}.npy"), 1e-5, 1e-5)
