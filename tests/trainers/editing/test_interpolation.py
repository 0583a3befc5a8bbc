"""Raising the frame rate of folders and video files."""

import numpy as np
import pytest
from mindspore import nn
from PIL import Image
from video_files import save_video, timing

from stepcell.datasets.imaging.images import read_image
from stepcell.datasets.imaging.photos import train_photos
from stepcell.trainers.configs.layers import resolve
from stepcell.trainers.editing.config import EditingConfig
from stepcell.trainers.editing.predictor import EditingPredictor

ONE, ANOTHER = (read_image(file)[100:196, 100:196] // 2 for file in train_photos()[:2])
FRAMES = [ONE, ONE + 8, ANOTHER, ANOTHER + 16]


class Blend(nn.Cell):
    def construct(self, pair):
        earlier, later = pair.chunk(2, 1)
        return (earlier + later) / 2


def predictor(**settings):
    return EditingPredictor(Blend(), resolve(EditingConfig, {"preset": "ifrnet", "tile": 64, **settings}))


@pytest.mark.parametrize("channels", [1, 3])
def test_new_frames_lie_between_the_old_but_never_across_a_cut(channels, caplog):
    expected = [ONE + level for level in (0, 2, 4, 6, 8, 8, 8, 8)]
    expected += [ANOTHER + level for level in (0, 4, 8, 12, 16, 16, 16, 16)]
    np.testing.assert_array_equal(predictor(factor=4, channels=channels)(FRAMES), expected)
    assert caplog.text.count("follows a cut") == 1


def test_a_video_keeps_its_length_and_its_sound(tmp_path):
    source = save_video(tmp_path / "a.mp4", FRAMES, sound=0.16)
    [written] = predictor().predict(source, tmp_path / "out")
    (length, times, *sound), (old_length, _, *old_sound) = timing(written), timing(source)
    assert times == pytest.approx(np.arange(8) / 50)
    assert length == pytest.approx(old_length, abs=0.002) and sound == old_sound


def test_each_folder_is_a_clip(tmp_path):
    for name, frame in {"a/1.png": ONE, "a/2.png": ONE + 8, "b/1.png": ONE + 16}.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(frame).save(tmp_path / "in" / name)
    written = predictor().predict(tmp_path / "in", tmp_path / "out")
    assert [np.median(read_image(file) - ONE) for file in written] == [0, 4, 8, 8, 16, 16]
