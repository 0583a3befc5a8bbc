"""The sample that a task's `build_augmentation` works on, and the checks on what the user's function returns."""

import copy
import functools
import inspect
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.runtime.errors import InputError

log = logging.getLogger(__name__)

IGNORED = -1  # the class of a crowd region, and of a pixel that does not count

# A float picture beyond these has been normalised, or scaled to 255. Within them it is only clipped.
_LOWEST, _HIGHEST = -1.5, 16.0
_SAME_COLOUR = 0.03  # of white: a contrast change about each patch's own mean stays within it
# A library's pipeline is seeded and then called, and the black box makes batches beside the loader's thread.
_ONE_AT_A_TIME = threading.RLock()


@attrs.frozen(eq=False)
class LabelledPicture:
    """A training picture and its labels, in the picture's pixels. What a task does not have is None.

    Args:
        picture: (H, W, 3) RGB or (H, W, 1) grey: uint8, or float32 from 0 to 1 in denoising and editing.
        boxes: (N, 4): x1, y1, x2, y2. The picture spans 0 to W.
        labels: (N,): the class of each box, from 0, and -1 for a crowd region. Without boxes, (1,): the
            class of the picture.
        joints: (N, K, 3): x, y, and 0 where the joint is not labelled. Pixel centres lie at 0 to W - 1.
        mask: (H, W): the class of each pixel, and -1 where it does not count.
    """

    picture: NDArray[Any]
    boxes: NDArray[Any] | None = None
    labels: NDArray[Any] | None = None
    joints: NDArray[Any] | None = None
    mask: NDArray[Any] | None = None

    def replace(self, **changes: Any) -> "LabelledPicture":
        """A copy with other values for some fields."""
        return attrs.evolve(self, **changes)


Augment = Callable[[LabelledPicture, np.random.Generator], LabelledPicture]


def augmented(sample: LabelledPicture, augment: Augment | None, rng: np.random.Generator) -> LabelledPicture:
    """`augment(sample, rng)`, checked. Without one, the sample, and nothing is drawn from `rng`.

    The function works on a copy. The result has the sample's fields, and its picture the sample's type and
    channels. Boxes are clipped to the picture, and those left empty are dropped. Joints outside it are unlabelled.
    """
    if augment is None:
        return sample
    result = _call(augment, copy.deepcopy(sample), rng)
    picture = _picture(_array(result, "picture"), sample.picture)
    size = picture.shape[1::-1]
    boxes = None if sample.boxes is None else _boxes(_array(result, "boxes"), size)
    count = 1 if boxes is None else len(boxes)
    fields = {"boxes": boxes}
    if sample.labels is not None:
        fields["labels"] = _classes(result, "labels", (count,), sample.labels.dtype)
    if sample.joints is not None:
        fields["joints"] = _joints(_array(result, "joints", (count, *sample.joints.shape[1:])), size)
    if boxes is not None:
        kept = (boxes[:, 2:] > boxes[:, :2]).all(1)
        fields = {name: values[kept] for name, values in fields.items() if values is not None}
    if sample.mask is not None:
        fields["mask"] = _classes(result, "mask", picture.shape[:2], sample.mask.dtype)
    return LabelledPicture(picture, **fields)


def augmented_alike(
    patches: Sequence[LabelledPicture], augment: Augment, rng: np.random.Generator, grid: int = 1
) -> list[LabelledPicture]:
    """Aligned patches of one size, such as a pair or the frames of a clip, each changed with the same draws.

    They keep their size: a larger result is cropped to its middle, at a multiple of `grid`, and a smaller
    one is mirrored to fill it. If the change follows what a patch shows, and so differs between them, none is made.
    """
    first, last, start = patches[0], patches[-1], copy.deepcopy(rng)
    results = [augmented(first, augment, rng)]
    if len(patches) > 1:
        # Under one change for all, each pixel of half one patch and half another ends as it does in its own.
        half = len(first.picture) // 2
        halves = first.replace(picture=np.vstack([first.picture[:half], last.picture[half:]]))
        mixed, again, *rest = (augmented(one, augment, copy.deepcopy(start)) for one in (halves, *patches))
        if not np.array_equal(again.picture, results[0].picture):
            raise hook_error(
                "gave two results for one picture and one `rng`, so an input would not match its target. "
                "Take all randomness from `rng`, or seed the library from it in each call."
            )
        if any(result.picture.shape != again.picture.shape for result in (mixed, *rest)):
            raise hook_error(
                "gave an input and its target different sizes. Let no crop depend on what a picture shows."
            )
        results += rest
        gaps = np.minimum(abs(mixed.picture - again.picture), abs(mixed.picture - rest[-1].picture))
        if (gaps > _SAME_COLOUR).mean() > 0.25:
            _warn_of_unequal_changes()
            return list(patches)
    size = first.picture.shape[:2]
    return [
        LabelledPicture(
            _fitted(result.picture, size, grid),
            mask=None if result.mask is None else _fitted(result.mask, size, grid),
        )
        for result in results
    ]


def require_classes(labels: NDArray[Any], count: int, lowest: int = IGNORED) -> None:
    """Refuse classes that the network has no output for. MindSpore's losses would crash on them."""
    if len(unknown := labels[(labels < lowest) | (labels >= count)]):
        raise hook_error(f"returned the class {unknown[0]}. Keep to the data's, which are 0 to {count - 1}.")


def hook_error(message: str) -> InputError:
    return InputError(f"build_augmentation: {message}")


