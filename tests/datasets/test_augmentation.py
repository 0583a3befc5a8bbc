"""What `augmented` makes of the results of a user's function, and what it refuses."""

import attrs
import numpy as np
import pytest

from stepcell import InputError, LabelledPicture
from stepcell.datasets.augmentation import augmented, augmented_alike


def scene():
    picture = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    boxes = np.array([[2.0, 3, 10, 12], [18, 5, 28, 15]])
    joints = np.array([[[4.0, 5, 2], [9, 11, 1]], [[20, 6, 2], [0, 0, 0]]])
    return LabelledPicture(picture, boxes, np.array([1, -1]), joints, np.int32(picture[..., 0] > 99))


def ramp():
    return LabelledPicture(np.linspace(0, 1, 64, dtype=np.float32).reshape(8, 8, 1))


def changed(sample, **fields):
    return augmented(sample, lambda given, rng: given.replace(**fields), np.random.default_rng(0))


def assert_same(found, expected):
    for one, other in zip(attrs.astuple(found), attrs.astuple(expected), strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def test_without_a_function_nothing_is_drawn():
    sample, rng = scene(), np.random.default_rng(0)
    assert augmented(sample, None, rng) is sample
    assert rng.random() == np.random.default_rng(0).random()


def test_the_function_may_work_in_place():
    def erase(sample, rng):
        for array in attrs.astuple(sample):
            array[...] = 0
        return sample

    sample = scene()
    assert not augmented(sample, erase, np.random.default_rng(0)).picture.any()
    assert_same(sample, scene())


def test_lists_and_views_become_plain_arrays():
    lists = {name: array.tolist() for name, array in attrs.asdict(scene()).items()}
    assert_same(changed(scene(), **lists), scene())
    assert changed(scene(), picture=scene().picture[:, ::-1]).picture.flags.c_contiguous
    empty = changed(scene(), boxes=[], labels=[], joints=[])
    assert (empty.boxes.shape, empty.labels.shape, empty.joints.shape) == ((0, 4), (0,), (0, 2, 3))


def test_labels_outside_a_cropped_picture_go():
    result = changed(scene(), picture=scene().picture[:, :8], mask=scene().mask[:, :8])
    assert result.boxes.tolist() == [[2, 3, 8, 12]] and result.labels.tolist() == [1]
    assert result.joints[..., 2].tolist() == [[2, 0]]


def test_a_box_clipped_to_a_speck_is_not_taken_for_fractions():
    sample = LabelledPicture(scene().picture, scene().boxes)
    assert changed(sample, boxes=[[0, 0, 0.5, 0.7]]).boxes.tolist() == [[0, 0, 0.5, 0.7]]


def test_pictures_keep_their_type_range_and_channels():
    brighter = changed(ramp(), picture=ramp().picture[..., 0].astype(float) * 2 - 0.5)
    assert_same(brighter, LabelledPicture((ramp().picture * 2 - 0.5).clip(0, 1)))
    beyond_white = LabelledPicture(ramp().picture * 40)
    assert_same(changed(beyond_white), beyond_white)
    assert changed(scene(), picture=scene().picture[..., 0]).picture.shape == (20, 30, 3)


@pytest.mark.parametrize(
    ("sample", "fields", "message"),
    [
        (scene, {"picture": scene().picture / 255}, "float64 from 0 to 1. Return `picture.clip"),
        (scene, {"picture": scene().picture + np.int16(300)}, "int16 from 300"),
        (scene, {"picture": scene().picture.transpose(2, 0, 1)}, r"Return \(height, width, 3\)"),
        (scene, {"picture": scene().picture[:0]}, r"shape \(0, 30, 3\)"),
        (scene, {"picture": {"image": scene().picture}}, "`picture` came back as no array"),
        (ramp, {"picture": ramp().picture * 255}, "Return floats from 0 to 1"),
        (ramp, {"picture": (ramp().picture - 0.485) / 0.229}, "do not normalise"),
        (ramp, {"picture": np.ones((8, 8, 1), np.uint8)}, "Return floats"),
        (ramp, {"picture": ramp().picture * np.nan}, "NaN"),
        (scene, {"boxes": None}, "`boxes` came back as no array"),
        (scene, {"boxes": [[1, 2, 3, 4], [1, 2]]}, "`boxes` came back as no array"),
        (scene, {"boxes": np.ones((2, 5))}, r"Return \(N, 4\)"),
        (scene, {"boxes": scene().boxes / 30}, "fractions"),
        (scene, {"boxes": scene().boxes[:, [2, 1, 0, 3]]}, "ends before it starts"),
        (scene, {"boxes": scene().boxes[:1]}, "`labels` .* one for each box"),
        (scene, {"labels": [0, -2]}, "class -2"),
        (scene, {"joints": scene().joints[..., :2]}, r"`joints` .* not \(2, 2, 3\)"),
        (scene, {"picture": scene().picture[:10]}, "`mask` .* as you do the picture"),
        (scene, {"mask": scene().mask / 2}, "class 0.5.* nearest pixel"),
    ],
)
def test_a_wrong_result_is_named(sample, fields, message):
    with pytest.raises(InputError, match=f"^build_augmentation: .*{message}"):
        changed(sample(), **fields)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda sample, rng: None, "returned a NoneType. Return `sample.replace"),
        (lambda sample, rng: sample.picture, "returned a ndarray"),
        (lambda sample: sample, r"failed on \(sample, rng\)"),
        (lambda *args, **named: named["image"], r"failed on \(sample, rng\)"),
        ([np.fliplr], "returned a list"),
    ],
)
def test_a_wrong_function_is_named(function, message):
    with pytest.raises(InputError, match=f"^build_augmentation: .*{message}"):
        augmented(scene(), function, np.random.default_rng(0))


def test_the_functions_own_exception_keeps_its_traceback():
    with pytest.raises(TypeError):
        augmented(scene(), lambda sample, rng: len(3), np.random.default_rng(0))


def test_patches_keep_their_size():
    def resized(function):
        def augment(sample, rng):
            return sample.replace(picture=function(sample.picture))

        return augmented_alike([ramp()], augment, np.random.default_rng(0))[0].picture

    picture = ramp().picture
    np.testing.assert_array_equal(resized(lambda p: np.pad(p, ((3, 3), (1, 1), (0, 0)))), picture)
    np.testing.assert_array_equal(resized(lambda p: p[:4]), np.vstack([picture[:4], picture[3::-1]]))


def test_a_pair_is_never_changed_in_two_ways(caplog):
    dark, rng, other = LabelledPicture(ramp().picture / 5), np.random.default_rng(0), np.random.default_rng(1)
    with pytest.raises(InputError, match="Take all randomness from `rng`"):
        augmented_alike([dark, ramp()], lambda s, rng: s.replace(picture=s.picture * other.random()), rng)
    with pytest.raises(InputError, match="different sizes"):
        augmented_alike(
            [dark, ramp()], lambda s, rng: s.replace(picture=s.picture[s.picture[:, 0, 0] < 0.5]), rng
        )
    stretched = augmented_alike(
        [dark, ramp()], lambda s, rng: s.replace(picture=s.picture / s.picture.max()), rng
    )
    assert_same(stretched[0], dark)
    assert "those train unchanged" in caplog.text
