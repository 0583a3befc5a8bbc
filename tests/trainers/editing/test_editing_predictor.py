"""Restoring files: tiles in space and time, colours, depth and masks."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn
from PIL import Image

from stepcell.datasets.imaging.bicubic import resize
from stepcell.datasets.imaging.images import read_picture
from stepcell.nets.restoration.enlarge import Bicubic
from stepcell.nets.restoration.fsrcnn import FSRCNN
from stepcell.nets.restoration.parts import Inpainter
from stepcell.runtime.errors import InputError
from stepcell.trainers.editing.config import EditingConfig, NetConfig
from stepcell.trainers.editing.predictor import EditingPredictor

VIDEO = {"job": "video", "scale": 1, "net": NetConfig(name="basicvsr")}


class Function(nn.Cell):
    """A NumPy function as a network."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def construct(self, x):
        return Tensor(self.function(x.asnumpy()).astype(np.float32))


def noise(*shape, low=0, high=256):
    return np.random.default_rng(0).integers(low, high, shape, np.uint8)


def output(predictor, planes):
    """For the network's own floats, as in a validation."""
    [(_, prediction)] = predictor.infer([predictor.prepare(planes)])
    return prediction


def predict(tmp_path, network, files, **settings):
    """The pictures that come of `files`, by their path below the output folder."""
    for name, pixels in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / name)
    written = EditingPredictor(network, EditingConfig(**settings)).predict(tmp_path / "in", tmp_path / "out")
    return {file.relative_to(tmp_path / "out").as_posix(): read_picture(file) for file in written}


def test_tiles_give_fsrcnn_the_result_of_the_whole_image():
    ms.set_seed(0)
    network, image = FSRCNN(scale=3, width=8), noise(45, 70) / 255
    tiled, whole = (EditingPredictor(network, EditingConfig(scale=3, tile=tile))(image) for tile in (32, 99))
    np.testing.assert_allclose(tiled, whole, atol=1e-5 * np.abs(whole).max())


def test_a_network_that_sees_everything_leaves_no_step_in_space_or_time():
    everything = Function(lambda x: np.full_like(x, x.mean()))
    ramp = np.indices((30, 1, 8, 200)).sum(0)
    clip = output(EditingPredictor(everything, EditingConfig(**VIDEO, tile=64, tile_frames=12)), ramp)
    # The means of neighbouring tiles differ by 40 across and by 8 in time.
    assert 0 < np.abs(np.diff(clip, axis=3)).max() <= 40 / 8 + 0.01
    assert 0 < np.abs(np.diff(clip, axis=0)).max() <= 8 / 5 + 0.01


@pytest.mark.parametrize("window", [3, 7])
def test_every_frame_of_any_clip_comes_out_once(window):
    predictor = EditingPredictor(nn.Identity(), EditingConfig(**VIDEO, tile_frames=window))
    for count in range(1, 20):
        clip = noise(count, 1, 2, 2) / 255
        np.testing.assert_allclose(output(predictor, clip), clip, atol=1e-6)


def test_frame_folders_are_clips_in_natural_order(tmp_path):
    reverse = Function(lambda clips: clips[:, ::-1])
    levels = {"a/f2.png": 10, "a/f10.png": 20, "b/f1.png": 30}
    files = {f"in/{name}": np.full((8, 8), level, np.uint8) for name, level in levels.items()}
    found = predict(tmp_path, reverse, files, **VIDEO)
    assert {name: picture.pixels.max() for name, picture in found.items()} == {
        "a/f2.png": 20,
        "a/f10.png": 10,
        "b/f1.png": 30,
    }
    with pytest.raises(InputError, match=r"f3.png is 9x8, but .*f1.png is 8x8"):
        predict(tmp_path, reverse, {"in/b/f3.png": noise(8, 9)}, **VIDEO)


