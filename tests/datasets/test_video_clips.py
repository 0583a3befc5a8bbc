"""Video files as clips to train on."""

import av
import numpy as np
import pytest
from distinct import distinct
from video_files import save_video

from stepcell.datasets.editing.samples import Patches, Recipe, WholeImages
from stepcell.datasets.editing.splits import PairSplits
from stepcell.datasets.imaging.images import pages, read_picture
from stepcell.datasets.imaging.video.reading import open_video
from stepcell.datasets.paired.layouts import Layout
from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import Source

VIDEO = Layout(video=True, scale=2)


def counting(path, count, side=32):
    """Frame `t` is a grey of 3t."""
    return distinct(save_video(path, [np.full((side, side, 3), 3 * t % 256, np.uint8) for t in range(count)]))


def numbers(frames):
    return np.rint(frames.mean((1, 2, 3)) * 255 / 3).astype(int).tolist()


def compressed(path, codec, options, first=0):
    """With key frames, and frames that are stored out of order. `first` below 0 trims an MP4."""
    scene = np.random.default_rng(0).integers(0, 256, (32, 100, 3), np.uint8)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, options | {"g": "12"}, width=32, height=32)
        for t in range(50):
            frame = av.VideoFrame.from_ndarray(scene[:, t : t + 32].copy(), "rgb24")
            frame.pts = first + t
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


@pytest.mark.parametrize(
    ("name", "codec", "options", "first"),
    [
        ("a.mp4", "libx264", {}, 0),
        ("a.mp4", "libx264", {}, -5),
        ("a.MOV", "libx264", {"x264-params": "open-gop=1:b-adapt=0"}, 0),
        ("a.mkv", "libx264", {"x264-params": "open-gop=1:b-adapt=0"}, 0),
        ("a.webm", "libvpx-vp9", {"cpu-used": "8"}, 0),
    ],
)
def test_frames_in_any_order_are_those_of_playing_it(tmp_path, name, codec, options, first):
    file = compressed(tmp_path / name, codec, options, first)
    played, frames = [frame.picture.pixels for frame in open_video(file).frames()], pages(file)
    assert len(frames) == len(played) == 50 + first
    for t in np.random.default_rng(0).permutation(len(frames)):
        np.testing.assert_array_equal(read_picture(frames[t]).pixels, played[t])


@pytest.mark.parametrize("forms", [("hr/{}.mp4", "lr/{}.mkv"), ("{}_gt.mov", "{}_input.mov")])
def test_videos_pair_frame_by_frame_and_are_held_out_whole(tmp_path, forms, caplog):
    for name in "ab":
        counting(tmp_path / forms[0].format(name), 45)
        counting(tmp_path / forms[1].format(name), 45, 16)
    found, recipe = PairSplits(Source(data=tmp_path), VIDEO), Recipe(scale=2, frames=3)
    assert len({*found.files(found.train)}) == len({*found.files(found.val)}) == 1
    given, target, _ = WholeImages(found.val, recipe).sample(1, np.random.default_rng(0))
    assert numbers(given) == numbers(target) == list(range(22, 45))
    patches = Patches(found.train, recipe, 8)
    for seed in range(5):
        given, target = map(numbers, patches.sample(seed, np.random.default_rng(seed)))
        assert given == target
        assert np.diff(given).tolist() in ([1, 1], [-1, -1])
    assert (patches.audit().errors, caplog.text) == ([], "")
    counting(tmp_path / forms[1].format("a"), 44, 16)
    with pytest.raises(InputError, match="has 44 frames"):
        len(PairSplits(Source(data=tmp_path), VIDEO).train)


def test_one_video_is_enough_and_a_long_hold_out_is_thinned(tmp_path):
    found = PairSplits(Source(data=counting(tmp_path / "a.mp4", 70)), VIDEO)
    assert sorted(page.index for clip in found.train + found.val for page in clip.targets) == list(range(70))
    counting(tmp_path / "b.mp4", 70)
    found = PairSplits(Source(data=tmp_path), VIDEO)
    found.most_held_out = 2
    assert (len(found.train), len(found.val)) == (3, 2)


def test_what_cannot_be_trained_on_is_named(tmp_path):
    whole = counting(tmp_path / "a.mp4", 70).read_bytes()
    with pytest.raises(InputError, match="holds videos"):
        len(PairSplits(Source(data=tmp_path), Layout()).train)
    (tmp_path / "b.mp4").write_bytes(whole[:-200])
    with pytest.raises(InputError, match=r"b\.mp4.*--skip_bad"):
        len(PairSplits(Source(data=tmp_path), VIDEO).train)
    assert len(PairSplits(Source(data=tmp_path, skip_bad=True), Layout(video=True, skip_bad=True)).train) == 2


def test_a_damaged_video_is_read_or_refused_in_a_sentence(tmp_path):
    whole = np.frombuffer(compressed(tmp_path / "a.mkv", "libx264", {}).read_bytes(), np.uint8)
    rng, refused = np.random.default_rng(0), 0
    for number in range(20):
        damaged = whole.copy()
        damaged[rng.integers(len(whole), size=200)] = 255
        (file := tmp_path / f"{number}.mkv").write_bytes(damaged.tobytes())
        try:
            assert len({read_picture(page).pixels.shape for page in pages(file)[::16]}) == 1
        except InputError:
            refused += 1
    assert refused
