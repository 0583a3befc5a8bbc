"""A recipe of degradations as the settings spell it. `degrading` carries it out.

It is a list of steps, such as `[{blur: [0.2, 3]}, {noise: 25, grey: 0.4}, {jpeg: [30, 95], chance: 0.5}]`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

Range = tuple[float, float]
METHODS = ("matlab", "area", "bilinear", "bicubic")

_SHARE, _POSITIVE, _SIDE = (0.0, 1.0), (0.01, 100.0), (3.0, 201.0)
# What each kind of step takes, with its bounds. The first is its strength.
_KINDS: Mapping[str, Mapping[str, Range | tuple[str, ...]]] = {
    "blur": {
        "blur": (0.0, 25.0),
        "anisotropic": _SHARE,
        "beta": _POSITIVE,
        "plateau": _POSITIVE,
        "size": _SIDE,
    },
    "sinc": {"sinc": (0.01, 1.0), "size": _SIDE},
    "resize": {"resize": (0.01, 8.0), "of": ("input", "target"), "method": METHODS},
    "noise": {"noise": (0.0, 255.0), "grey": _SHARE},
    "poisson": {"poisson": (0.0, 100.0), "grey": _SHARE},
    "jpeg": {"jpeg": (1.0, 100.0)},
}


@attrs.frozen
class Step:
    """One degradation, such as a blur."""

    kind: str
    settings: Mapping[str, Any]
    """A range for each number, and the choices for each word."""

    def __str__(self) -> str:
        return f"{self.kind} {' to '.join(f'{end:g}' for end in dict.fromkeys(self.settings[self.kind]))}"


@attrs.frozen
class Choice:
    """One of several lists of steps, drawn by their weights."""

    branches: tuple["Steps", ...]
    weights: tuple[float, ...]


Steps = tuple[Step | Choice, ...]


def parse(recipe: Any) -> Steps:
    """The steps of a recipe, which is one step or a list. A `ValueError` says what is wrong."""
    return tuple(map(_step, recipe if isinstance(recipe, list | tuple) else [recipe]))


def plain_steps(steps: Steps) -> list[Step]:
    """All steps, in whichever branch."""
    found: list[Step] = []
    for step in steps:
        found += [step] if isinstance(step, Step) else plain_steps(sum(step.branches, ()))
    return found


def describe(steps: Steps) -> str:
    """A recipe in words: a short one in full, and a long one by its kinds of step."""
    if len(steps) <= 4 and all(isinstance(step, Step) for step in steps):
        return " then ".join(map(str, steps))
    return "random " + "/".join(dict.fromkeys(step.kind for step in plain_steps(steps)))


def _step(given: Any) -> Step | Choice:
    kinds = [key for key in given if key in (*_KINDS, "one_of")] if isinstance(given, Mapping) else []
    if len(kinds) != 1:
        raise ValueError(
            f"has the step {given}. Each names one of {', '.join(_KINDS)} and one_of, as in [blur: 1, jpeg: 30]"
        )
    [kind] = kinds
    known = (*_KINDS.get(kind, ("one_of", "weights")), "chance")
    if unknown := [key for key in given if key not in known]:
        raise ValueError(f"gives {kind} the setting {unknown[0]}. It takes {', '.join(known[1:])}")
    if "beta" in given and "plateau" in given:
        raise ValueError("gives a blur both beta and plateau. Take one")
    step: Step | Choice
    if kind == "one_of":
        step = _choice(given["one_of"], given.get("weights"))
    else:
        limits = _KINDS[kind]
        step = Step(kind, {key: _value(key, given[key], limits[key]) for key in limits if key in given})
    chance = sum(_value("chance", given.get("chance", 1), _SHARE)) / 2
    return step if chance == 1 else Choice(((step,), ()), (chance, 1 - chance))


def _choice(branches: Any, weights: Any) -> Choice:
    if not isinstance(branches, list | tuple) or not branches:
        raise ValueError(f"gives one_of {branches}, not a list of steps")
    weights = [1] * len(branches) if weights is None else weights
    if not isinstance(weights, list | tuple) or len(weights) != len(branches):
        raise ValueError(f"gives one_of {len(branches)} steps, but the weights {weights}")
    shares = [_value("weights", weight, (1e-9, math.inf))[0] for weight in weights]
    return Choice(tuple(map(parse, branches)), tuple(share / sum(shares) for share in shares))


def _value(name: str, given: Any, limits: Sequence[Any]) -> tuple[Any, ...]:
    values = list(given) if isinstance(given, list | tuple) else [given]
    if isinstance(limits[0], str):
        if values and all(value in limits for value in values):
            return tuple(values)
        raise ValueError(f"gives {name} {given}. It takes {', '.join(limits)}")
    try:
        low, high = map(float, values * 2 if len(values) == 1 else values)
    except (TypeError, ValueError):
        low = high = math.nan
    if not limits[0] <= low <= high <= limits[1]:
        raise ValueError(
            f"gives {name} {given}. It takes a number or a range [low, high], from {limits[0]:g} to {limits[1]:g}"
        )
    return low, high


def _esrgan_stage(
    sigma: float, sizes: Range, weights: list[float], of: str, noise: Range
) -> list[dict[str, Any]]:
    """A blur, a resize and a noise of Real-ESRGAN's."""
    blur: dict[str, Any] = {"blur": [0.2, sigma], "size": [7, 21]}
    shapes: list[dict[str, Any]] = [{"beta": [0.5, 1]}, {"beta": [1, 4]}, {"plateau": [1, 2]}]
    kernels = [blur | {"anisotropic": 0.357}, *(blur | {"anisotropic": 0.2} | shape for shape in shapes)]
    rings = [{"sinc": [0.333, 1], "size": [7, 11]}, {"sinc": [0.2, 1], "size": [13, 21]}]
    factors = ([1, sizes[1]], [sizes[0], 1], 1)
    return [
        {"one_of": kernels + rings, "weights": [0.63, 0.0675, 0.0675, 0.135, 0.0375, 0.0625]},
        {"one_of": [_ANY_METHOD | {"resize": factor, "of": of} for factor in factors], "weights": weights},
        {"one_of": [{"noise": [1, noise[0]], "grey": 0.4}, {"poisson": [0.05, noise[1]], "grey": 0.4}]},
    ]


_ANY_METHOD: dict[str, Any] = {"resize": 1, "method": ["area", "bilinear", "bicubic"]}
_JPEG = {"jpeg": [30, 95]}
_LAST = [_ANY_METHOD, {"sinc": [0.333, 1], "size": [7, 21], "chance": 0.8}]
_BLUR, *_REST = _esrgan_stage(1.5, (0.3, 1.2), [0.3, 0.4, 0.3], "input", (25, 2.5))

REAL_ESRGAN = [
    *_esrgan_stage(3, (0.15, 1.5), [0.2, 0.7, 0.1], "target", (30, 3)),
    _JPEG,
    _BLUR | {"chance": 0.8},
    *_REST,
    {"one_of": [[*_LAST, _JPEG], [_JPEG, *_LAST]]},
]
"""The second-order recipe of Wang, Xie, Dong and Shan (2021), with the ranges of their x4 models."""
