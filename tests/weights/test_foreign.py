"""Weights from elsewhere. The files in formats/pytorch were written by PyTorch itself."""

import io
import logging
import os
import pickle
import struct
import tarfile
import zipfile
import zlib
from pathlib import Path

import h5py
import mindspore as ms
import numpy as np
import pytest
import safetensors.numpy
import scipy.io

from stepcell.runtime.errors import InputError
from stepcell.weights.formats.pytorch import write_pytorch
from stepcell.weights.formats.reading import read_foreign

FILES = Path(__file__).parents[1] / "formats" / "pytorch"
GRID = np.arange(24, dtype=np.float32).reshape(4, 6) / 4
ARRAYS = {"z.weight": GRID, "a.count": np.array(7), "m.mask": GRID > 2}


def refusal(path, data=None):
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(InputError) as caught:
        read_foreign(path)
    message = str(caught.value)
    assert message.startswith(f"{path}: ") and "--" not in message and "\n" not in message
    return message.removeprefix(f"{path}: ")


def rewritten(path, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, change(name, data))
    return path


def save_ckpt(path, arrays, **options):
    entries = [{"name": name, "data": ms.Tensor(array)} for name, array in arrays.items()]
    ms.save_checkpoint(entries, str(path.with_suffix(".ckpt")), **options)
    return path.with_suffix(".ckpt").rename(path)


def save_npz(path, arrays):
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays)


def tar_of_2017(path, arrays, shared=False):
    """Each array starts one number into its storage. If `shared`, that starts two into a larger one."""
    count, views = pickle.dumps(len(arrays), 2), []
    parts = {"storages": count, "tensors": count, "pickle": b"\x80\x02}("}
    for key, (name, array) in enumerate(arrays.items()):
        numbers = np.float32([*[-2, -2] * shared, -1, *array.ravel()])
        parts["storages"] += b"\x80\x02(K%cU\x03cpuctorch\nFloatStorage\nt." % key
        parts["storages"] += struct.pack("<q", len(numbers)) + numbers.tobytes()
        views += [(50 + key, key, 2, array.size + 1)] * shared
        parts["tensors"] += b"\x80\x02(K%cK%cctorch\nFloatTensor\nt." % (100 + key, 50 * shared + key)
        layout = (array.ndim, *array.shape, *(stride // 4 for stride in array.strides), 1)
        parts["tensors"] += struct.pack(f"<{len(layout)}q", *layout)
        parts["pickle"] += b"V%s\nctorch.nn.parameter\nParameter\nV%d\nQ\x85R" % (name.encode(), 100 + key)
    parts["storages"] += pickle.dumps(views, 2)
    parts["pickle"] += b"u."
    with tarfile.open(path, "w") as archive:
        for name, data in parts.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


WRITERS = {
    "pytorch": write_pytorch,
    "npz": save_npz,
    "ckpt": save_ckpt,
    "safetensors": lambda path, arrays: safetensors.numpy.save_file(arrays, path),
}


@pytest.mark.parametrize("form", ["zip", "legacy"])
def test_pytorch_tensors_of_every_type_and_layout_keep_their_order(form):
    expected = {
        "whole": GRID,
        "transposed": GRID.T,
        "part": GRID[1:, 1::2],
        "expanded": GRID[[0, 0]],
        "half": GRID,
        "brain": GRID[2:],
        "double": GRID.astype(np.float64),
        "parameter": GRID + 1,
        "count": np.array(7),
        "mask": GRID > 2,
        "empty": np.zeros((0, 3), np.float32),
    }
    found = read_foreign(FILES / f"tensors.{form}.bin")
    assert list(found) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, name, strict=True)


@pytest.mark.parametrize("form", ["zip", "legacy"])
def test_pytorch_tensors_of_the_unsigned_types(form):
    counts = np.array([[0, 1, 2], [255, 256, 65535]])
    expected = {
        "weight": GRID,
        "short": counts.astype(np.uint16),
        "part": counts.astype(np.uint16).T[1:],
        "int": (counts << 16).astype(np.uint32),
        "long": (counts << 40).astype(np.uint64),
    }
    found = read_foreign(FILES / f"unsigned.{form}.bin")
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, name, strict=True)


def test_a_pytorch_file_may_have_no_crcs_but_not_a_wrong_one(tmp_path):
    np.testing.assert_equal(read_foreign(FILES / "no_crc.zip.bin"), {"weight": GRID, "bias": GRID[0] + 1})
    whole, numbers = write_pytorch(tmp_path / "a.pth", {"w": GRID}).read_bytes(), GRID.tobytes()
    assert "Bad CRC" in refusal(tmp_path / "changed.pth", whole.replace(numbers, (GRID + 1).tobytes()))
    crc = struct.pack("<I", zlib.crc32(numbers))
    assert "Bad CRC" in refusal(tmp_path / "one_zero.pth", whole.replace(crc, bytes(4)))


