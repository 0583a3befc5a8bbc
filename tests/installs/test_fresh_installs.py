"""A fresh install works at both ends of what setup.cfg allows."""

import functools
import http.server
import json
import shutil
import threading
import zipfile

import numpy as np
import pytest
import tifffile
from commands import ROOT
from declared import BASE, lower_bound
from installation import Installation
from packaging.utils import canonicalize_name
from packaging.version import Version
from PIL import Image
from video_files import save_video, timing

from stepcell.datasets.imaging.photos import train_photos
from stepcell.trainers.doctor.miniatures import MINIATURES
from stepcell.trainers.tasks import TASKS
from stepcell.weights.model_file import read_model

pytestmark = pytest.mark.slow

LOWEST = pytest.param(("3.10", "lowest-direct"), id="3.10-lowest", marks=pytest.mark.xdist_group("lowest"))
NEWEST = pytest.param(("3.12", "highest"), id="3.12-newest", marks=pytest.mark.xdist_group("newest"))
# Quick tests of what leans most on other libraries: the readers and writers of files, and the flags.
LIBRARY_TESTS = (
    "datasets/test_image_formats.py",
    "datasets/test_images.py",
    "datasets/test_video_clips.py",
    "datasets/test_video_files.py",
    "datasets/test_video_headers.py",
    "weights/test_foreign.py",
    "trainers/test_settings.py",
    "weights/test_weight_sources.py",
)
IMPORT_EVERY_MODULE = """
import importlib, importlib.metadata

for file in importlib.metadata.files("stepcell"):
    if file.suffix == ".py" and file.stem != "__main__":
        name = ".".join(file.with_suffix("").parts).removesuffix(".__init__")
        try:
            print(importlib.import_module(name).__file__)
        except ModuleNotFoundError as error:
            if not (name.startswith("stepcell.runtime.export.") and error.name == "onnxruntime"):
                raise
"""


@pytest.fixture(scope="module", params=[LOWEST, NEWEST])
def installed(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    yield Installation(folder, *request.param)
    shutil.rmtree(folder / "venv")  # gigabytes, which pytest would keep


@pytest.fixture
def served_photos(tmp_path):
    """The address of a zip file on loopback."""
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        for photo in train_photos():
            archive.write(photo, photo.name)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/photos.zip"
        server.shutdown()


def train(installed, task, out, *flags):
    """Three steps of the task's smallest network. Returns the model's file."""
    (settings := out.with_suffix(".yaml")).write_text(json.dumps(MINIATURES[task][1]))
    installed.stepcell(task, "--config", settings, "--steps", 3, "--out", out, *flags)
    last = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["step"] == 3 and np.isfinite(last["loss"])
    assert read_model(out / "best.safetensors")[0].task == task
    return out / "best.safetensors"


@pytest.mark.parametrize("installed", [LOWEST], indirect=True)
def test_the_lower_bounds_are_what_is_installed(installed):
    """A bound that another package overrules, or that names no release, would never be run."""
    versions = installed.versions()
    found = {package.name: Version(versions[canonicalize_name(package.name)]) for package in BASE}
    assert found == {package.name: lower_bound(package) for package in BASE}


def test_every_module_is_imported_from_the_installation(installed):
    files = installed.run(installed.python, "-c", IMPORT_EVERY_MODULE).splitlines()
    assert len(files) > 200 and all(file.startswith(str(installed.folder)) for file in files)


@pytest.mark.parametrize("task", TASKS)
def test_a_task_trains_and_predicts_on_pictures_and_video(installed, task, tmp_path):
    weights, inputs, out = train(installed, task, tmp_path / "run"), tmp_path / "inputs", tmp_path / "out"
    pixels = np.array(Image.open(train_photos()[0]).resize((48, 48)))
    save_video(inputs / "clip.mp4", [pixels] * 3, sound=0.12)
    Image.fromarray(pixels).save(inputs / "photo.png")
    tifffile.imwrite(inputs / "scan.tif", pixels, compression="lzw")
    installed.stepcell(task, "predict", "--weights", weights, "--input", inputs, "--out", out)
    if records := list(out.glob("*.json")):
        assert "photo.png" in records[0].read_text() and "scan.tif" in records[0].read_text()
    else:
        np.testing.assert_array_equal(Image.open(out / "scan.tif"), Image.open(out / "photo.png"))
    [clip] = out.rglob("clip.mp4")
    (*times, sound), (*given_times, given_sound) = timing(clip)[1:], timing(inputs / "clip.mp4")[1:]
    # An older FFmpeg keeps the padding of the last packet of sound, which a newer one trims.
    assert times == given_times and sound.startswith(given_sound) and len(sound) < len(given_sound) + 4 * 1024


def test_data_is_read_over_http(installed, served_photos, tmp_path):
    train(installed, "denoising", tmp_path / "run", "--data", served_photos)
    fetched = {file.name: file.read_bytes() for file in installed.folder.glob("cache/data/*/*")}
    assert fetched == {photo.name: photo.read_bytes() for photo in train_photos()}


def test_doctor_passes(installed):
    table = installed.stepcell("doctor", "--tasks", "denoising")
    verdicts = {line[:21].strip(): line[21:29].strip() for line in table.splitlines()}
    assert [verdicts[name] for name in ("compiler", "all-reduce", "denoising")] == ["ok"] * 3, table


def test_files_and_flags_are_read_as_in_the_checkout(installed):
    tools = installed.folder / "tools"  # apart, so that the other tests see a plain installation
    installed.install("--target", tools, "pytest", "hypothesis")
    installed.run(
        *(installed.python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-o", "pythonpath=tests/support"),
        *("--basetemp", installed.folder / "scratch", *(ROOT / "tests" / name for name in LIBRARY_TESTS)),
        PYTHONPATH=str(tools),
        STEPCELL_DATA="",
    )
