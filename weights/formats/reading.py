"""Weights from elsewhere. A file's content chooses its reader, and nothing in a file is ever executed."""

import io
import json
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors

from stepcell.runtime.errors import InputError
from stepcell.runtime.locate import locate
from stepcell.weights.formats import pytorch
from stepcell.weights.formats.matconvnet import read_matconvnet
from stepcell.weights.formats.npz import open_zip, read_npz
from stepcell.weights.formats.raw import Arrays, Tensors, numbers

_HEAD_BYTES = 512

_SAFETENSORS_KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "BOOL": "bool"}
_NOT_WEIGHTS = {
    rb"\Z": "is empty. Download or copy it again.",
    rb"version https://git-lfs": "is a Git LFS pointer, not the weights. Run `git lfs pull`, or download them.",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)": (
        "is a web page, not weights: the download failed, or the address was that of a page. Download the raw file."
    ),
    rb"\x1f\x8b\x08|7z\xbc\xaf|Rar!|\xfd7zXZ": "is a compressed archive. Unpack it, and name the weights inside.",
}


def is_onnx(content: bytes) -> bool:
    """By its first fields: the IR version, and then its producer, its graph or the like."""
    return bool(re.match(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]", content))


def read_foreign(path: Path) -> Tensors:
    """The tensors of a PyTorch, safetensors, `.npz`, MindSpore `.ckpt` or MatConvNet file, in the file's order."""
    return with_plain_names(parse_tensors(read_content(path), path))


def read_content(path: Path) -> bytes:
    """A file that does not start as one of weights does is refused unread."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. Check the path of the weights.")
    try:
        with path.open("rb") as file:
            if not is_onnx(head := file.read(_HEAD_BYTES)):
                _reader(head)
            file.seek(0)
            return file.read()
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def parse_tensors(content: bytes, path: Path) -> Tensors:
    """`path` names the file in messages."""
    try:
        arrays = _reader(content[:_HEAD_BYTES])(content)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (
        Exception
    ) as error:  # Each library has its own kinds, and a damaged pickle can raise nearly anything.
        cause = str(error).strip().partition("\n")[0][:120] or type(error).__name__
        raise InputError(f"{path}: is damaged or cut short ({cause}). Download or copy it again.") from None
    tensors = arrays if isinstance(arrays, Tensors) else Tensors(arrays)
    if not tensors and "stepcell" not in tensors.metadata:
        raise InputError(
            f"{path}: holds no named tensors. Weights are a dictionary of them, such as a state dict."
        )
    return tensors


def with_plain_names(tensors: Tensors) -> Tensors:
    """Without what `DataParallel` and `torch.compile` add to the names. Half precision becomes float32."""
    names = [name.replace("_orig_mod.", "") for name in tensors]
    while all(name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    arrays = {
        name: np.require(array, np.float32 if array.dtype == np.float16 else array.dtype, "C")
        for name, array in zip(names, tensors.values(), strict=True)
    }
    return Tensors(arrays, tensors.metadata, tensors.by_mindspore)


def _reader(head: bytes) -> Callable[[bytes], Arrays]:
    readers = {
        rb"PK\x03\x04|PK\x05\x06": _read_zip,
        rb"MATLAB \d": read_matconvnet,
        rb".{4}\0{4}\{": _read_safetensors,
        rb"\x80[\x02-\x05]": pytorch.read_legacy,
        rb".{257}ustar": pytorch.read_tar,
        rb"\n[\x80-\xff]{0,4}[\0-\x7f]\n[^\x12]*.?\x12": _read_ckpt,  # an entry's length, its name, its tensor
    }
    for pattern, reader in readers.items():
        if re.match(pattern, head, re.DOTALL):
            return reader
    for pattern, message in _NOT_WEIGHTS.items():
        if re.match(pattern, head):
            raise InputError(message)
    raise InputError(
        "is not a file of weights: PyTorch, ONNX, safetensors, .npz, MindSpore .ckpt or MatConvNet .mat."
    )


def _read_zip(content: bytes) -> Arrays:
    if not zipfile.is_zipfile(io.BytesIO(content)):
        raise EOFError("the end of the archive is missing")
    with open_zip(content) as archive:
        names = archive.namelist()
    if any(name.partition("/")[2] == "data.pkl" for name in names):
        return pytorch.read_zip(content)
    if not all(name.endswith(".npy") for name in names):
        raise InputError("is a zip archive. Unpack it, and name the file of weights inside.")
    return read_npz(content)


def _read_safetensors(content: bytes) -> Arrays:
    tensors, arrays = dict(safetensors.deserialize(content)), {}
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    metadata = header.pop("__metadata__", None) or {}
    for name in sorted(header, key=lambda name: header[name]["data_offsets"]):
        kind = re.fullmatch(r"(B?F|I|U|BOOL)(\d*)", tensors[name]["dtype"])
        if kind is None:
            raise InputError(
                f"{name} has an unusual type ({tensors[name]['dtype']}). Save the weights as float32."
            )
        flat = numbers(tensors[name]["data"], _SAFETENSORS_KINDS[kind[1]] + kind[2])
        arrays[name] = flat.reshape(tensors[name]["shape"])
    return Tensors(arrays, metadata, by_mindspore=metadata.get("format") == "ms")


def _read_ckpt(content: bytes) -> Arrays:
    """`load_checkpoint` insists on the suffix, and warns of a missing CRC if it is asked to check one."""
    message, data = (
        locate("stepcell.runtime.internals:checkpoint_message")(),
        content,
    )  # It imports MindSpore.
    if data[-17:-10] == b"crc_num":
        data, crc = data[:-17], int.from_bytes(data[-10:], "big")
        if zlib.crc32(data) != crc:
            raise ValueError("its CRC is wrong")
    slices = defaultdict(list)  # A large tensor is stored in several.
    for entry in message.FromString(data).value:
        if entry.HasField("tensor") and entry.tensor.tensor_type != "str":
            slices[entry.tag].append(entry.tensor)
    arrays = Tensors({}, by_mindspore=True)
    for name, parts in slices.items():
        flat = numbers(b"".join(part.tensor_content for part in parts), parts[0].tensor_type.lower())
        shape = tuple(parts[0].dims)
        arrays[name] = flat.reshape(() if shape == (0,) and flat.size else shape)
    return arrays
