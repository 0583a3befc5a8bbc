"""A predictor whose network changes nothing, or only enlarges, and colour profiles to try it with."""

import struct

import numpy as np
from mindspore import nn

import stepcell
from stepcell.nets.restoration.enlarge import Nearest
from stepcell.trainers.editing.predictor import EditingPredictor


def passed_through(source, out, scale=1, **settings):
    """The files that `predict` writes."""
    job = {"job": "sr", "scale": scale} if scale > 1 else {"job": "restore"}
    config = stepcell.EditingConfig(channels=3, **job, **settings)
    return EditingPredictor(Nearest(scale) if scale > 1 else nn.Identity(), config).predict(source, out)


def _numbers(*values):
    return np.rint(np.multiply(values, 65536)).astype(">i4").tobytes()


def _profile(kind, space, connection, tags):
    white = _numbers(0.9642, 1, 0.8249)
    tags = tags | {b"wtpt": b"XYZ " + bytes(4) + white}
    padded = [data + bytes(-len(data) % 4) for data in tags.values()]
    starts = 132 + 12 * len(tags) + np.cumsum([0, *map(len, padded)])
    rows = [struct.pack(">4sII", name, at, len(tags[name])) for name, at in zip(tags, starts, strict=False)]
    header = struct.pack(">I4xI4s4s4s12x4s28x", starts[-1], 2 << 24, kind, space, connection, b"acsp") + white
    return header.ljust(128, b"\0") + struct.pack(">I", len(tags)) + b"".join(rows + padded)


_LINEAR = b"curv" + bytes(8)
LINEAR_GREY = _profile(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": _LINEAR})
_P3 = {b"r": (0.515, 0.241, -0.001), b"g": (0.292, 0.692, 0.042), b"b": (0.157, 0.067, 0.784)}
LINEAR_P3 = _profile(
    b"mntr",
    b"RGB ",
    b"XYZ ",
    {name + b"XYZ": b"XYZ " + bytes(4) + _numbers(*xyz) for name, xyz in _P3.items()}
    | {name + b"TRC": _LINEAR for name in _P3},
)


def _inks():
    """Each ink takes a fifth of the lightness, and gives a tint of its own."""
    corners, ramp = np.array(list(np.ndindex(2, 2, 2, 2))), bytes(range(256))
    lab = (255, 128, 128) + corners @ [(-50, -30, -30), (-50, 40, 0), (-50, 0, 50), (-50, 0, 0)]
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + _numbers(*np.eye(3).flat)
    return _profile(
        b"prtr", b"CMYK", b"Lab ", {b"A2B0": table + 4 * ramp + lab.astype("u1").tobytes() + 3 * ramp}
    )


INKS = _inks()
