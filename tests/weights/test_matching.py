"""Weights under other names find their place, or are refused."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepcell.runtime.errors import InputError
from stepcell.weights.matching import match_weights

OURS = ("gamma", "beta", "moving_mean", "moving_variance")
TORCH = ("weight", "bias", "running_mean", "running_var")


def network(conv="body.{}.0", norm="body.{}.1", roles=OURS, depth=12, head="head", classes=2):
    """The same values under any naming scheme, in definition order."""
    rng = np.random.default_rng(0)
    arrays = {}
    for index in range(1, depth + 1):
        arrays[f"{conv.format(index)}.weight"] = rng.random((4, 4, 3, 3))
        arrays.update({f"{norm.format(index)}.{role}": rng.random(4) for role in roles})
    return {**arrays, f"{head}.weight": rng.random((classes, 4)), f"{head}.bias": rng.random(classes)}


def match(found):
    return match_weights(found, {name: array.shape for name, array in network().items()}, "theirs.npz")


def assert_complete(result):
    assert (result.left_out, result.missing) == ((), ())
    np.testing.assert_equal(result.loaded, network())


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    scheme=st.sampled_from([("body.{}.0", "body.{}.1"), ("conv{}", "bn{}"), ("block{}/c", "block{}/n")]),
    prefix=st.sampled_from(["", "module.", "network._backbone."]),
    roles=st.sampled_from([OURS, TORCH]),
    random=st.randoms(),
)
def test_any_numbered_naming_in_any_file_order_loads(scheme, prefix, roles, random):
    items = [(prefix + name, array) for name, array in network(*scheme, roles).items()]
    items += [(f"moment1.{name}", array + 1) for name, array in items]
    items += [("global_step", np.zeros(1)), ("bn1.num_batches_tracked", np.zeros(()))]
    random.shuffle(items)
    assert_complete(match(dict(items)))


def test_names_that_agree_by_chance_do_not_shift_the_layers():
    shifted = {}
    for name, array in network().items():
        parts = name.split(".")
        shifted[f"body.{int(parts[1]) + 1}.{parts[2]}.{parts[3]}" if parts[0] == "body" else name] = array
    assert_complete(match(shifted))


@pytest.mark.parametrize("names", [{}, {"conv": "conv{}", "norm": "bn{}"}])
def test_a_new_head_is_left_out_and_missing(names):
    result = match(network(classes=5, **names))
    assert set(result.left_out) == set(result.missing) == {"head.weight", "head.bias"}
    np.testing.assert_equal(result.loaded["body.10.0.weight"], network()["body.10.0.weight"])


def renamed(old, new):
    return {name.replace(old, new): array for name, array in network("conv{}", "bn{}").items()}


@pytest.mark.parametrize(
    ("found", "cause"),
    [
        (network("conv{}", "bn{}", depth=13), "13 layers of weight 4x4x3x3, and the network has 12"),
        (renamed("conv3.", "middle."), "no number says which comes first"),
        ({f"{side}.{n}": a for side in ("ema", "raw") for n, a in network().items()}, "fit equally well"),
        ({**network("c{}", "n{}"), **{f"c{i}.bias": np.ones(4) for i in range(1, 13)}}, "with bias 4"),
        ({"head.bias": np.ones(2), "other.weight": np.ones((9, 9))}, "it holds 2 tensors"),
        ({"global_step": np.ones(1)}, "no weights"),
        ({**network(), "head.bias": np.array([0, np.nan])}, "head.bias holds values that are not finite"),
    ],
)
def test_what_is_ambiguous_or_unrelated_is_refused(found, cause):
    with pytest.raises(InputError, match=f"theirs.npz: .*{cause}"):
        match(found)
