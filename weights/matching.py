"""Weights of no known architecture: finding where each tensor belongs, by names or else by order."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import pairwise

import attrs
import numpy as np

from stepcell.runtime.errors import InputError
from stepcell.weights.formats.raw import Arrays

Shapes = Mapping[str, tuple[int, ...]]
Pairs = dict[str, str]  # wanted name -> name in the file
Layer = dict[str, str]  # role -> tensor name
Signature = tuple[tuple[str, tuple[int, ...]], ...]  # a layer's roles and their shapes

_ROLES = {
    "gamma": "weight",
    "w": "weight",
    "beta": "bias",
    "b": "bias",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
}
_TRAINING_STATE = re.compile(
    r"(^|[./])(optimizer\w*|moments|moment[12]|adam_[mv]|vhat|accum|exp_avg(_sq)?|momentum(_buffer)?"
    r"|learning_rate\w*|(global|cur|state)_step|step(_num)?|epoch(_num)?|beta[12]_power|loss_scale|scale_sense"
    r"|(current|last_overflow)_iterator_step|num_batches_tracked)($|[./])|^stat\."
)


@attrs.frozen(eq=False)
class Match:
    """Where a file's tensors go in a network."""

    loaded: Arrays  # by the network's names
    left_out: tuple[str, ...]  # in the file, but not used; optimizer state is not listed
    missing: tuple[str, ...]  # in the network, but not in the file


class Misfit(InputError):
    """A file's tensors are those of another network."""

    def __init__(self, source: str, cause: str) -> None:
        super().__init__(f"{source}: does not fit the network: {cause}.")
        self.cause = cause


def match_weights(found: Arrays, wanted: Shapes, source: str) -> Match:
    """Pair a file's tensors with those `wanted`, which come in the order that the network defines them.

    Names decide, whatever prefix a wrapper added and whichever framework named the roles. Where names
    leave a gap, layers of the same roles and shapes pair up in the natural order of the file's names.
    """
    have = {name: found[name].shape for name in found if name in wanted or not is_training_state(name)}
    pairs: Pairs = {}
    doubts = []
    for strategy in (_by_name, _by_order):
        try:
            pairs = max(pairs, strategy(have, wanted), key=len)
        except _Ambiguous as doubt:
            doubts.append(str(doubt))
        if len(pairs) == len(wanted):
            break
    if not pairs:
        cause = doubts[0] if doubts else f"it holds {_summary(have)}, and the network {_summary(wanted)}"
        raise Misfit(source, cause)
    for name in pairs.values():
        if found[name].dtype.kind not in "fiub" or not np.isfinite(found[name]).all():
            raise InputError(f"{source}: {name} holds values that are not finite numbers.")
    used = set(pairs.values())
    return Match(
        loaded={name: found[pairs[name]] for name in wanted if name in pairs},
        left_out=tuple(sorted((name for name in have if name not in used), key=_tokens)),
        missing=tuple(name for name in wanted if name not in pairs),
    )


def is_training_state(name: str) -> bool:
    """Whether a tensor is an optimizer's, or a counter."""
    return bool(_TRAINING_STATE.search(name))


class _Ambiguous(Exception):
    """More than one pairing is possible."""


def _by_name(have: Shapes, wanted: Shapes) -> Pairs:
    """The pairs under the best prefix, if they make up half of the file or of the network."""
    targets = {_split(name): name for name in wanted}
    by_prefix: defaultdict[str, Pairs] = defaultdict(dict)
    for name, shape in have.items():
        layer, role = _split(name)
        parts = layer.split(".")
        for depth in range(len(parts) + 1):
            target = name if name in wanted and not depth else targets.get((".".join(parts[depth:]), role))
            if target is not None and tuple(wanted[target]) == shape:
                by_prefix[".".join(parts[:depth])][target] = name
    if not by_prefix:
        return {}
    best, *others = sorted(by_prefix, key=lambda prefix: (-len(by_prefix[prefix]), prefix))
    pairs = by_prefix[best]
    if 2 * _size(wanted, pairs) < min(_size(wanted, wanted), _size(have, have)):
        return {}
    if best and others and len(by_prefix[others[0]]) == len(pairs):
        raise _Ambiguous(f"the tensors under '{best}' and those under '{others[0]}' fit equally well")
    return pairs


def _by_order(have: Shapes, wanted: Shapes) -> Pairs:
    """The pairs of like layers, if they make up half of the network."""
    theirs, ours = _like_layers(have, sorted(have, key=_tokens)), _like_layers(wanted, wanted)
    pairs: Pairs = {}
    for signature, targets in ours.items():
        if signature not in theirs:
            _refuse_other_roles(signature, [other for other in theirs if other not in ours])
            continue
        layers = theirs[signature]
        if len(layers) != len(targets):
            raise _Ambiguous(
                f"it has {len(layers)} layers of {_describe(signature)}, and the network has {len(targets)}"
            )
        _require_numbered(list(layers))
        for target, layer in zip(targets.values(), layers.values(), strict=True):
            pairs.update({name: layer[role] for role, name in target.items()})
    return pairs if 2 * _size(wanted, pairs) >= _size(wanted, wanted) else {}


def _like_layers(shapes: Shapes, order: Iterable[str]) -> dict[Signature, dict[str, Layer]]:
    layers: defaultdict[str, Layer] = defaultdict(dict)
    for name in order:
        layer, role = _split(name)
        layers[layer][role] = name
    groups: defaultdict[Signature, dict[str, Layer]] = defaultdict(dict)
    for layer, roles in layers.items():
        groups[tuple(sorted((role, tuple(shapes[name])) for role, name in roles.items()))][layer] = roles
    return dict(groups)


def _refuse_other_roles(signature: Signature, spare: list[Signature]) -> None:
    """The same kernel with and without a bias is another function, not a new head."""
    kernel = dict(signature).get("weight", ())
    for other in spare:
        if len(kernel) > 1 and dict(other).get("weight") == kernel:
            raise _Ambiguous(
                f"it has layers of {_describe(other)}, and the network of {_describe(signature)}"
            )


def _require_numbered(layers: list[str]) -> None:
    """Numbers give an order. The alphabet does not: `decoder` sorts before `encoder`."""
    for first, second in pairwise(layers):
        differ = (a != b for a, b in zip(_tokens(first), _tokens(second), strict=False))
        if next((index for index, flag in enumerate(differ) if flag), 0) % 2 == 0:
            raise _Ambiguous(f"'{first}' and '{second}' have one shape, and no number says which comes first")


def _split(name: str) -> tuple[str, str]:
    """A tensor's layer, and its role under one name for all frameworks."""
    layer, _, role = re.sub(r"/|_(?=(weight|bias)$)", ".", name).rpartition(".")
    return layer, _ROLES.get(role, role)


def _tokens(name: str) -> list[str | int]:
    """Text at even places and numbers at odd ones, so that `conv2` sorts before `conv10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


def _size(shapes: Shapes, names: Iterable[str]) -> int:
    return sum(math.prod(shapes[name]) for name in names)


def _describe(signature: Signature) -> str:
    return " with ".join(f"{role} {'x'.join(map(str, shape))}" for role, shape in reversed(signature))


def _summary(shapes: Shapes) -> str:
    if not shapes:
        return "no weights"
    largest = max(shapes, key=lambda name: math.prod(shapes[name]))
    return f"{len(shapes)} tensors, such as {_describe(((largest, tuple(shapes[largest])),))}"
