"""16-bit pictures that use fewer bits, in denoising and editing."""

import numpy as np
import pytest
import tifffile
from mindspore import nn
from PIL import Image
from stored_models import stored_model

import stepcell
from stepcell.runtime.errors import InputError
from stepcell.trainers.denoising.predictor import DenoisingPredictor
from stepcell.trainers.editing.config import NetConfig
from stepcell.trainers.editing.predictor import EditingPredictor
from stepcell.weights.model_file import read_model

TINY = {"net.width": 4, "net.depth": 2, "patch": 8, "batch_size": 2, "steps": 1, "mode": "pynative"}
CLIP = {"job": "video", "scale": 1, "net": NetConfig(name="basicvsr")}


class White(nn.Cell):
    """Its answer shows which value was taken for white."""

    def construct(self, x):
        return x * 0 + 2


def picture(top, shape=(16, 16), seed=0):
    pixels = np.random.default_rng(seed).integers(top * 0.45, top * 0.55, shape, np.uint16)
    pixels.flat[0] = top
    return pixels


def whitener(task, **settings):
    if task == "denoising":
        return DenoisingPredictor(White(), stepcell.DenoisingConfig(**settings))
    return EditingPredictor(White(), stepcell.EditingConfig(**{"job": "restore"} | settings))


def trainer(task, verb="train", **settings):
    config = stepcell.resolve(getattr(stepcell, f"{task.title()}Config"), settings, verb)
    return getattr(stepcell, f"{task.title()}Trainer")(config, quiet=True)


def save(folder, **pictures):
    folder.mkdir(parents=True)
    for name, pixels in pictures.items():
        tifffile.imwrite(folder / f"{name}.tif", pixels, photometric="minisblack")
    return folder


@pytest.mark.parametrize("task", ["denoising", "editing"])
def test_12_bits_give_the_result_of_the_same_picture_in_floats(task):
    pixels, predictor = picture(4000), stored_model(task)
    expected = predictor(pixels / 4095).clip(0, 1) * 4095
    np.testing.assert_allclose(predictor(pixels), expected, atol=0.51)


@pytest.mark.parametrize("task", ["denoising", "editing"])
def test_a_picture_has_its_own_depth_and_a_stack_has_one(tmp_path, caplog, task):
    pictures = {"a": picture(1000), "b": picture(4095), "c": picture(4096), "d": picture(16384)}
    source = save(tmp_path / "in", **pictures, stack=np.stack([picture(200), picture(3000)]))
    stack = tifffile.imread(whitener(task).predict(source, tmp_path / "out")[-1])
    alone = [tifffile.imread(tmp_path / f"out/{name}.tif") for name in pictures]
    assert [page.max() for page in (*alone, *stack)] == [1023, 4095, 16383, 65535, 4095, 4095]
    assert [answer.max() for answer in whitener(task)(list(pictures.values()))] == [1023, 4095, 16383, 65535]
    whitener(task).predict(source / "a.tif", tmp_path / "one")
    assert "--bit_depth" not in caplog.text


def test_a_clip_has_one_depth_beyond_its_first_window(tmp_path):
    frames, predictor = [*[picture(200)] * 4, picture(3000)], whitener("editing", **CLIP, tile_frames=3)
    source = save(tmp_path / "in", **{f"f{number}": frame for number, frame in enumerate(frames)})
    written = [np.asarray(Image.open(file)) for file in predictor.predict(source, tmp_path / "out")]
    assert [frame.max() for frame in (*written, *predictor(frames))] == [4095] * 10


def test_the_flag_or_a_deep_alpha_keeps_a_dark_picture_dark():
    assert whitener("denoising", bit_depth=16)(picture(900)).max() == 65535
    opaque = np.dstack([picture(900, (8, 8, 3)), np.full((8, 8), 65535, np.uint16)])
    assert whitener("denoising")(opaque)[..., :3].max() == 65535


def test_a_dark_picture_is_not_spread_out_beyond_the_noise_that_the_model_knows():
    dark = np.random.default_rng(0).normal(6000, 10 * 257, (64, 64)).clip(0, 16000).astype(np.uint16)
    assert whitener("denoising", sigma=10.0)(dark).max() == 65535
    assert whitener("denoising", sigma=40.0)(dark).max() == 16383
    dark[0, 0] = 16383
    assert whitener("denoising", sigma=10.0)(dark).max() == 16383


@pytest.mark.parametrize("task", ["denoising", "editing"])
def test_a_set_trains_at_one_depth_which_its_model_keeps(tmp_path, task):
    data = save(
        tmp_path / "data", bright=np.full((32, 32), 4095, np.uint16), dim=np.full((32, 32), 819, np.uint16)
    )
    val = save(tmp_path / "val", dim=np.full((32, 32), 273, np.uint16))
    training = trainer(task, **TINY, data=data, val_data=val, out=tmp_path / "run")
    training.fit()
    samples, rng = training.samples("train"), np.random.default_rng(0)
    levels = {round(float(samples.sample(index, rng)[1].mean()), 3) for index in range(len(samples))}
    assert levels == {1, 0.2}
    assert training.samples("val").sample(0, rng)[1].mean() == pytest.approx(1 / 15)
    model, dim = tmp_path / "run/model.safetensors", picture(800)
    np.testing.assert_array_equal(stepcell.load(model)(dim), stepcell.load(model, bit_depth=12)(dim))


def test_a_model_of_dark_16_bit_shots_gets_them_as_dark_and_one_that_does_not_say_refuses(tmp_path):
    for split, seed in (("train", 0), ("val", 1)):
        save(tmp_path / "data" / split / "input", a=picture(3000, seed=seed))
        save(tmp_path / "data" / split / "target", a=picture(3000, seed=seed) * 20)
    settings = TINY | {"job": "restore", "net.name": "dncnn", "data": tmp_path / "data"}
    trainer("editing", **settings, out=tmp_path / "run").fit()
    path, dark = tmp_path / "run/model.safetensors", picture(3000)
    expected = stepcell.load(path, bit_depth=16)(dark)
    np.testing.assert_array_equal(stepcell.load(path)(dark), expected)

    model = read_model(path)[0]
    model.facts.clear()
    silent = model.write(tmp_path / "silent.safetensors", read_model(path)[1])
    with pytest.raises(InputError, match=r"only 12 of its 16 bits.*--bit_depth 16"):
        stepcell.load(silent)(dark)
    np.testing.assert_array_equal(stepcell.load(silent, bit_depth=16)(dark), expected)
