"""Keeps left and right joints on their sides when a user's augmentation mirrors the picture."""

import attrs
import numpy as np

from stepcell.datasets.augmentation import hook_error
from stepcell.datasets.pose.geometry import Floats
from stepcell.datasets.pose.skeleton import Skeleton

_THINNEST = 0.03  # joints that spread less across their line, as a share of along it, cannot show a mirror


@attrs.frozen
class _AffineFit:
    """The affine map that best takes an object's joints to where they are after an augmentation."""

    mirrors: bool
    error: float  # the mean distance left, in pixels


def with_sides_kept(before: Floats, after: Floats, skeleton: Skeleton) -> Floats | None:
    """`after` (K, 3), with left and right swapped if it is `before` in a mirror and they are not swapped yet.

    None if too few joints are labelled to tell.
    """
    if np.allclose(before[:, :2], after[:, :2], atol=0.01):
        return after
    partners = np.array(skeleton.mirror or range(len(after)))
    fit = _fit(before, after)
    if fit is None:
        has_side = partners != np.arange(len(after))
        return None if (after[has_side, 2] > 0).any() else after
    if not fit.mirrors:
        return after
    if skeleton.mirror is None:
        raise hook_error(
            "its function mirrors the picture, but the joints' left and right are not known. Leave the "
            "mirror out, or give --flip_pairs, such as '[[1, 2], [3, 4]]', or '[]' if no joint has a side."
        )
    swapped = after[partners]
    return after if _is_swapped(before, after, fit, _fit(before, swapped)) else swapped


def _is_swapped(before: Floats, after: Floats, as_it_is: _AffineFit, swapped_back: _AffineFit | None) -> bool:
    """Whether the function swapped the sides itself: a label moved to another joint, or undoing that fits better."""
    if ((after[:, 2] > 0) & (before[:, 2] <= 0)).any():
        return True
    return swapped_back is not None and swapped_back.mirrors and swapped_back.error + 0.01 < as_it_is.error


def _fit(before: Floats, after: Floats) -> _AffineFit | None:
    """None unless three of the joints that both have labelled lie off one line."""
    labelled = (before[:, 2] > 0) & (after[:, 2] > 0)
    if labelled.sum() < 3:
        return None
    source, target = (joints[labelled, :2] - joints[labelled, :2].mean(0) for joints in (before, after))
    matrix, _, _, (along, across) = np.linalg.lstsq(source, target, rcond=None)
    if across <= _THINNEST * along:
        return None
    error = np.linalg.norm(source @ matrix - target, axis=1).mean()
    return _AffineFit(bool(np.linalg.det(matrix) < 0), float(error))