@functools.cache  # to say it once
def _warn_of_unequal_changes() -> None:
    log.warning(
        "build_augmentation: changes some pairs or clips by what each picture shows, as equalising does. "
        "Their pictures would no longer match, so those train unchanged."
    )


def _call(augment: Augment, sample: LabelledPicture, rng: np.random.Generator) -> LabelledPicture:
    try:
        with _ONE_AT_A_TIME:
            result = augment(sample, rng)
    except Exception as error:
        if _takes_two_arguments(augment):
            raise
        raise hook_error(
            f"returned a {type(augment).__name__} that failed on (sample, rng): {error}. Return a function "
            "of those two, and call any library's transform inside it."
        ) from error
    if not isinstance(result, LabelledPicture):
        raise hook_error(
            f"its function returned a {type(result).__name__}. Return `sample.replace(picture=...)`."
        )
    return result


def _takes_two_arguments(function: Any) -> bool:
    """`*args` does not count: a library's pipeline has it, and then refuses what it gets."""
    try:
        return len(inspect.signature(function).bind(None, None).arguments) == 2
    except (TypeError, ValueError):
        return False


def _array(result: LabelledPicture, name: str, shape: tuple[int, ...] | None = None) -> NDArray[Any]:
    """A field as an array of finite numbers. An empty list takes any empty `shape`."""
    try:
        array = np.asarray(getattr(result, name))
    except ValueError:  # rows of different lengths
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise hook_error(
            f"`{name}` came back as no array of numbers. Return `sample.replace(...)`, which keeps the rest."
        )
    if not np.isfinite(array).all():
        raise hook_error(f"`{name}` came back with NaN or infinity. Return finite numbers.")
    if shape is None or array.shape == shape:
        return array
    if array.size == 0 and 0 in shape:
        return array.reshape(shape)
    advice = "Change it as you do the picture." if name == "mask" else "Return one for each box, in full."
    raise hook_error(f"`{name}` came back with the shape {array.shape}, and not {shape}. {advice}")


def _picture(picture: NDArray[Any], given: NDArray[Any]) -> NDArray[Any]:
    channels = given.shape[2]
    if picture.ndim == 2:  # OpenCV drops the axis of a single channel.
        picture = picture[..., None]
    if picture.ndim != 3 or picture.shape[2] not in (1, channels) or picture.size == 0:
        raise hook_error(
            f"the picture came back with the shape {picture.shape}. Return (height, width, {channels})."
        )
    low, high = picture.min(), picture.max()
    found = f"the picture came back as {picture.dtype} from {low:g} to {high:g}"
    if given.dtype.kind == "f":
        black, white = min(given.min(), 0), max(given.max(), 1)  # a float file may pass both
        if picture.dtype.kind != "f" or low < black + _LOWEST * white or high > _HIGHEST * white:
            raise hook_error(f"{found}. Return floats from 0 to 1, and do not normalise them.")
        picture = picture.clip(black, white)
    elif picture.dtype.kind not in "iu" or low < 0 or high > 255:
        raise hook_error(f"{found}. Return `picture.clip(0, 255).astype('uint8')`, and do not normalise it.")
    if picture.shape[2] < channels:
        picture = np.repeat(picture, channels, 2)
    return np.ascontiguousarray(picture, given.dtype)


def _boxes(boxes: NDArray[Any], size: tuple[int, ...]) -> NDArray[np.float64]:
    if boxes.size == 0:
        return np.zeros((0, 4))
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise hook_error(f"`boxes` came back with the shape {boxes.shape}. Return (N, 4): x1, y1, x2, y2.")
    # A box that was clipped to a speck in the picture's corner is as small, but starts at 0.
    if boxes.min() >= 0 and boxes.max() <= 1 and boxes[:, :2].any():
        raise hook_error("`boxes` came back as fractions of the picture. Return them in pixels.")
    clipped = boxes.astype(np.float64).clip(0, size * 2)
    if len(backwards := boxes[(clipped[:, 2:] < clipped[:, :2]).any(1)]):
        raise hook_error(
            f"returned the box {backwards[0].round(1).tolist()}, which ends before it starts. "
            "Return x1, y1, x2, y2, and swap the two ends when you mirror."
        )
    return clipped


def _joints(joints: NDArray[Any], size: tuple[int, ...]) -> NDArray[np.float64]:
    joints = joints.astype(np.float64)
    joints[((joints[..., :2] < -0.5) | (joints[..., :2] > size)).any(-1), 2] = 0
    return joints


def _classes(
    result: LabelledPicture, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> NDArray[Any]:
    values = _array(result, name, shape)
    classes = np.ascontiguousarray(values, np.promote_types(dtype, np.int8))  # signed, to hold IGNORED
    if len(odd := values[(classes != values) | (classes < IGNORED)]):
        raise hook_error(
            f"`{name}` came back with the class {odd[0]:g}. Return whole numbers from {IGNORED}, "
            "and resample a mask by its nearest pixel."
        )
    return classes


def _fitted(array: NDArray[Any], size: tuple[int, ...], grid: int) -> NDArray[Any]:
    top, left = np.maximum(np.subtract(array.shape[:2], size), 0) // 2 // grid * grid
    part = array[top : top + size[0], left : left + size[1]]
    missing = [(0, size[0] - part.shape[0]), (0, size[1] - part.shape[1]), (0, 0)]
    return np.pad(part, missing[: part.ndim], "symmetric")
