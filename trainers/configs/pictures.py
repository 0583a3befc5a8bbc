"""The settings of a task whose `predict` reads and writes pictures and video."""

import math
import re

from attrs import field, frozen
from attrs.validators import ge, le, optional

from stepcell.trainers.configs.base import PREDICTING, RUN_ONLY, Format, TrainConfig, read_by

_SIZE = re.compile(r"(?P<width>\d*)[x×*](?P<height>\d*)")  # noqa: RUF001
_TIMES, _LARGEST_FACTOR = re.compile(r"([\d.]+)x|x([\d.]+)"), 16  # `2x` is a factor, and `1920x` a width


@frozen(kw_only=True)
class PictureConfig(TrainConfig):
    """Settings of a task on pictures.

    Args:
        tile: Run larger pictures in overlapping tiles of this side. By default a picture is run whole if that takes
            under 4 GB.
        quality: Of the JPEG, WebP and video files that `predict` writes, from 1 to 100. By default JPEG has 95,
            video 90, and WebP loses nothing.
        resize: The size of the pictures that `predict` writes: a factor on the input's, as `2` or `50%`, or a
            box to fit, as `1920x1080`, `1920x` or `x1080`.
        keep_gps: Leave the GPS position in annotated pictures and in the copies that go with labels.
    """

    format: Format = field(default="mindir", metadata=read_by("predict export convert"))
    tile: int | None = field(
        default=None, validator=optional(ge(1)), metadata=RUN_ONLY | read_by("train eval predict export")
    )
    quality: int | None = field(default=None, validator=optional([ge(1), le(100)]), metadata=PREDICTING)
    resize: str | None = field(default=None, metadata=PREDICTING)
    keep_gps: bool = field(default=False, metadata=PREDICTING)

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        final_size(self.resize, 1, 1)


def untiled(config: PictureConfig, attribute: object, tile: int | None) -> None:
    """The validator of `tile` in a task whose network sees small crops."""
    if tile is not None:
        raise ValueError(
            f"'tile' does not apply to {config.TASK}, whose network sees one small crop at a time"
        )


def final_size(resize: str | float | None, height: int, width: int) -> tuple[int, int] | None:
    """The height and width that `--resize` asks for, from the input's. The picture keeps its shape."""
    if resize is None:
        return None
    text = str(resize).lower().replace(" ", "")
    try:
        if (times := _TIMES.fullmatch(text)) and float(times[1] or times[2]) <= _LARGEST_FACTOR:
            factor = float(times[1] or times[2])
        elif (box := _SIZE.fullmatch(text)) and any(box.groups()):
            factor = min(
                int(box[name]) / side for name, side in (("width", width), ("height", height)) if box[name]
            )
        else:
            factor = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        factor = 0
    if not 0 < factor < math.inf:
        raise ValueError(
            f"'resize' takes a factor, as 2 or 50%, or a size, as 1920x1080 or 1920x, not {resize}"
        )
    return max(round(height * factor), 1), max(round(width * factor), 1)
