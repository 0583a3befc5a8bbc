"""Placing a process among ranks and cards, and what it asks of back ends that are not here."""

import inspect
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn
from mindspore.run_check._check_version import AscendEnvChecker

from stepcell.kernels.cells import BFLOAT16
from stepcell.runtime import internals
from stepcell.runtime.errors import InputError
from stepcell.runtime.process import device, environment, launch
from stepcell.runtime.process.ranks import Ranks
from stepcell.runtime.process.sinking import Sunk
from stepcell.runtime.randomness import Uniform
from stepcell.trainers.configs.base import LossScaleConfig, TrainConfig
from stepcell.trainers.engine.assembly import Assembly, Objective
from stepcell.trainers.step import Report, TrainStep

MSRUN = {"MS_ROLE": "MS_WORKER", "MS_WORKER_NUM": "16", "RANK_SIZE": "16", "DEVICE_ID": "3"}
TABLE = {"RANK_TABLE_FILE": "hccl.json", "RANK_SIZE": "8", "RANK_ID": "3", "DEVICE_ID": "3"}


@pytest.mark.parametrize(
    ("variables", "world", "local", "cards"),
    [
        ({}, 1, 1, (0, 4)),
        ({"RANK_SIZE": "8"}, 1, 1, (0, 4)),
        ({"RANK_SIZE": "8", "RANK_TABLE_FILE": "hccl.json"}, 1, 1, (0, 4)),
        (TABLE, 8, 8, (3, 4)),
        (MSRUN, 16, 8, (3, 7)),
        (MSRUN | {environment.SUPERVISED: "1"}, 16, 16, (3, 7)),
    ],
)
def test_a_process_knows_its_place(monkeypatch, variables, world, local, cards):
    monkeypatch.setattr(os, "environ", variables)
    assert (environment.world_size(), environment.local_size()) == (world, local)
    assert (environment.card(None), environment.card(4)) == cards


def test_ranks_under_msrun_share_the_cores_of_their_host():
    rank = "from stepcell.runtime.process.environment import local_size; print(local_size())"
    launcher = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {rank!r}])"
    command = [sys.executable, "-c", launcher, "--worker_num=16", "--local_worker_num=2"]
    assert subprocess.check_output(command, env=os.environ | MSRUN) == b"2\n"


def test_our_ranks_do_not_inherit_a_rank_table(monkeypatch, capfd):
    for name, value in TABLE.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(launch, "_SCHEDULER", "")
    shown = "import os; print(*map(os.environ.get, ['RANK_TABLE_FILE', 'RANK_SIZE', 'RANK_ID', 'DEVICE_ID']))"
    assert launch.supervise([sys.executable, "-c", shown], 2, "CPU") == 0
    assert capfd.readouterr().out == "None 2 0 0\n"


@pytest.mark.parametrize(
    ("target", "cause"), [("Ascend", r"libmindspore_ascend.*\.so"), ("GPU", "CUDA_HOME is")]
)
def test_a_missing_back_end_is_explained(monkeypatch, target, cause):
    if device._BACKENDS[target].is_available() or sys.platform != "linux" or os.environ.get("CUDA_HOME"):
        pytest.skip(f"needs Linux without {target} libraries")
    with pytest.raises(InputError, match=f"^--device_target {target}: .*{cause}.* It needs"):
        device.start(target, None, None, 1)


def test_the_versions_that_we_name_are_mindspores():
    *some, last = AscendEnvChecker(None).version
    assert f"CANN {', '.join(some)} or {last} " in device._NEEDS["Ascend"]


def test_deterministic_reaches_mindspore(monkeypatch):
    calls = []
    monkeypatch.setattr(ms, "set_deterministic", calls.append)
    for deterministic in False, True:
        device.start("CPU", None, None, 1, deterministic)
    assert calls == [True]


@pytest.mark.parametrize(
    ("key", "bits"),
    [
        (0, [3810561, 1404496, 66589]),
        (2**31 + 3, [2878223, 7778303, 7180195]),
        (2**61 + 2**32 - 1, [2583860, 7589436, 1326616]),
        (4611686018427380000, [4444378, 1266516, 7432558]),
    ],
)
def test_the_hash_in_int32_draws_the_released_numbers(key, bits):
    uniform = Uniform()
    ms.ops.assign(uniform.key, ms.Tensor(key))
    assert (uniform((3,)).asnumpy() * 2**23 - 0.5).tolist() == bits


def test_the_cards_that_saturate_are_told_as_mindspore_tells_them():
    theirs = inspect.getsource(nn.TrainOneStepWithLossScaleCell)
    ours = inspect.getsource(internals.saturates).split('"""')[2].split('"')[1::2]
    assert len(ours) == 6
    assert [word for word in ours if word not in theirs] == []
    assert all(f"{type(operator).__name__}()(status)" in theirs for operator in internals.status_operators())
    assert not internals.saturates()


