"""Through a network that changes nothing, a video's times, sound, marks and colours come back."""

import io
import re
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from identity import passed_through
from PIL import Image
from stored_models import stored_model
from video_files import first_frame

import stepcell

TICK = Fraction(1, 50)
FORCED = av.stream.Disposition.forced


def scene(number=0, size=(32, 48)):
    coarse = np.random.default_rng(number).integers(40, 215, (3, 4, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize(size[::-1], Image.BICUBIC))


def film(
    path, frames, ticks=None, codec="libx264", form="yuv420p", sound=None, kind=None, setup=None, **options
):
    """`frames` at `ticks` of 1/50 s, by default 25 a second, with a tone in the codec `sound`."""
    ticks = ticks or range(0, 2 * len(frames), 2)
    with av.open(str(path), "w", kind) as container:
        video = container.add_stream(
            codec, 25, options, pix_fmt=form, bit_rate=0 if "x264" in codec else 10**7
        )
        video.codec_context.time_base = (
            Fraction(1, 25) if codec == "mpeg2video" or path.suffix == ".avi" else TICK
        )
        video.codec_context.height, video.codec_context.width = frames[0].shape[:2]
        audio = sound and container.add_stream(sound, 48000, layout="mono", bit_rate=128000)
        more = (setup and setup(container)) or []
        for tick, pixels in zip(ticks, frames, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgba" if pixels.shape[2] == 4 else "rgb24")
            frame.pts, frame.time_base = tick, TICK
            more += video.encode(frame)
        more += video.encode(None)
        if audio:
            tone = np.sin(np.arange(960 * (ticks[-1] + 2)) / 11)[None] * 9000
            frame = av.AudioFrame.from_ndarray(tone.astype(np.int16), "s16", "mono")
            frame.sample_rate, frame.pts = 48000, 0
            more += audio.encode(frame) + audio.encode(None)
        container.mux(sorted(more, key=lambda packet: packet.dts * packet.time_base))
    return path


def watched(path, sound=True):
    """The frames and their times, and the sound and its start."""
    with av.open(str(path)) as container:
        tracks = [container.streams.video[0], *container.streams.audio[: int(sound)]]
        decoded = list(container.decode(*tracks))
    frames, sounds = ([f for f in decoded if isinstance(f, kind)] for kind in (av.VideoFrame, av.AudioFrame))
    samples = [
        f.to_ndarray()[0] / (32768 if "16" in f.format.name else 2**31 if "32" in f.format.name else 1)
        for f in sounds
    ]
    pixels = [frame.to_ndarray(format="rgb24").astype(int) for frame in frames]
    return (
        pixels,
        np.array([f.time for f in frames]),
        np.concatenate(samples or [[]]),
        sounds[0].time if sounds else 0,
    )


def subtitled(container, codec):
    """A line from 0 to 0.1 s, in a forced French track."""
    with av.open(io.BytesIO(b"1\n00:00:00,000 --> 00:00:00,100\nSalut\n\n"), format=codec) as text:
        track = container.add_stream_from_template(text.streams[0])
        track.metadata["language"], track.disposition = "fra", int(FORCED)
        packet = next(text.demux())
        packet.stream = track
    return [packet]


@pytest.mark.parametrize(
    ("suffix", "codec", "sound"),
    [
        (".mp4", "libx264", "aac"),
        (".mov", "libx264", "adpcm_ima_qt"),
        (".mov", "mpeg4", "pcm_mulaw"),
        (".mkv", "libx264", "flac"),
        (".webm", "libvpx-vp9", "libopus"),
    ],
)
@settings(max_examples=3)
@given(
    steps=st.lists(st.integers(1, 9), min_size=3, max_size=6),
    title=st.text("aZ9é写", min_size=1, max_size=9),
    language=st.sampled_from(["deu", "jpn"]),
)
def test_times_sound_and_marks(tmp_path_factory, suffix, codec, sound, steps, title, language):
    def marks(path):
        with av.open(str(path)) as container:
            chapters = [(c["start"] * c["time_base"], c["metadata"]["title"]) for c in container.chapters()]
            tracks = [(s.type, s.language, s.disposition) for s in container.streams if s.type != "data"]
            texts = [bytes(p) for p in container.demux() if p.stream.type == "subtitle"]
            return chapters, tracks, texts, container.metadata["title"], container.metadata["creation_time"]

    def describe(container):
        container.metadata.update(title=title, creation_time="2001-02-03T04:05:06.000000Z")
        container.streams.audio[0].metadata["language"] = language
        spans = [{"id": n + 1, "start": n, "end": n + 1, "time_base": TICK} for n in range(2)]
        container.set_chapters([span | {"metadata": {"title": f"{title}{span['id']}"}} for span in spans])
        return subtitled(container, "srt") if suffix == ".mkv" else []

    folder, ticks = tmp_path_factory.mktemp("film"), np.cumsum([0, *steps]).tolist()
    source = film(
        folder / f"a{suffix}", list(map(scene, ticks)), ticks, codec, sound=sound, setup=describe, bf="0"
    )
    [result] = passed_through(source, folder / "out", quality=100)
    assert result.suffix == suffix and marks(result) == marks(source)
    (pixels, *timing), (expected, *expected_timing) = watched(result), watched(source)
    assert np.abs(np.subtract(pixels, expected)).mean() < 2.5
    for found, stated in zip(timing, expected_timing, strict=True):
        np.testing.assert_allclose(found, stated, atol=1e-3)


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.webm", "libvpx-vp9")])
def test_chroma_lies_on_the_left_pixel_and_stays_there(tmp_path, name, codec):
    def blue_slope(path):
        """Cb at the middle samples, and its step from one to the next."""
        plane = first_frame(path).planes[1]
        row = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[4, 4:12].astype(float)
        return row.mean(), np.diff(row).mean()

    ramp = np.dstack([np.full((16, 32, 2), 100), np.arange(32)[None].repeat(16, 0) * 8]).astype(np.uint8)
    exact = {"qp": "0"} if codec == "libx264" else {"lossless": "1"}
    source = film(tmp_path / name, [ramp], None, codec, "yuv444p", **exact)
    on_the_left = first_frame(source).to_ndarray()[1, 8, 8:24:2].mean()
    for generation in range(3):
        [source] = passed_through(source, tmp_path / f"{generation}", quality=100)
        level, step = blue_slope(source)
        assert abs(level - on_the_left) < step / 8  # a quarter of a pixel


@pytest.mark.parametrize(
    ("name", "kind", "codec", "form", "sound", "suffix"),
    [
        ("a.avi", None, "mjpeg", "yuvj420p", "pcm_mulaw", ".mkv"),
        ("a.avi", None, "mpeg4", "yuv420p", "mp3", ".mp4"),
        ("a.MTS", "mpegts", "libx264", "yuv420p", "ac3", ".mp4"),
        ("a.mpg", None, "mpeg2video", "yuv420p", "mp2", ".mkv"),
        ("a.wmv", None, "wmv2", "yuv420p", "wmav2", ".mkv"),
        ("a.jpg", "matroska", "libx264", "yuv420p", "aac", ".mp4"),
        ("a.webm", "mp4", "libx264", "yuv420p", "aac", ".mp4"),
    ],
)
def test_other_containers_and_wrong_suffixes(tmp_path, name, kind, codec, form, sound, suffix):
    frames = [scene(number) for number in range(8)]
    source = film(tmp_path / name, frames, None, codec, form, sound, kind, bf="2" if "mpeg" in codec else "0")
    [result] = passed_through(tmp_path, tmp_path / "out")
    (pixels, times, samples, start), expected = watched(result), watched(source)
    assert result.suffix == suffix and np.abs(np.subtract(pixels, frames)).mean() < 6
    np.testing.assert_allclose(np.diff(times), 0.04, atol=0.002)
    length = min(len(samples), len(expected[2]))  # MP4 hides an encoder's first samples, and AVI cannot.
    assert length > len(expected[2]) - 1200
    # Matroska rounds the last packet's length to a millisecond.
    ends = [np.s_[:length]] if kind == "matroska" else []
    assert any(np.allclose(samples[end], expected[2][end], atol=1e-3) for end in [np.s_[-length:], *ends])
    assert abs(times[0] - start) < 0.1


def test_a_picture_under_a_videos_name_is_a_picture(tmp_path):
    Image.fromarray(scene()).save(tmp_path / "a.mp4", "PNG")
    np.testing.assert_array_equal(Image.open(passed_through(tmp_path, tmp_path / "out")[0]), scene())


@pytest.mark.parametrize(
    "text", ["#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nb.ts\n", "ffconcat version 1.0\nfile b.ts"]
)
@pytest.mark.parametrize("name", ["a.mp4", "a.m3u8"])
def test_a_playlist_is_refused(tmp_path, name, text):
    film(tmp_path / "b.ts", [scene()] * 3)
    (tmp_path / name).write_text(text)
    with pytest.raises(stepcell.InputError, match="is a playlist"):
        passed_through(tmp_path / name, tmp_path / "out")


@pytest.mark.parametrize("b_frames", ["0", "2"])
def test_parts_with_clocks_of_their_own_follow_each_other_in_step(tmp_path, b_frames):
    part = film(tmp_path / "part.ts", [scene(number) for number in range(12)], sound="ac3", bf=b_frames)
    (tmp_path / "a.mts").write_bytes(3 * part.read_bytes())
    [result] = passed_through(tmp_path / "a.mts", tmp_path / "out")
    (_, times, samples, _), (_, once, sound, start) = watched(result), watched(part)
    assert (len(times), len(samples)) == (36, 3 * len(sound)) and 0.039 < np.diff(times).min() < np.diff(
        times
    ).max() < 0.08
    with av.open(str(result)) as container:
        starts = [float(packet.pts * packet.time_base) for packet in container.demux(audio=0) if packet.size]
    np.testing.assert_allclose(times[::12] - starts[:: len(starts) // 3], once[0] - start, atol=0.002)


def test_frames_of_other_sizes_are_neither_shrunk_nor_distorted(tmp_path):
    parts = [
        film(tmp_path / f"{h}.ts", [scene(0, (h, w))] * 5, bf="0") for h, w in ((16, 24), (32, 48), (48, 32))
    ]
    (tmp_path / "a.mts").write_bytes(b"".join(part.read_bytes() for part in parts))
    pixels, *_ = watched(passed_through(tmp_path / "a.mts", tmp_path / "out")[0])
    assert np.shape(pixels) == (15, 48, 48, 3) and pixels[0][:6].mean() < 3
    for found, expected in (
        (pixels[0][8:40], scene()),
        (pixels[5][8:40], scene()),
        (pixels[10][:, 8:40], scene(0, (48, 32))),
    ):
        assert np.abs(found - expected).mean() < 8


@pytest.mark.parametrize(
    ("name", "codec", "form"), [("a.webm", "libvpx-vp9", "yuva420p"), ("a.mov", "png", "rgba")]
)
def test_transparency(tmp_path, name, codec, form):
    alpha = np.zeros((32, 48), np.uint8)
    alpha[8:24, 16:32] = 255
    [result] = passed_through(
        film(tmp_path / name, [np.dstack([scene(), alpha])] * 2, None, codec, form), tmp_path / "out"
    )
    with av.open(str(result)) as container:
        decoder = (
            av.CodecContext.create(codec, "r") if name == "a.webm" else container.streams[0].codec_context
        )
        [frame, _] = (frame for packet in container.demux() for frame in decoder.decode(packet))
    assert np.abs(frame.to_ndarray(format="rgba")[..., 3] - alpha.astype(int)).mean() < 2


def test_interlaced_frames_lose_their_combing(tmp_path):
    fields = [np.roll(scene(1), 6 * number, 1) for number in range(12)]
    woven = [np.where(np.arange(32)[:, None, None] % 2, fields[n + 1], fields[n]) for n in range(0, 12, 2)]
    source = film(
        tmp_path / "a.mts", woven, kind="mpegts", crf="5", flags="+ildct", **{"x264-params": "tff=1"}
    )
    pixels, times, *_ = watched(passed_through(source, tmp_path / "out")[0])
    combing = [np.abs(np.diff(np.array(frames, int), 2, 1)).mean() for frames in (pixels, woven)]
    assert len(times) == 6 and combing[0] < combing[1] / 4


@pytest.mark.parametrize("skip_bad", [False, True])
@pytest.mark.parametrize(
    ("suffix", "harm"),
    [(".mp4", "zeros"), (".mkv", "zeros"), (".mkv", "cut"), (".mkv", "end"), (".ts", "cut")],
)
def test_damage_is_named_by_its_time(tmp_path, suffix, harm, skip_bad, caplog):
    source = film(tmp_path / f"a{suffix}", list(map(scene, range(60))), sound="ac3", bf="0", g="1", qp="0")
    with av.open(str(source)) as container:
        places = [packet.pos for packet in container.demux(video=0)]
    content, start, end = source.read_bytes(), places[25] - (8 if suffix == ".mkv" else 0), places[28]
    middle = {"zeros": bytes(end - start) + content[end:], "cut": content[end:], "end": b""}[harm]
    source.write_bytes(content[:start] + middle)
    named = rf"a\{suffix}: is damaged: its frames from (0\.9|1\.0)\d to"
    if not skip_bad:
        with pytest.raises(stepcell.InputError, match=f"{named}.*--skip_bad"):
            passed_through(source, tmp_path / "out")
        return
    pixels, times, *_ = watched(passed_through(source, tmp_path / "out", skip_bad=True)[0], sound=False)
    assert re.search(named, caplog.text) and 24 <= len(times) < 60
    for time, frame in zip(times[[0, -1]] - times[0], (pixels[0], pixels[-1]), strict=True):
        assert np.abs(frame - scene(round(25 * time))).mean() < 6


def test_a_frame_past_the_limit_is_refused_undecoded(tmp_path, monkeypatch):
    monkeypatch.setattr("stepcell.datasets.imaging.video.container.MAX_PIXELS", 1000)
    monkeypatch.setattr("stepcell.datasets.imaging.video.reading.decoded", None)
    with pytest.raises(stepcell.InputError, match="frames of 48x32 exceed the limit"):
        passed_through(film(tmp_path / "a.mp4", [scene()]), tmp_path / "out")


def test_an_annotated_video_tells_no_position(tmp_path):
    def locate(container):
        container.metadata.update(location="+48.1375+011.5750/", title="Mine")

    source = film(tmp_path / "a.mp4", [scene()], setup=locate)
    drawn, _ = stored_model("detection").predict(source, tmp_path / "drawn")
    for file, tells in ((drawn, False), (passed_through(source, tmp_path / "out")[0], True)):
        with av.open(str(file)) as container:
            assert ("location" in container.metadata, container.metadata["title"]) == (tells, "Mine")
