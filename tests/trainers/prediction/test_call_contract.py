"""One picture, in every form that `stepcell.load(...)` takes, for each task."""

import json
import pickle

import attrs
import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from stored_models import STORED
from stored_models import stored_model as model

import stepcell
from stepcell.metrics.boxes import Detections

TASKS = ("denoising", "editing", "pose", "face", "detection")


def blocks(height, width, channels=3, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)
    return np.ascontiguousarray(coarse[np.arange(height) // 4][:, np.arange(width) // 4].squeeze())


def values(task, answer):
    """An answer as numbers. Those of an image are from 0 to 1, without alpha."""
    if task == "detection":
        return np.column_stack([answer.boxes, answer.scores, answer.labels])
    if task in ("pose", "face"):
        return answer.keypoints if task == "pose" else answer.embeddings
    array = np.asarray(answer)
    return np.atleast_3d(array)[..., :3] / (np.iinfo(array.dtype).max if array.dtype.kind == "u" else 1)


@pytest.mark.parametrize("task", TASKS)
@settings(max_examples=2, deadline=None, derandomize=True, database=None)
@given(height=st.integers(5, 40), width=st.integers(5, 40), seed=st.integers(0, 99))
@pytest.mark.parametrize("channels", [1, 3])
def test_every_form_of_a_picture_gives_the_same_answer(task, channels, tmp_path_factory, height, width, seed):
    pixels, path = blocks(height, width, channels, seed), tmp_path_factory.mktemp("forms") / "a.png"
    turned, exif = path.with_name("turned.png"), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels).save(path)
    Image.fromarray(np.rot90(pixels)).save(turned, exif=exif)
    other = (
        pixels[..., None] if channels == 1 else np.dstack([pixels, np.full((height, width), 255, np.uint8)])
    )
    forms = [path, str(turned), Image.fromarray(pixels), Image.open(turned), other]
    forms += [pixels.astype(np.uint16) * 257, pixels / 255, (other / 255).astype(np.float32)]

    expected = values(task, model(task)(pixels))
    for form, answer in zip(forms, model(task)(forms), strict=True):
        found = values(task, answer)
        if task in ("denoising", "editing"):
            np.testing.assert_allclose(found.clip(0, 1), expected, atol=0.51 / 255)
            assert isinstance(answer, Image.Image) == isinstance(form, Image.Image)
            if isinstance(form, np.ndarray):
                assert (answer.dtype, answer.shape[2:]) == (form.dtype, form.shape[2:])
        else:
            np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("image", "message"),
    [
        (blocks(16, 16) / 127.5 - 1, "from 0 to 1"),
        (blocks(16, 16).astype(np.float32), "from 0 to 1"),
        (blocks(16, 16) * 257.0, "from 0 to 1"),
        (np.full((8, 8), np.nan), "NaN"),
        (blocks(8, 8).astype(np.int64), "int64"),
        (blocks(8, 9).transpose(2, 0, 1), "channels come first"),
        (np.zeros((2, 8, 8, 3), np.uint8), "list"),
        (np.zeros((0, 8, 3), np.uint8), "not .0, 8, 3"),
        (None, "NoneType"),
        ("missing.png", "missing.png"),
    ],
)
def test_what_could_be_misread_is_refused(task, image, message):
    with pytest.raises(stepcell.InputError, match=message):
        model(task)(image)


@pytest.mark.parametrize("task", ["pose", "face"])
def test_poses_and_faces_are_records_that_count_their_objects(task):
    image = blocks(20, 30)
    [(_, plain)] = model(task).infer([model(task).prepare(image)])
    result = model(task)(image)
    assert len(result) == 1 and result and not isinstance(result, np.ndarray)
    np.testing.assert_array_equal(values(task, result), [plain])
    assert pickle.loads(pickle.dumps(result)).to_json() == result.to_json()
    assert not attrs.evolve(result, **{"keypoints" if task == "pose" else "embeddings": plain[None][:0]})


@pytest.mark.parametrize("task", ["pose", "face"])
def test_a_dark_picture_of_16_bits_is_as_dark_in_an_array_as_in_a_file(task, tmp_path):
    dark = blocks(20, 30).astype(np.uint16)
    cv2.imwrite(str(tmp_path / "dark.png"), dark[..., ::-1])
    from_array, from_file = model(task)([dark, tmp_path / "dark.png"])
    np.testing.assert_array_equal(from_array.image, from_file.image)
    assert from_array.image.max() <= 1


@pytest.mark.parametrize("task", ["pose", "face", "detection"])
def test_12_bits_are_not_read_as_black(task, tmp_path):
    pixels = blocks(20, 30)
    deep = np.rint(pixels / 255 * 4095).astype(np.uint16)
    cv2.imwrite(str(tmp_path / "deep.png"), deep[..., ::-1])
    with pytest.raises(stepcell.InputError, match="--bit_depth 12"):
        model(task)(deep)
    with pytest.raises(stepcell.InputError, match=r"deep\.png.*--bit_depth 12"):
        model(task).predict(tmp_path / "deep.png", tmp_path / "out")
    told = stepcell.load(STORED / task / "model.safetensors", bit_depth=12)
    np.testing.assert_array_equal(told(deep).image, pixels)


@pytest.mark.parametrize("task", ["pose", "face", "detection"])
def test_results_have_names_a_picture_and_json(task):
    image = blocks(60, 90)
    result = model(task)(image)
    if task == "pose":
        result = attrs.evolve(result, joint_threshold=0)
    if task == "detection":
        assert isinstance(result, Detections)
        result = result.above(0)
    records = json.loads(result.to_json())
    assert len(records) == len(result.names) > 0
    np.testing.assert_allclose([record["box"] for record in records], result.boxes, atol=0.01)
    assert result.plot().shape == image.shape and (result.plot() != image).any()
    np.testing.assert_array_equal(image, blocks(60, 90))
