"""Flip pairs and sigmas, from names and from flags."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.cocoeval import Params

from stepcell.datasets.pose.skeleton import DEFAULT_SIGMA, describe_skeleton
from stepcell.runtime.errors import InputError

PARTS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
COCO = ["nose", *(f"{side}_{part}" for part in PARTS for side in ("left", "right"))]


@pytest.mark.parametrize(
    "pair",
    [
        ("left_ear", "right_ear"),
        ("Left Ear", "right-ear"),
        ("leftEar", "rightEar"),
        ("LEFTEAR", "RIGHTEAR"),
        ("LEar", "REar"),
        ("paw.L", "paw.R"),
        ("F_L_Paw", "F_R_Paw"),
        ("lank", "rank"),
        ("frontlpaw", "frontrpaw"),
        ("forelegL4", "forelegR4"),
        ("top_left", "top_right"),
    ],
)
def test_sides_are_found_however_they_are_written(pair):
    assert describe_skeleton([pair[0], "rump", pair[1], "lip"]).mirror == (2, 1, 0, 3)


@pytest.mark.parametrize(
    ("joints", "cause"),
    [
        (["eyeL", "eyeR", "ear_1", "ear_2"], "'ear_1' and 'ear_2' may be"),
        (["eyeL", "eyeR", "body_side1", "body_side2"], "may be a left and a right"),
        (["tip", "hinge"], "no left and right"),
        (["left_eye", "right_eye", "left_knee", "rigth_knee"], "no joint mirrors 'left_knee'"),
    ],
)
def test_without_sure_pairs_nothing_is_flipped(joints, cause):
    skeleton = describe_skeleton(joints)
    assert skeleton.mirror is None
    assert cause in skeleton.flip_note()


@given(st.permutations(range(17)))
def test_cocos_sigmas_and_pairs_follow_the_names_in_any_order(order):
    skeleton = describe_skeleton([COCO[i] for i in order])
    assert skeleton.sigmas == pytest.approx(Params("keypoints").kpt_oks_sigmas[order])
    assert [order[i] for i in skeleton.mirror] == [i and i + (1 if i % 2 else -1) for i in order]
    assert list(skeleton.upper) == [i <= 10 for i in order]


@pytest.mark.parametrize("pairs", [[[0, 2]], [["a", "c"]], [["2", "a"]], [2, 1, 0], ["c", "b", "a"]])
def test_flip_pairs_by_flag(pairs):
    assert describe_skeleton(["a", "b", "c"], flip_pairs=pairs).mirror == (2, 1, 0)


def test_no_pairs_and_one_sigma():
    skeleton = describe_skeleton(["a", "b"], flip_pairs=[], sigmas=0.1)
    assert (skeleton.mirror, skeleton.sigmas) == ((0, 1), (0.1, 0.1))
    assert describe_skeleton(["a", "b"]).sigmas == (DEFAULT_SIGMA,) * 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"sigmas": [0.1, 0.1]}, "--oks_sigmas: it lists 2 sigmas, but the data has 3 joints"),
        ({"sigmas": [0.1, 0, 0.1]}, "above 0"),
        ({"flip_pairs": [1, 0]}, "--flip_pairs: it lists 2 entries, but the data has 3 joints"),
        ({"flip_pairs": [[0, 1, 2]]}, "not a pair"),
        ({"flip_pairs": [[2, 3]]}, "no joint 3"),
        ({"flip_pairs": [[-1, 0]]}, "no joint -1"),
        ({"flip_pairs": [[0, 1], [1, 2]]}, "'b' has two partners"),
        ({"flip_pairs": [1, 2, 0]}, "two partners"),
        ({"upper_joints": ["d"]}, "--upper_joints: there is no joint 'd'"),
    ],
)
def test_unfit_flags_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        describe_skeleton(["a", "b", "c"], **flags)