def test_sinking_runs_through_mindspores_own_code_up_to_the_cards_queue(monkeypatch):
    sink = inspect.getmodule(ms.data_sink)
    dataset = ms.dataset.NumpySlicesDataset((np.float32([[1], [2]]), np.int32([[3], [4]])), shuffle=False)
    rows, queue = (
        dataset.create_tuple_iterator(),
        mock.create_autospec(ms.dataset.engine.datasets.TransferDataset),
    )
    queue.queue_name = "queue"
    context = SimpleNamespace(**vars(sink.context) | {"get_context": {"device_target": "GPU"}.get})
    monkeypatch.setattr(sink, "context", context)
    monkeypatch.setattr(sink, "_exec_datagraph", lambda *_, **__: queue)
    monkeypatch.setattr(sink, "_set_dataset_mode_config", lambda mode: None)
    monkeypatch.setattr(sink.ops, "GetNext", lambda *_: rows.__next__)
    sunk = Sunk(dataset)
    assert [[x.item() for x in next(sunk)] for _ in range(2)] == [[1, 3], [2, 4]]
    sunk.stop()
    assert [call[0] for call in queue.method_calls] == ["send", "stop_send", "release"]


def assembled(target, **settings):
    network = nn.SequentialCell(nn.Dense(2, 2), nn.BatchNorm1d(2))
    loss = nn.WithLossCell(network, nn.MSELoss())
    objectives = [Objective("main", loss, nn.SGD(loss.trainable_params(), 0.1))]
    return Assembly(
        network, objectives, np.ones(1), TrainConfig(**settings), device.Device(target, 1, Ranks())
    )


def test_bfloat16_spares_the_norms_and_needs_no_scale():
    assembly = assembled("Ascend", amp="O2", amp_dtype="bfloat16")
    dense, norm = (cell.get_flags() for cell in assembly.network)
    assert (dense.get("bf16"), norm.get("bf16"), norm.get("fp32")) == (True, False, True)
    assert not assembly.steps["main"].scale.enabled


@pytest.mark.parametrize(
    ("has", "fast", "lack"),
    [(True, True, None), (False, True, "AVX-512 BF16"), (True, False, "fast kernels")],
)
def test_on_a_cpu_bfloat16_is_the_kernels_or_a_notice(has, fast, lack, caplog):
    with mock.patch("stepcell.trainers.engine.assembly.has_bfloat16", return_value=has):
        dense = assembled("CPU", amp="O2", amp_dtype="bfloat16", fast_kernels=fast).network[0]
    assert not dense.get_flags().get("bf16") and (BFLOAT16 in vars(dense)) == (lack is None)
    assert [lack in message and "float32" in message for message in caplog.messages] == [True] * bool(lack)


@pytest.mark.parametrize(
    ("target", "settings", "said"),
    [
        ("CPU", {"sink": True}, "--sink true: needs a GPU"),
        ("Ascend", {"amp_dtype": "bfloat16"}, "needs --amp O2"),
    ],
)
def test_what_cannot_run_is_refused_by_its_flag(target, settings, said):
    with pytest.raises(InputError, match=said):
        assembled(target, **settings)


class Card(nn.Cell):
    """A loss that stays finite, and stands in for a register that a large input sets."""

    def __init__(self):
        super().__init__()
        self.weight = ms.Parameter(np.ones(1, np.float32), "weight")
        self.register = ms.Parameter(np.ones(8, np.int32), "register", requires_grad=False)

    def construct(self, x):
        ms.ops.assign_add(self.register, (x > 9).astype(ms.int32) * ms.Tensor([1] + [0] * 7, ms.int32))
        return (self.weight * x).sum()

    def clear(self, status):
        return ms.ops.assign(self.register, status)

    def get(self, status):
        return self.register + status


@pytest.mark.parametrize("level", ["O0", "O1"])
def test_an_overflow_without_infinities_skips_and_lowers_the_scale(monkeypatch, level):
    card, levels, executor = Card(), set(), ms.graph.api._JitExecutor
    stock = executor.compile

    def spy(self, *args, **kwargs):
        levels.add(self.jit_config_dict["jit_level"])
        return stock(self, *args, **kwargs)

    monkeypatch.setattr(executor, "compile", spy)
    monkeypatch.setattr(internals, "saturates", lambda: True)
    monkeypatch.setattr(internals, "status_operators", lambda: (card.clear, card.get))
    scaling = LossScaleConfig(name="dynamic", value=64)
    step = TrainStep(card, nn.SGD([card.weight], 0.25), scaling=scaling, jit_level=level)
    reports = [Report.read(step(ms.Tensor([x]))) for x in (1.0, 10.0, 1.0)]
    assert [(r.applied, r.loss_scale) for r in reports] == [(True, 64), (False, 64), (True, 32)]
    assert card.weight.asnumpy() == 0.5
    assert levels == {level}