def test_a_clip_is_resumed_whole_or_not_at_all(tmp_path):
    clips = []

    def mean_of_the_clip(x):
        clips.append(x.shape[1])
        return np.full_like(x, x.mean())

    def resumed(**levels):
        clips.clear()
        files = {f"in/{name[0]}/{name}.png": np.full((8, 8), levels[name], np.uint8) for name in levels}
        found = predict(tmp_path, Function(mean_of_the_clip), files, **VIDEO, resume=True)
        return [picture.pixels.max() for picture in found.values()], clips

    assert resumed(a1=10, a2=20, a3=60, b1=70) == ([30, 30, 30, 70], [3, 1])
    (tmp_path / "out/a/a3.png").unlink()
    assert resumed() == ([30, 30, 30, 70], [3])
    assert resumed(a1=40) == ([40, 40, 40, 70], [3])
    (tmp_path / "in/a/a3.png").unlink()
    assert resumed() == ([30, 30, 70], [2])
    assert resumed() == ([30, 30, 70], [])


def test_a_luma_network_changes_the_brightness_of_a_picture_that_keeps_its_colours(tmp_path):
    brighter = nn.SequentialCell(Bicubic(1, 2), Function(lambda y: y + 20 * 219 / 255**2))
    pixels = noise(9, 7, 4, low=60, high=160)
    deep = noise(5, 6).astype(np.uint16) * 100
    found = predict(tmp_path, brighter, {"in/a.png": pixels, "in/deep.png": deep}, scale=2)
    expected = resize(pixels[..., :3].transpose(2, 0, 1).astype(float), 2).transpose(1, 2, 0) + 20
    np.testing.assert_allclose(found["a.png"].pixels, expected, atol=0.51)
    assert found["a.png"].alpha.shape == (18, 14)
    assert (found["deep.png"].pixels.shape, found["deep.png"].pixels.dtype) == ((10, 12, 1), np.uint16)


@pytest.mark.parametrize("holes", [None, "masks", "masks/a_mask.png"])
def test_inpainting_fills_what_a_mask_or_transparency_marks(tmp_path, holes):
    white = Inpainter(Function(lambda x: np.ones_like(x[:, :3])))
    pixels, mask = noise(8, 8, 3), np.eye(8, dtype=np.uint8) * 255
    files = {"in/a.png": pixels if holes else np.dstack([pixels, 255 - mask]), "masks/a_mask.png": mask}
    [found] = predict(tmp_path, white, files, job="inpaint", holes=holes and str(tmp_path / holes)).values()
    np.testing.assert_array_equal(found.pixels, np.maximum(pixels, mask[..., None]))
    assert found.alpha is None


@pytest.mark.parametrize("holes", ["masks", "masks/a.png"])
def test_resuming_fills_the_holes_of_a_changed_mask(tmp_path, holes):
    white = Inpainter(Function(lambda x: np.ones_like(x[:, :3])))
    settings = {"job": "inpaint", "holes": str(tmp_path / holes), "resume": True}
    pixels, mask = noise(8, 8, 3), np.eye(8, dtype=np.uint8) * 255
    predict(tmp_path, white, {"in/a.png": pixels, "masks/a.png": 255 - mask}, **settings)
    [found] = predict(tmp_path, white, {"masks/a.png": mask}, **settings).values()
    np.testing.assert_array_equal(found.pixels, np.maximum(pixels, mask[..., None]))


@pytest.mark.parametrize(
    ("image", "mask", "message"),
    [
        (noise(8, 8), None, "no transparent pixels.*--holes"),
        (np.full((8, 8, 4), 255, np.uint8), None, "no transparent pixels.*--holes"),
        (noise(8, 8), "b.png", "has no mask for"),
        (noise(8, 8), "a.png", "is 4x4, but"),
    ],
)
def test_inpainting_without_a_fitting_mask_is_refused(tmp_path, image, mask, message):
    files = {"in/a.png": image} | ({f"masks/{mask}": noise(4, 4)} if mask else {})
    with pytest.raises(InputError, match=message):
        predict(tmp_path, nn.Identity(), files, job="inpaint", holes=mask and str(tmp_path / "masks"))
