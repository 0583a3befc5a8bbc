"""PyTorch's files, read and written without PyTorch.

Each of its three formats is a pickle in which a tensor is a view of a storage, and the storages' bytes beside it.
The pickle is read as records (see `pickles`), and only the records of tensors are given a meaning.
"""

import io
import logging
import math
import pickle
import re
import struct
import tarfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepcell.runtime.errors import InputError
from stepcell.runtime.io import files
from stepcell.runtime.io.pickles import Record, Unpickler
from stepcell.weights.formats.npz import open_zip, read_member
from stepcell.weights.formats.raw import Arrays, item_size, numbers, require_plausible

log = logging.getLogger(__name__)

# Where training scripts keep the weights. The first that a file has is taken.
WRAPPERS = (
    "params_ema",
    "params",
    "state_dict",
    "model_state_dict",
    "net_state_dict",
    "model",
    "net",
    "generator",
)
_TRAINING_STATE = re.compile(r"optim|schedul|scaler|rng|random|callbacks|loops", re.IGNORECASE)
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_KINDS = {
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "DoubleStorage": "float64",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
}
# Newer types have no storage class: their storage is plain bytes, and each tensor names its type.
_NEWER_KINDS = {"UntypedStorage": "uint8", "uint16": "uint16", "uint32": "uint32", "uint64": "uint64"}
_SAVE_STATE_DICT = "Where it was made, run torch.save(model.state_dict(), FILE), and use that file."

Storages = Callable[[str], bytes]


def read_zip(content: bytes) -> Arrays:
    """The format since PyTorch 1.6."""
    with open_zip(content) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if not any(member.CRC for member in members.values()):  # saved after set_crc32_options(False)
            for member in members.values():
                del member.CRC  # `zipfile` then has nothing to compare.
        if "constants.pkl" in members:
            raise InputError(
                "is a TorchScript archive, which is a program. "
                "Run torch.save(torch.jit.load(ARCHIVE).state_dict(), FILE), and use that file."
            )
        if "byteorder" in members and read_member(archive, members["byteorder"]) != b"little":
            raise InputError("was saved on a big-endian machine. Load and save it with PyTorch on this one.")
        root = _Unpickler(io.BytesIO(read_member(archive, members["data.pkl"]))).load()
        return _arrays(root, lambda key: read_member(archive, members[f"data/{key}"]), len(content))


def read_legacy(content: bytes) -> Arrays:
    """The format until 1.5: five pickles, then each storage's length and bytes."""
    stream = io.BytesIO(content)
    if _Unpickler(stream).load() != _LEGACY_MAGIC:
        raise InputError(
            "is a pickle, but not one that torch.save wrote. Save the weights as .safetensors or .npz."
        )
    for _ in ("version", "machine"):
        _Unpickler(stream).load()
    body = _Unpickler(stream)
    root = body.load()
    storages = {key: _next_storage(stream, body.types[key]) for key in _Unpickler(stream).load()}
    return _arrays(root, storages.__getitem__, len(content))


def read_tar(content: bytes) -> Arrays:
    """The format of 2017, in which torchvision's first ResNets are still passed around."""
    with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as archive:
        require_plausible(sum(member.size for member in archive), len(content))
        parts = {member.name: file.read() for member in archive if (file := archive.extractfile(member))}
    if not {"storages", "tensors", "pickle"} <= parts.keys():
        raise InputError("is a tar archive. Unpack it, and name the file of weights inside.")
    stream, storages = io.BytesIO(parts["storages"]), {}
    references: dict[int, tuple[Any, ...]] = {}
    for _ in range(_Unpickler(stream).load()):
        key, _, kind = _Unpickler(stream).load()
        storages[key], references[key] = _next_storage(stream, kind), ("storage", kind, key)
    for key, whole, offset, length in _Unpickler(stream).load():
        references[key] = (*references[whole][:3], "cpu", 0, (key, offset, length))
    stream, body = io.BytesIO(parts["tensors"]), _Unpickler(io.BytesIO(parts["pickle"]))
    rebuild = body.find_class("torch._utils", "_rebuild_tensor")
    for _ in range(_Unpickler(stream).load()):
        key, storage, _ = _Unpickler(stream).load()
        (rank,) = struct.unpack("<i4x", stream.read(8))
        *layout, offset = struct.unpack(f"<{2 * rank + 1}q", stream.read(16 * rank + 8))
        body.tensors[str(key)] = rebuild(references[storage], offset, layout[:rank], layout[rank:])
    return _arrays(body.load(), storages.__getitem__, len(content))


def write_pytorch(path: Path, arrays: Mapping[str, NDArray[Any]], wrapper: str = "") -> Path:
    """A state dict that `torch.load(path, weights_only=True)` opens, under the key `wrapper` if there is one.

    Equal arrays give equal bytes.
    """
    storage_of = {kind: storage for storage, kind in _KINDS.items()}
    items, members = [], {"version": b"3\n", "byteorder": b"little"}
    for key, (name, array) in enumerate(arrays.items()):
        strides = tuple(math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim))
        kind = _global("torch", storage_of[array.dtype.name])
        storage = (
            _tuple(_plain("storage"), kind, *map(_plain, (str(key), "cpu", array.size))) + pickle.BINPERSID
        )
        hooks = _global("collections", "OrderedDict") + _tuple() + pickle.REDUCE
        arguments = _tuple(storage, *map(_plain, (0, array.shape, strides, False)), hooks)
        items += [_plain(name), _global("torch._utils", "_rebuild_tensor_v2"), arguments, pickle.REDUCE]
        members[f"data/{key}"] = array.astype(array.dtype.newbyteorder("<")).tobytes()
    body = [pickle.EMPTY_DICT, pickle.MARK, *items, pickle.SETITEMS]
    body = [pickle.EMPTY_DICT, _plain(wrapper), *body, pickle.SETITEM] if wrapper else body
    body = [pickle.PROTO, b"\x02", *body, pickle.STOP]
    with files.replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, data in {"data.pkl": b"".join(body), **members}.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
    return path


