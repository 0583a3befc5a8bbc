"""Dict samples, padded batches, iterables and pipelines."""

import itertools
import logging
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mindspore import dataset
from toy import fit, notices, run, variant, weights, without_curves

import stepcell
from stepcell.runtime.process.ranks import Ranks
from stepcell.runtime.sources.adopting import adopt
from stepcell.runtime.sources.batching import Batcher
from stepcell.runtime.stream_loader import StreamLoader

SHORT = {"steps": 3, "norm": False, "dropout": 0}
X = np.random.default_rng(0).standard_normal((10, 3), np.float32)
Y = np.tanh(X[:, :1])


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    without_curves(monkeypatch)


def task(source, **hooks):
    return variant(build_dataset=lambda self, split: source(), **hooks)


def numbers(**options):
    return dataset.NumpySlicesDataset({"number": np.arange(10, dtype=np.int32)}, **options)


def drawn(source, count, consumed=0, ranks=Ranks()):  # noqa: B008
    loader = StreamLoader(adopt(source, "train", 0, 2, ranks.size), 2, 0, ranks, Batcher())
    with closing(loader.stream(consumed, count // 2, 1)) as batches:
        return [int(number) for [batch] in batches for number in batch.asnumpy()]


def pairs():
    return zip(X, Y, strict=True)


def hugging_face():
    return pytest.importorskip("datasets").Dataset.from_dict({"y": Y, "name": list("abcdefghij"), "x": X})


def pipeline(*names):
    return dataset.NumpySlicesDataset((X, Y), list(names), shuffle=False)


class InOrder(stepcell.Sampler):
    def __len__(self):
        return 10

    def order(self, rng):
        return np.arange(10)


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    trainer = task(lambda: list(pairs()), build_sampler=lambda self, samples: InOrder())
    with pytest.MonkeyPatch.context() as patch:
        without_curves(patch)
        return fit(tmp_path_factory.mktemp("listed"), trainer=trainer, **SHORT)[0]


@pytest.mark.parametrize(
    ("source", "is_stream"),
    [
        (pairs, True),
        (lambda: ({"y": y, "x": x} for x, y in pairs()), True),
        (lambda: pipeline("data", "label").batch(7, drop_remainder=True).repeat(3), True),
        (lambda: pipeline("x", "y").batch(3).project(["y", "x"]), True),
        (hugging_face, False),
        (lambda: hugging_face().to_iterable_dataset(), True),
    ],
)
def test_every_kind_of_source_trains_and_resumes_as_a_list_does(listed, tmp_path, source, is_stream):
    trainer = task(source, **({} if is_stream else {"build_sampler": lambda self, samples: InOrder()}))
    fit(tmp_path, trainer=trainer, max_time=1e-3, **SHORT)
    result, events = fit(tmp_path, trainer=trainer, resume=True, max_time=None)
    np.testing.assert_equal(weights(tmp_path), weights(listed.out))
    assert result.metrics == listed.metrics
    assert notices(events).count("bit-exact") == is_stream


def test_a_pipeline_reshuffles_each_epoch_and_resumes_in_the_middle_of_one():
    whole = drawn(lambda: numbers(shuffle=True), 30)
    epochs = [whole[start : start + 10] for start in (0, 10, 20)]
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3
    assert drawn(lambda: numbers(shuffle=True), 16, consumed=14) == whole[14:]


def test_a_stream_that_reshuffles_by_its_epoch_resumes_in_the_right_one():
    class Epochs:
        def set_epoch(self, epoch):
            self.first = 100 * epoch

        def __len__(self):
            return 4

        def __iter__(self):
            return ((np.int32(self.first + number),) for number in range(4))

    assert drawn(lambda: stepcell.Stream(Epochs()), 4, consumed=10) == [202, 203, 300, 301]


def test_a_sharded_pipeline_is_not_sharded_again(monkeypatch):
    monkeypatch.setattr(Ranks, "gather", lambda self, value: [value] * self.size)

    def share(rank, count, consumed=0):
        return drawn(lambda: numbers(num_shards=2, shard_id=rank), count, consumed, Ranks(rank, 2))

    first, second = share(0, 10), share(1, 10)
    assert sorted(first[:5] + second[:5]) == sorted(first[5:] + second[5:]) == list(range(10))
    assert share(1, 4, consumed=12) == second[6:]


def test_the_parts_of_a_random_split_stay_apart():
    train = drawn(lambda: numbers(shuffle=False).split([6, 4])[0], 18)
    val = adopt(lambda: numbers(shuffle=False).split([6, 4])[1], "val", 0, 2, 1)
    assert sorted({*train}) == sorted({*range(10)} - {int(val.sample(n, None)["number"]) for n in range(4)})


def test_an_endless_stream_trains_and_its_black_box_has_the_batch(tmp_path):
    def endless():
        return ((X[0] * (np.nan if n >= 9 else n), Y[0]) for n in itertools.count())

    trainer = variant(build_dataset=lambda self, split: endless() if split == "train" else None)
    with pytest.raises(stepcell.RunError, match="sample 9 of the stream"):
        fit(tmp_path, trainer=trainer, **SHORT | {"steps": 100, "log_every": 100, "max_skips": 10})
    np.testing.assert_equal(np.load(tmp_path / "blackbox/batch.npz")["0/0/0"][0], X[0] * 8)


def test_epochs_count_a_stream_and_check_reads_it(tmp_path):
    assert fit(tmp_path / "run", trainer=task(pairs), epochs=2, batch_size=5)[0].steps == 4
    broken = task(lambda: ({"x": x, "y": y * (np.inf if n == 7 else 1)} for n, (x, y) in enumerate(pairs())))
    with pytest.raises(stepcell.InputError, match="sample 7 of the stream holds NaN"):
        run("check", broken, out=str(tmp_path / "check"))


def test_samples_with_randomness_of_their_own_are_named(tmp_path):
    class Noisy(list):
        def __getitem__(self, index):
            return X[index] + np.random.default_rng().random(), Y[index]

    _, events = fit(tmp_path, trainer=task(lambda: Noisy(X)), **SHORT)
    assert "differ from one reading to the next" in notices(events)


ONCE = pairs()


@pytest.mark.parametrize(
    ("source", "hooks", "message"),
    [
        (lambda: [{"image": X[0], "y": Y[0]}], {}, "takes x, y, but the samples have numbers under image, y"),
        (lambda: pipeline("y", "label"), {}, "takes x, y"),
        (lambda: [{"x": X[0], "y": Y[0]}, {"x": X[0]}], {}, "sample 1 has no numbers under y"),
        (lambda: [(X[0], Y[0]), (X[0, :2], Y[0])], {}, "pad them in collate"),
        (pairs, {"collate": lambda self, samples: (X, Y)}, "one row for each sample"),
        (pairs, {"build_sampler": lambda self, samples: InOrder()}, "cannot order a stream"),
        (lambda: numbers(num_shards=8, shard_id=0), {}, "num_shards=8"),
        (lambda: {"train": [], "test": []}, {}, "the samples of one split"),
        (lambda: iter([]), {}, "gave no sample"),
        (lambda: ONCE, {}, "the same iterator twice"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(tmp_path, source, hooks, message):
    with pytest.raises(stepcell.InputError, match=message):
        fit(tmp_path, trainer=task(source, **hooks), **SHORT)


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=4))
def test_padding_keeps_each_sample_and_takes_the_smallest_size_that_fits(sizes):
    images = [np.full((2, *size), number + 1) for number, size in enumerate(sizes)]
    batch = stepcell.padded(images, [9, 3, 6], axes=(1, -1), fill=-1)
    assert batch.shape == (len(sizes), 2, *(-(-np.max(sizes, 0) // 3) * 3))
    for row, image in zip(batch, images, strict=True):
        np.testing.assert_equal(row[:, : image.shape[1], : image.shape[2]], image)
        assert (row == -1).sum() == row.size - image.size


def test_padding_takes_empty_lists_and_never_crops():
    assert stepcell.padded([[], [[1, 2]]], [2]).tolist() == [[[0, 0], [0, 0]], [[1, 2], [0, 0]]]
    with pytest.raises(stepcell.InputError, match="size 3, over 2"):
        stepcell.padded([[1, 2, 3]], [2])
    with pytest.raises(stepcell.InputError, match="differ beyond"):
        stepcell.padded([np.ones((1, 2)), np.ones((1, 3))], [2])


def test_many_shapes_get_a_warning(caplog):
    grow = itertools.count(1)
    batcher = Batcher(lambda samples: np.ones((1, next(grow))))
    with caplog.at_level(logging.WARNING, "stepcell"):
        list(StreamLoader(stepcell.Stream(range(3)), 1, 0, Ranks(), batcher).stream(0, 9, 1))
    assert "each compiles anew" in caplog.text
