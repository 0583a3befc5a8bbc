"""Headers that each version of PyAV treats in its own way."""

import av
import numpy as np
import pytest
from video_files import save_video, timing

from stepcell.datasets.imaging.video.reading import open_video
from stepcell.datasets.imaging.video.writing import write_video
from stepcell.runtime.errors import InputError

FRAMES = np.zeros((3, 16, 16, 3), np.uint8)


def replace_bytes(path, old, new):
    assert old in path.read_bytes() and len(old) == len(new)
    path.write_bytes(path.read_bytes().replace(old, new))


def test_tags_need_not_be_utf8(tmp_path):
    source = save_video(tmp_path / "a.mp4", FRAMES, sound=0.12)
    *_, sound = timing(source)
    replace_bytes(source, b"SoundHandler", "Son du café.".encode("latin-1"))
    video = open_video(source)
    with write_video(tmp_path / "b.mp4", video) as write:
        for frame in video.frames():
            write(frame)
    _, times, _, copied = timing(tmp_path / "b.mp4")
    assert len(times) == 3 and copied == sound
    with av.open(str(tmp_path / "b.mp4")) as container:
        assert container.streams.audio[0].metadata["handler_name"].startswith("Son du caf")


def test_a_codec_without_a_decoder_is_refused(tmp_path):
    replace_bytes(save_video(tmp_path / "a.mkv", FRAMES), b"V_MPEG4/ISO/AVC", b"V_MPEG9/ISO/XYZ")
    with pytest.raises(InputError, match=r"a\.mkv: .*unknown codec"):
        open_video(tmp_path / "a.mkv")
