"""Checkpoints as the model-zoo scripts save them, from recorded names and shapes. The values are seeded.

`tests/formats/zoo.npz` also has what each script's own network, with its own preprocessing, made of `picture`.
"""

import ast
import zlib
from pathlib import Path

import mindspore as ms
import numpy as np

RECORD = Path(__file__).parents[1] / "formats/zoo.npz"


def seeded(name, shape):
    noise = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32)
    if name.endswith("moving_variance"):  # small, so that a wrong epsilon shows
        return 0.01 + 0.005 * noise
    if name == "conv_last.bias":  # RRDB clips its output.
        return 0.4 + 0.2 * noise
    if name.startswith("dncnn.") and name.endswith("gamma"):  # A plain chain would fade.
        return 0.12 + 0.06 * noise
    if len(shape) == 3:  # NAFNet's scales
        return 0.5 + noise
    if len(shape) < 2:
        return 0.06 + 0.04 * noise if name.endswith(("gamma", "weight", "w", "alpha")) else 0.1 * noise - 0.05
    inputs = shape[0] if "rcnn." in name else np.prod(shape[1:])
    gain = next((gain for part, gain in _GAINS.items() if part in name), 1)
    return (2 * noise - 1) * np.float32(gain * (3 / inputs) ** 0.5)


_GAINS = {"cls_scores": 8, "rpn_cls": 8, "rpn_reg": 0.5, "resblocks.main.2": 0.3, "conv_last": 0.3}


def picture(height, width, seed=0):
    """(H, W, 3) bytes: blocks of colour with some noise."""
    rng = np.random.default_rng(seed)
    blocks = rng.integers(0, 200, (height // 12 + 1, width // 12 + 1, 3)).repeat(12, 0).repeat(12, 1)
    return (blocks[:height, :width] + rng.integers(0, 56, (height, width, 3))).astype(np.uint8)


def clip(side=64):
    whole = picture(side, side + 8)
    return [np.ascontiguousarray(whole[:, 3 * n : 3 * n + side + 2]) for n in range(3)]


def shapes(case):
    return ast.literal_eval(np.load(RECORD)[f"{case}/shapes"].item().decode())


def output(case):
    return np.load(RECORD)[f"{case}/output"]


def checkpoint(case, path):
    return saved(path, {name: seeded(name, shape) for name, shape in shapes(case).items()})


def saved(path, arrays):
    ms.save_checkpoint(
        [{"name": name, "data": ms.Tensor(array)} for name, array in arrays.items()], str(path)
    )
    return str(path)
