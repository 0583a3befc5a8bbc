"""A gallery's file, like any other `.npz`, takes no more memory than its size warrants."""

import io
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest

from stepcell.runtime.errors import InputError
from stepcell.trainers.face.gallery import Gallery
from stepcell.weights.formats.reading import read_foreign

SIGNATURE = np.float32([0.6, 0.8])
SOUND = {"embeddings": np.eye(2, dtype="f"), "names": ["Zoë", "b"], "files": ["1.png", "2.png"]}
MEGABYTES = 80


def header(kind, shape):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": kind, "fortran_order": False, "shape": shape})
    return stream.getvalue()


def gallery_with(path, name, start, zeros=0, method=zipfile.ZIP_DEFLATED):
    """A sound gallery but for its last member, which holds `start` and that many megabytes of zeros."""
    np.savez(path, signature=SIGNATURE, **{key: value for key, value in SOUND.items() if key != name})
    with zipfile.ZipFile(path, "a", method) as archive, archive.open(f"{name}.npy", "w") as member:
        member.write(start + bytes(zeros << 20))


def inflating(path, method=zipfile.ZIP_DEFLATED):
    gallery_with(path, "embeddings", header("<f4", (MEGABYTES << 18, 1)), MEGABYTES, method)


def understating_its_size(path, method=zipfile.ZIP_DEFLATED):
    inflating(path, method)
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, content.rindex(b"PK\x01\x02") + 24, 1000)
    path.write_bytes(content)


def understating_in_bzip2(path):
    understating_its_size(path, zipfile.ZIP_BZIP2)


def claiming_a_shape(path):
    gallery_with(path, "embeddings", header("<f4", (MEGABYTES << 18, 1)))


def with_endless_empty_names(path):
    gallery_with(path, "names", header("<U0", (MEGABYTES << 17,)))


@pytest.mark.parametrize(
    "read", [lambda path: Gallery.read(path, SIGNATURE), read_foreign], ids=["gallery", "weights"]
)
@pytest.mark.parametrize(
    "forge",
    [inflating, understating_its_size, understating_in_bzip2, claiming_a_shape, with_endless_empty_names],
)
def test_a_small_file_is_refused_before_it_takes_much_memory(tmp_path, forge, read):
    forge(tmp_path / "gallery.npz")
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"gallery\.npz: "):
            read(tmp_path / "gallery.npz")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 << 20


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_sound_gallery_opens(tmp_path, save):
    save(tmp_path / "gallery.npz", signature=SIGNATURE, **SOUND)
    assert Gallery.read(tmp_path / "gallery.npz", SIGNATURE).match(np.float32([1, 0]), 0.5).identity == "Zoë"