# Python's pickler refuses to name a function that it cannot import, so those opcodes are put together here.
def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _plain(value: Any) -> bytes:
    return pickle.dumps(value, protocol=2)[2:-1]


class _Unpickler(Unpickler):
    """Leaves a storage as its reference: ("storage", type, key, device, length[, view])."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.types: dict[str, type[Record]] = {}
        self.tensors: dict[str, Record] = {}  # The tar format refers to whole tensors.

    def persistent_load(self, reference: Any) -> Any:
        if not isinstance(reference, tuple):
            return self.tensors[str(reference)]
        if reference[0] == "storage":
            self.types[reference[2]] = reference[1]
            return reference
        return reference[1] if reference[0] == "module" else reference[0]  # a class, beside its source code


def _kind(named: type[Record]) -> str:
    """NumPy's name for the numbers of a storage class or a dtype."""
    name = named.name.rpartition(".")[2]
    if not (kind := _KINDS.get(name) or _NEWER_KINDS.get(name)):
        raise InputError(f"holds tensors of an unusual type ({named.name}). Save the weights as float32.")
    return kind


def _next_storage(stream: io.BytesIO, storage: type[Record]) -> bytes:
    size = struct.unpack("<Q", stream.read(8))[0] * item_size(_kind(storage))
    if len(data := stream.read(size)) != size:
        raise EOFError("it ends within a tensor")
    return data


def _arrays(root: Any, storages: Storages, size: int) -> Arrays:
    views = {name: _view(name, tensor) for name, tensor in _tensors(_unwrapped(root), set())}
    require_plausible(
        sum(math.prod(shape) * item_size(kind) for _, _, shape, _, kind in views.values()), size
    )
    flat = cache(lambda key, kind: numbers(storages(key), kind))
    arrays = {}
    for name, (reference, offset, shape, strides, kind) in views.items():
        storage = flat(reference[2], kind)
        if len(reference) > 5 and reference[5]:  # Until 0.4, a storage could be a part of another.
            storage = storage[reference[5][1] :]
        last = offset + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        if math.prod(shape) and last >= storage.size:
            raise InputError(
                f"claims more data for {name} than it holds, so it is damaged. Get another copy."
            )
        steps = [stride * storage.itemsize for stride in strides]
        arrays[name] = np.lib.stride_tricks.as_strided(storage[offset:], shape, steps).copy()
    return arrays


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Record) and value.name.startswith(
        ("torch._utils._rebuild", "torch._tensor._rebuild", "torch.nn.parameter.")
    )


def _view(name: str, tensor: Record) -> tuple[Any, ...]:
    """A tensor's storage, offset, shape, strides and kind of number."""
    function, arguments = tensor.name, tensor.args
    if "_rebuild_from_type" in function:  # a tensor with attributes
        function, arguments = arguments[0].name, arguments[2]
    if "parameter" in function:
        return _view(name, arguments[0])
    if not re.search(r"_rebuild_tensor(_v[23])?$", function):
        raise InputError(
            f"{name} is sparse, quantized or without data. Save the weights as plain float32 tensors."
        )
    storage, offset, shape, strides = arguments[:4]
    if not all(isinstance(number, int) and number >= 0 for number in (offset, *shape, *strides)):
        raise ValueError(f"{name} has no valid shape")
    return storage, offset, shape, strides, _kind(arguments[6] if function.endswith("v3") else storage[1])


def _tensors(value: Any, seen: set[int], prefix: str = "") -> Iterator[tuple[str, Record]]:
    """The tensors in nested dictionaries, by dotted names, without those of optimizers and the like."""
    if not isinstance(value, dict) or id(value) in seen:
        return
    seen.add(id(value))
    for key, item in value.items():
        if isinstance(key, str) and _is_tensor(item):
            yield prefix + key, item
        elif isinstance(key, str) and not _TRAINING_STATE.search(key):
            yield from _tensors(item, seen, f"{prefix}{key}.")


def _unwrapped(root: Any) -> Any:
    """The state dict within a training checkpoint. Several under unknown keys all stay, for their names to decide."""
    for _ in range(4):
        entries = root if isinstance(root, dict) else {}
        inner = [
            key
            for key, value in entries.items()
            if isinstance(key, str) and not _TRAINING_STATE.search(key) and any(_tensors(value, set()))
        ]
        known = [key for key in WRAPPERS if key in inner]
        if not inner and any(map(_is_module, (root, *entries.values()))):
            raise InputError(
                f"is a whole pickled model, which only its own code can open. {_SAVE_STATE_DICT}"
            )
        is_state_dict = any(
            isinstance(key, str) and "." in key and _is_tensor(entries[key]) for key in entries
        )
        if not known and (len(inner) != 1 or is_state_dict):
            break
        taken = (known or inner)[0]
        if others := [key for key in inner if key != taken]:
            log.info(
                "The file holds several sets of weights: took '%s', not '%s'.", taken, "', '".join(others)
            )
        root = entries[taken]
    return root


def _is_module(value: Any) -> bool:
    return isinstance(value, Record) and isinstance(value.state, dict) and "_parameters" in value.state
