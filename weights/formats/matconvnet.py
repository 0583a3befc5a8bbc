"""MatConvNet's `.mat` files of a plain chain of convolutions and ReLUs, as DnCNN's authors publish them."""

import io
import struct
import zlib
from typing import Any

import numpy as np

from stepcell.runtime.errors import InputError
from stepcell.weights.formats.raw import Arrays, require_plausible

Layer = dict[str, Any]  # its type, its weights in MATLAB's order of axes, and its options

_PLAIN = {"stride": 1, "dilate": 1, "leak": 0}
_NO_NETWORK = "is a MATLAB file, but holds no MatConvNet network (net.layers)."
_COMPRESSED = 15


def read_matconvnet(content: bytes) -> Arrays:
    """`conv1.weight` as (out, in, height, width), `conv1.bias`, and so on. BatchNorm is folded into them."""
    layers = _hdf5_layers(content) if content[512:516] == b"\x89HDF" else _version5_layers(content)
    layers = [layer for layer in layers if layer["type"] != "loss"]
    kinds = [layer["type"] for layer in layers if layer["type"] != "bnorm"]
    options = (
        np.all(layer.get(option, plain) == plain) for layer in layers for option, plain in _PLAIN.items()
    )
    if kinds != ["conv", "relu"] * (len(kinds) // 2) + ["conv"] or not all(options):
        raise InputError("is a MatConvNet network, but not DnCNN's plain chain of convolutions and ReLUs.")
    arrays: Arrays = {}
    name = ""
    for before, layer in zip([{}, *layers], layers, strict=False):
        if layer["type"] == "conv":
            name, (kernel, *rest) = f"conv{len(arrays) // 2 + 1}", layer["weights"]
            # MATLAB drops the last axes of (height, width, in, out) where they have length 1.
            kernel = kernel.reshape(kernel.shape + (1,) * (4 - kernel.ndim)).transpose(3, 2, 0, 1)
            bias = rest[0].ravel() if rest and rest[0].size else np.zeros(len(kernel))
        elif layer["type"] == "bnorm":
            if before.get("type") != "conv":
                raise InputError("has a BatchNorm that follows no convolution, which DnCNN has not.")
            gain, shift, moments = layer["weights"]
            mean, deviation = moments.reshape(-1, 2).T  # The deviation includes epsilon.
            scale = gain.ravel() / deviation
            kernel, bias = kernel * scale[:, None, None, None], (bias - mean) * scale + shift.ravel()
        arrays[f"{name}.weight"], arrays[f"{name}.bias"] = kernel.astype(np.float32), bias.astype(np.float32)
    return arrays


def _hdf5_layers(content: bytes) -> list[Layer]:
    """Version 7.3. HDF5 lists the axes in reverse, and a cell array holds references."""
    import h5py

    claimed = 0

    def read(dataset: Any) -> Any:
        nonlocal claimed
        require_plausible(claimed := claimed + dataset.nbytes, len(content))
        if dataset.external or dataset.is_virtual or dataset.file != file:
            raise ValueError("it refers to other files")
        return np.zeros(0) if dataset.attrs.get("MATLAB_empty") else dataset[()].T

    def layer(group: Any) -> Layer:
        weights = read(group["weights"]).ravel() if "weights" in group else []
        return {
            "type": "".join(map(chr, read(group["type"]).ravel())),
            "weights": [read(file[reference]) for reference in weights],
            **{option: read(group[option]) for option in _PLAIN if option in group},
        }

    with h5py.File(io.BytesIO(content), "r") as file:
        references = file.get("net/layers", file.get("layers"))
        if not isinstance(references, h5py.Dataset):
            raise InputError(_NO_NETWORK)
        return [layer(file[reference]) for reference in read(references).ravel()]


def _version5_layers(content: bytes) -> list[Layer]:
    from scipy.io import loadmat

    _require_no_bomb(content)
    found = loadmat(io.BytesIO(content), variable_names=("net", "layers"), struct_as_record=False)
    cells = getattr(found["net"].flat[0], "layers", None) if "net" in found else found.get("layers")
    if cells is None:
        raise InputError(_NO_NETWORK)
    layers = [vars(cell.flat[0]) for cell in cells.flat]
    return [
        {**each, "type": each["type"].item(), "weights": list(np.ravel(each.get("weights", [])))}
        for each in layers
    ]


def _require_no_bomb(content: bytes) -> None:
    """A compressed variable begins with the size that it unpacks to."""
    data, position, claimed = content, 128, 0
    while position < len(data):
        kind, size = struct.unpack_from("<II", data, position)
        if kind == _COMPRESSED:
            head = zlib.decompressobj().decompress(data[position + 8 : position + 8 + size], 8)
            require_plausible(claimed := claimed + struct.unpack("<II", head)[1], len(content))
        position += 8 + size
    if position > len(data):
        raise EOFError("it ends within a variable")
