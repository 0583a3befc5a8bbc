"""Small video files, made and measured with PyAV alone."""

from fractions import Fraction

import av
import numpy as np

# Kr and Kb, by the code of the colour matrix.
WEIGHTS = {1: (0.2126, 0.0722), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}


def to_yuv(rgb, matrix, full_range):
    """(H, W, 3) bytes -> (3, H, W) levels, by the standards' formulas."""
    red, blue = WEIGHTS[matrix]
    values = rgb / 255
    luma = values @ [red, 1 - red - blue, blue]
    cb, cr = (values[..., 2] - luma) / (2 - 2 * blue), (values[..., 0] - luma) / (2 - 2 * red)
    low, span, chroma = (0, 255, 255) if full_range else (16, 219, 224)
    return np.stack([low + span * luma, 128 + chroma * cb, 128 + chroma * cr])


def save_video(
    path, frames, times=None, *, sound=0, rotation=0, mirrored=False, matrix=6, tagged=True, full_range=False
):
    """`frames` (H, W, 3) without loss, at `times` in milliseconds, with `sound` seconds of a tone."""
    webm = path.suffix == ".webm"
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        codec = ("libvpx-vp9", 25, {"lossless": "1"}) if webm else ("libx264", 25, {"qp": "0"})
        video = container.add_stream(*codec, time_base=Fraction(1, 1000), pix_fmt="yuv444p")
        video.codec_context.height, video.codec_context.width = frames[0].shape[:2]
        if tagged:
            video.colorspace, video.color_range = matrix, 1 + full_range
        if rotation or mirrored:
            video.set_display_rotation(rotation, hflip=mirrored)
        audio = container.add_stream("libopus" if webm else "aac", 48000, layout="mono") if sound else None
        for number, rgb in enumerate(frames):
            planes = to_yuv(rgb, matrix, full_range).round().clip(0, 255).astype(np.uint8)
            frame = av.VideoFrame.from_ndarray(planes, "yuv444p")
            frame.pts, frame.time_base = times[number] if times else 40 * number, Fraction(1, 1000)
            container.mux(video.encode(frame))
        container.mux(video.encode(None))
        if audio:
            tone = np.sin(np.arange(round(48000 * sound), dtype=np.float32) / 20)[None] / 4
            frame = av.AudioFrame.from_ndarray(tone, "flt", "mono")
            frame.sample_rate, frame.pts = 48000, 0
            container.mux([*audio.encode(frame), *audio.encode(None)])
    return path


def timing(path):
    """The file's duration, each frame's time, and when its sound starts and what it is."""
    with av.open(str(path)) as container:
        duration, frames = container.duration / av.time_base, list(container.decode())
    sound = [frame for frame in frames if isinstance(frame, av.AudioFrame)]
    times = [frame.time for frame in frames if isinstance(frame, av.VideoFrame)]
    samples = b"".join(frame.to_ndarray().tobytes() for frame in sound)
    return duration, times, sound[0].time if sound else None, samples


def first_frame(path):
    with av.open(str(path)) as container:
        return next(container.decode(video=0))
