"""Schedules, the order of samples, and random numbers in the graph."""

import mindspore as ms
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from threadpoolctl import threadpool_info, threadpool_limits

from stepcell import Samples, ScheduleConfig, Uniform
from stepcell.runtime.loader import Loader
from stepcell.runtime.process.ranks import Ranks
from stepcell.runtime.samples import Shuffled
from stepcell.trainers.engine.schedules import rate_table


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"name": "constant", "warmup": 0.5}, [1, 2, 2, 2]),
        ({"name": "constant", "warmup": 2, "warmup_from": 0.5}, [1.5, 2, 2, 2]),
        ({"name": "multistep", "milestones": [0.5, 0.75], "gamma": 0.1}, [2, 2, 0.2, 0.02]),
        ({"name": "cosine"}, [2, 1 + 0.5**0.5, 1, 1 - 0.5**0.5]),
        ({"name": "polynomial", "power": 2, "floor": 0.5}, [2, 1 + 9 / 16, 1.25, 1 + 1 / 16]),
        ({"name": "exponential", "gamma": 1 / 16}, [2, 1, 0.5, 0.25]),
    ],
)
def test_schedules_equal_their_closed_forms(settings, expected):
    assert rate_table(ScheduleConfig(**settings), 2.0, 4) == pytest.approx(expected)


@given(
    st.sampled_from(["constant", "multistep", "cosine", "polynomial", "exponential"]),
    st.sampled_from([0, 0.01, 0.3, 0.99, 1, 500]),
    st.integers(1, 2000),
)
def test_every_step_of_any_run_has_a_rate_that_rises_and_then_falls(name, warmup, steps):
    rates = rate_table(ScheduleConfig(name=name, warmup=warmup), 0.1, steps)
    top = rates.argmax()
    assert len(rates) == steps
    assert rates.min() > 0
    assert rates[top] == pytest.approx(0.1)
    assert (np.diff(rates[: top + 1]) >= 0).all()
    assert (np.diff(rates[top:]) <= 0).all()


class Draws(Samples):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def sample(self, index, rng):
        return (np.array([index, rng.random()]),)


def loader(count, batch, ranks=Ranks(), seed=0):  # noqa: B008
    return Loader(Draws(count), Shuffled(count), batch, seed, ranks)


@given(st.integers(1, 30), st.integers(1, 4), st.integers(1, 4), st.integers(1, 3), st.integers(0, 10**9))
def test_a_step_sees_the_same_samples_however_it_is_split(count, batch, world, accumulate, consumed):
    parts = [
        loader(count, batch, Ranks(rank, world)).batch(consumed + number * batch * world)[0]
        for number in range(accumulate)
        for rank in range(world)
    ]
    np.testing.assert_array_equal(
        np.concatenate(parts), loader(count, batch * world * accumulate).batch(consumed)[0]
    )


@given(st.integers(1, 30), st.integers(0, 99))
def test_each_epoch_has_every_sample_once_with_fresh_randomness(count, seed):
    [drawn] = loader(count, 2 * count, seed=seed).batch(0)
    assert sorted(drawn[:count, 0]) == sorted(drawn[count:, 0]) == list(range(count))
    assert len(set(drawn[:, 1])) == 2 * count


@pytest.mark.parametrize("workers", [1, 2])
def test_the_stream_gives_the_batches_in_order(workers):
    source = loader(7, 3)
    streamed = [batch[0].asnumpy() for batch in source.stream(5, 9, workers)]
    np.testing.assert_array_equal(streamed, [source.batch(5 + 3 * number)[0] for number in range(9)])


def test_blas_has_one_thread_while_batches_are_made():
    def threads():
        return max(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")

    with threadpool_limits(2, "blas"):
        assert [threads() for _ in loader(7, 3).stream(0, 2, 1)] == [1, 1]
        assert threads() == 2


def test_uniform_numbers_are_uniform_and_unrelated():
    uniform = Uniform()
    ms.ops.assign(uniform.key, ms.Tensor(2**61 + 5))
    first, second = (uniform((20_000,)).asnumpy() for _ in range(2))
    assert 0 < first.min() < first.max() < 1
    assert stats.kstest(first, "uniform").pvalue > 0.01
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03
    assert abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.03