@pytest.mark.parametrize("form", ["zip", "legacy"])
def test_a_training_checkpoint_gives_its_averaged_weights_and_says_so(form, caplog):
    with caplog.at_level(logging.INFO, "stepcell"):
        found = read_foreign(FILES / f"training.{form}.bin")
    np.testing.assert_equal(found, {"0.weight": [[1, 2]], "0.bias": [3]})
    assert "took 'params_ema', not 'params'." in caplog.text


@pytest.mark.parametrize("shared", [False, True])
def test_the_tar_format_of_the_first_torchvision_models(tmp_path, shared):
    arrays = {"fc.weight": GRID, "fc.bias": GRID[1]}
    np.testing.assert_equal(read_foreign(tar_of_2017(tmp_path / "resnet.pth", arrays, shared)), arrays)


@pytest.mark.parametrize("form", WRITERS)
def test_content_chooses_the_reader_and_a_cut_file_is_refused(tmp_path, form):
    path = tmp_path / "weights.pth.tar"
    WRITERS[form](path, ARRAYS)
    found = read_foreign(path)
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(found[name], array, strict=True)
    assert form == "safetensors" or list(found) == list(ARRAYS)
    assert "cut short" in refusal(tmp_path / "cut", path.read_bytes()[:-9])


def test_a_ckpt_has_its_crc_checked_and_may_be_bfloat16(tmp_path):
    path = save_ckpt(
        tmp_path / "a", {"w": ms.Tensor(GRID, ms.bfloat16)}, crc_check=True, append_dict={"by": "me"}
    )
    np.testing.assert_equal(read_foreign(path), {"w": GRID})
    data = bytearray(path.read_bytes())
    data[40] ^= 1
    assert "CRC is wrong" in refusal(tmp_path / "flipped.ckpt", data)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("model.zip.bin", "whole pickled model"),
        ("sparse.zip.bin", "weight is sparse"),
        ("float8.zip.bin", "unusual type (torch.float8_e4m3fn)"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"\n\n\n\n<!DOCTYPE html>\n<html>", "web page"),
        (b"", "is empty"),
        (b"\x1f\x8b\x08\0", "Unpack it"),
        (b"404: Not Found", "not a file of weights"),
        (pickle.dumps({"w": GRID}), "not one that torch.save wrote"),
        (b"\x80\x02Nr\xff\xff\xff\x7f.", "index is out of range"),
        (b"\x80\x05\x96" + struct.pack("<Q", 1 << 40), "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_weights_is_named(tmp_path, content, cause):
    data = content if isinstance(content, bytes) else (FILES / content).read_bytes()
    assert cause in refusal(tmp_path / "weights.pth", data)


def test_a_torchscript_archive_is_known_by_its_constants(tmp_path):
    with zipfile.ZipFile(write_pytorch(tmp_path / "a.pt", ARRAYS), "a") as archive:
        archive.writestr("archive/constants.pkl", pickle.dumps(()))
    assert "TorchScript" in refusal(tmp_path / "a.pt")


def test_nothing_that_a_file_names_is_run(tmp_path):
    mark = tmp_path / "ran"

    def with_call(function):
        call = type("Call", (), {"__reduce__": lambda _: (function, (str(mark),))})
        entry = b"Vextra\n" + pickle.dumps(call(), 2)[2:-1] + b"s."
        path = write_pytorch(tmp_path / "a.pth", ARRAYS)
        return rewritten(path, lambda name, data: data[:-1] + entry if name.endswith(".pkl") else data)

    assert "mkdir, which data never needs" in refusal(with_call(os.mkdir))
    assert list(read_foreign(with_call(logging.FileHandler))) == list(ARRAYS)
    save_npz(tmp_path / "a.npz", {"w": np.array([{}])})
    assert "pickled objects" in refusal(tmp_path / "a.npz")
    assert not mark.exists()


@pytest.mark.parametrize(
    ("shape", "strides"), [((1 << 20, 1 << 20), (0, 0)), ((5, 6), (6, 1)), ((4, 6), (7, 1))]
)
def test_a_view_larger_than_its_storage_is_refused(tmp_path, shape, strides):
    old, new = (
        b"".join(pickle.dumps(x, 2)[2:-1] for x in view) for view in [((4, 6), (6, 1)), (shape, strides)]
    )
    path = rewritten(write_pytorch(tmp_path / "a.pth", {"w": GRID}), lambda _, data: data.replace(old, new))
    assert "claims" in refusal(path)


def test_archives_that_claim_too_much_are_refused(tmp_path):
    path = write_pytorch(tmp_path / "a.pth", {"w": GRID})
    rewritten(path, lambda name, data: bytes(65 << 20) if name.endswith("/0") else data, zipfile.ZIP_DEFLATED)
    assert "claims" in refusal(path)
    save_npz(path, {"w": GRID})
    assert "claims" in refusal(
        rewritten(path, lambda _, data: data.replace(b"6), }" + b" " * 12, b"6" * 13 + b"), }"))
    )


def test_damaged_files_give_tensors_or_a_message(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "fuzzed"
    for form, write in WRITERS.items():
        write(tmp_path / form, ARRAYS)
    sources = [
        *FILES.glob("t*.bin"),
        *(tmp_path / form for form in WRITERS),
        tar_of_2017(tmp_path / "t", {"w": GRID}),
    ]
    refused = 0
    for source in sorted(sources, key=lambda source: source.name):
        for _ in range(100):
            data = np.frombuffer(source.read_bytes(), np.uint8).copy()
            data[rng.integers(len(data), size=2)] = rng.integers(256, size=2)
            path.write_bytes(data[: rng.choice([len(data), rng.integers(len(data))], p=[0.8, 0.2])])
            try:
                assert sum(array.nbytes for array in read_foreign(path).values()) < 1 << 20
            except InputError as error:
                refused += 1
                assert len(str(error)) < len(str(path)) + 250
    assert 300 < refused < 900


def save_mat(path, layers, version):
    def cell(items):
        cells = np.empty(len(items), object)
        for index, item in enumerate(items):
            cells[index] = item
        return cells

    if version == 5:
        layers = [{**layer, "weights": cell(layer.get("weights", []))} for layer in layers]
        scipy.io.savemat(path, {"net": {"layers": cell(layers)}}, do_compression=True)
        return path
    with h5py.File(path, "w", userblock_size=512) as file:
        groups = [file.create_group(f"#refs#/{index}") for index in range(len(layers))]
        for group, layer in zip(groups, layers, strict=True):
            group["type"] = np.array([[ord(letter)] for letter in layer["type"]], np.uint16)
            group["dilate"] = [[layer.get("dilate", 1)]]
            if stored := [
                group.create_dataset(f"w{n}", data=w.T) for n, w in enumerate(layer.get("weights", []))
            ]:
                group.create_dataset("weights", data=[[w.ref] for w in stored], dtype=h5py.ref_dtype)
        file.create_dataset("net/layers", data=[[group.ref] for group in groups], dtype=h5py.ref_dtype)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    return path


@pytest.mark.parametrize("version", [5, 7.3])
def test_matconvnet_kernels_are_turned_and_batchnorm_is_folded(tmp_path, version):
    first, last = np.random.default_rng(0).normal(size=(2, 3, 3, 2)).astype(np.float32)
    moments = np.array([[1.0, 2.0], [3.0, 4.0]])
    layers = [
        {"type": "conv", "weights": [first[:, :, None], np.array([[5.0], [7.0]])]},
        {"type": "bnorm", "weights": [np.array([[4.0], [2.0]]), np.array([[0.5], [0.25]]), moments]},
        {"type": "relu"},
        {"type": "conv", "weights": [last, np.array([[9.0]])]},
    ]
    found = read_foreign(save_mat(tmp_path / "net.mat", layers, version))
    assert list(found) == ["conv1.weight", "conv1.bias", "conv2.weight", "conv2.bias"]
    np.testing.assert_equal(found["conv1.weight"][:, 0], [first[..., 0] * 2, first[..., 1] / 2])
    np.testing.assert_equal(found["conv1.bias"], [8.5, 2.25])
    np.testing.assert_equal(found["conv2.weight"], [[last[..., 0], last[..., 1]]])
    assert "cut short" in refusal(tmp_path / "cut.mat", (tmp_path / "net.mat").read_bytes()[:-20])
    layers[-1]["dilate"] = 2
    assert "plain chain" in refusal(save_mat(tmp_path / "dilated.mat", layers, version))


@pytest.mark.parametrize(
    ("name", "first", "shape", "count"),
    [
        ("GD_Gray_Blind.mat", "conv1.weight", (64, 1, 3, 3), 40),
        ("GD_Color_Blind.mat", "conv1.weight", (64, 3, 3, 3), 40),
        ("IMDN_x4.pth", "fea_conv.weight", (64, 3, 3, 3), 92),
        ("068.ckpt", "conv1.conv.weight", (64, 3, 3, 3), 333),
    ],
)
def test_published_files(data, name, first, shape, count):
    found = read_foreign(data / "published" / name)
    assert (next(iter(found)), found[first].shape, len(found)) == (first, shape, count)
