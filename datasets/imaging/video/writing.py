"""Writing a video with the timing, colours and tracks of another."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange

from stepcell.datasets.imaging.picture import Picture, TimedPicture
from stepcell.datasets.imaging.video.container import open_container
from stepcell.datasets.imaging.video.decoding import filter_graph
from stepcell.datasets.imaging.video.reading import EXACT, UNTAGGED, Video, rgb_format, usual_matrix
from stepcell.datasets.imaging.video.tracks import CONTAINERS, Tracks, copy_marks, kept_tags
from stepcell.runtime.errors import RunError

log = logging.getLogger(__name__)

H264, VP9, PRORES = "libx264", "libvpx-vp9", "prores_ks"
QUALITY = 90
_QUALITIES = (1, 50, 75, 90, 100)
_RATE_FACTORS = {H264: (51, 30, 23, 17, 8), VP9: (63, 40, 31, 22, 10)}  # at each of those
_OPTIONS = {
    # With B-frames, MP4 misstates the length of a clip whose frame rate varies.
    H264: {"preset": "faster", "bf": "0"},
    VP9: {"b": "0", "cpu-used": "4", "row-mt": "1"},
    PRORES: {"profile": "4444"},
}


@contextmanager
def write_video(
    path: Path, like: Video, speed_up: int = 1, quality: int | None = None, position: bool = True
) -> Iterator[Callable[[TimedPicture], None]]:
    """Yield a function that takes upright frames of one size, in order. The suffix names the container.

    Args:
        like: The video whose colours, tracks, chapters and tags it gets.
        speed_up: How many frames will be written for each of `like`'s, which refines the clock.
        quality: From 1 to 100.
        position: Whether to keep the tags that say where it was shot.
    """
    with open_container(like.path) as source:
        kind, tags = CONTAINERS[path.suffix.lower()], kept_tags(source.metadata, position)
        # MP4 has no place of its own for the tags of phones, such as com.apple.quicktime.make.
        flags = "+faststart+use_metadata_tags" if any("." in name for name in tags) else "+faststart"
        options = {"movflags": flags} if kind in ("mp4", "mov") else {}
        try:
            with av.open(str(path.absolute()), "w", kind, container_options=options) as container:
                container.metadata.update(tags)
                container.set_chapters(source.chapters())
                encoder = _Encoder(container, like, speed_up, quality or QUALITY)
                copy_marks(source.streams.best("video"), encoder.stream, position)
                tracks = Tracks(container, source, like)

                def mux(packets: list[Any]) -> None:
                    for packet in packets:
                        tracks.copy_until(packet.pts * encoder.tick)
                        container.mux(packet)

                yield lambda frame: mux(encoder.encode(frame))
                mux(encoder.encode(None))
                tracks.finish()
        except av.FFmpegError as error:
            raise RunError(
                f"The video made from {like.path} cannot be written ({error.strerror})."
            ) from error


class _Encoder:
    def __init__(self, container: Any, like: Video, speed_up: int, quality: int) -> None:
        kind = container.format.name
        self._like, self.tick = like, like.time_base / speed_up
        self._codec = (
            (PRORES if kind == "mov" else VP9) if like.transparent else VP9 if kind == "webm" else H264
        )
        options = _OPTIONS[self._codec] | {"chroma_sample_location": "left"}
        if self._codec in _RATE_FACTORS:
            options["crf"] = f"{np.interp(quality, _QUALITIES, _RATE_FACTORS[self._codec]):.0f}"
        rate = (like.rate * speed_up).limit_denominator(1001)
        self.stream = container.add_stream(self._codec, rate, options, time_base=self.tick)
        self._to_yuv: Any = None
        self._durations: dict[int, int] = {}  # of the frames that are inside the encoder

    def encode(self, frame: TimedPicture | None) -> list[Any]:
        """The packets that are ready. None asks for the last ones."""
        packets = self.stream.encode(frame and self._converted(frame))
        for packet in packets:
            packet.duration = self._durations.pop(packet.pts, 0)
        return list(packets)

    def _converted(self, frame: TimedPicture) -> av.VideoFrame:
        picture = frame.picture
        form = rgb_format(picture.pixels.dtype != np.uint8, picture.alpha is not None)
        rgb = av.VideoFrame.from_ndarray(picture.stacked(), form)
        rgb.pts, rgb.time_base = round(frame.time / self.tick), self.tick
        self._durations[rgb.pts] = round(frame.duration / self.tick)
        self._to_yuv = self._to_yuv or filter_graph(rgb, *self._describe(picture))
        self._to_yuv.push(rgb)
        return self._to_yuv.pull()

    def _describe(self, first: Picture) -> list[tuple[str, str]]:
        """Tell the encoder of the frames, and return the filters that convert them."""
        encoder, like, (height, width) = self.stream.codec_context, self._like, first.pixels.shape[:2]
        encoder.height, encoder.width, encoder.pix_fmt = height, width, self._pixel_format(first)
        encoder.sample_aspect_ratio = like.pixel_aspect
        matrix = usual_matrix(*like.stored_size) if like.matrix == UNTAGGED else like.matrix
        # Without a tag a player goes by the size, so an enlarged video may need one.
        encoder.colorspace = like.matrix if matrix == usual_matrix(height, width) else matrix
        encoder.color_range = ColorRange.JPEG if like.full_range else ColorRange.MPEG
        encoder.color_primaries, encoder.color_trc = like.primaries, like.transfer
        # Players take chroma to lie on the left pixel of its two, where swscale would put it between them.
        colours = f"out_color_matrix={matrix}:out_range={int(encoder.color_range)}:out_chroma_loc=left"
        return [("scale", f"{colours}:flags={EXACT}"), ("format", encoder.pix_fmt)]

    def _pixel_format(self, first: Picture) -> str:
        height, width = first.pixels.shape[:2]
        if self._codec == PRORES:
            return "yuva444p10le"
        if first.alpha is not None:
            return "yuva420p"
        if self._codec == H264 and (height % 2 or width % 2):
            message = "%s gives frames of %dx%d. H.264 holds odd sides only as 4:4:4, which some players cannot show."
            log.warning(message, self._like.path, width, height)
            return "yuv444p10le" if self._like.deep else "yuv444p"
        return "yuv420p10le" if self._like.deep else "yuv420p"
