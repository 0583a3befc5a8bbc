"""The sharded classifier on 2 and then 3 real ranks."""

import sys

import face_rank
import numpy as np
import pytest
from commands import ROOT
from face_files import write_people

from stepcell.runtime.process.launch import supervise


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """By number of ranks, each rank's arrays. The job of 3 resumes the finished run of 2."""
    folder = tmp_path_factory.mktemp("ranks")
    write_people(folder / "people", [f"person{number}" for number in range(41)], each=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "src"))
        for size in (2, 3):
            assert supervise([sys.executable, face_rank.__file__, str(folder)], size, "CPU") == 0
    return {size: [np.load(folder / f"{size}.{rank}.npz") for rank in range(size)] for size in (2, 3)}


def joined(ranks, name):
    return np.concatenate([rank[name] for rank in ranks])


def test_shards_give_the_whole_softmax_and_survive_another_number_of_ranks(found):
    for size, ranks in found.items():
        whole = face_rank.gradients(face_rank.classifier(), *face_rank.problem(size))
        for rank in ranks:
            assert abs(rank["loss"] - whole["loss"]) < 1e-5
        for name in ("dx", "dw"):  # The train step divides by the number of ranks.
            sharded = joined(ranks, name) / size
            assert np.abs(whole[name]).max() > 0.1
            assert np.abs(sharded[: len(whole[name])] - whole[name]).max() < 1e-5
            assert not sharded[len(whole[name]) :].any()

        used = np.flatnonzero(joined(ranks, "sampled dw").any(axis=1))
        assert len(used) == 2 * 12 and set(face_rank.problem(size)[1]) <= set(used)
        assert len({float(rank["sampled loss"]) for rank in ranks}) == 1
        assert ranks[0]["sampled loss"] < whole["loss"]

    for name in ("weight", "velocity"):
        before, after = joined(found[2], name), joined(found[3], name)
        assert (len(before), len(after)) == (64, 48)
        assert np.array_equal(after, before[:48]) and after[:37].any(axis=1).all()
