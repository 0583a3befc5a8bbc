"""The fast path proves itself, and where it fails the stock operators run."""

import logging
import re
import shutil

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn, ops
from toy import fit, notices, variant, weights

from stepcell.kernels import build, fastpath, operators
from stepcell.kernels.fastpath import REQUIRED, accelerate
from stepcell.kernels.layers import is_fast
from stepcell.kernels.selftest import __main__ as selftest
from stepcell.kernels.selftest.trial import Mismatch, Trial
from stepcell.runtime.errors import RunError

KERNELS = [
    name for file in build.SOURCES.glob("*.cc") for name in re.findall(r"KERNEL\((\w+)", file.read_text())
]


@pytest.mark.parametrize("kernel", sorted(KERNELS))
def test_the_self_test_finds_one_wrong_value_of_any_kernel(kernel, monkeypatch):
    call = Trial.call

    def spoilt(self, name, inputs, *shapes):
        arrays = [array for array in inputs if isinstance(array, np.ndarray)]
        before = [array.copy() for array in arrays]
        outputs = call(self, name, inputs, *shapes)
        changed = [a for a, b in zip(arrays, before, strict=True) if not np.array_equal(a, b, equal_nan=True)]
        if name == kernel:
            first = [*changed, *outputs][0]
            first.flat[-1] += 0.05 * np.abs(first).max()
        return outputs

    monkeypatch.setattr(Trial, "call", spoilt)
    monkeypatch.setattr(selftest, "SIZES", selftest.SIZES[:2])
    with pytest.raises(Mismatch):
        selftest.run(str(operators.library()))


@pytest.fixture
def unbuilt(tmp_path, monkeypatch):
    """The process has yet to build its kernels, from a folder of sources that this returns."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    shutil.copy(build.SOURCES / "layouts.h", tmp_path)
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    monkeypatch.setattr(fastpath, "library", operators.library.__wrapped__)
    fastpath.available.cache_clear()
    yield tmp_path
    fastpath.available.cache_clear()


@pytest.mark.parametrize(
    ("compiler", "body", "cause"),
    [
        ("no-such-compiler", "", "no-such-compiler"),
        ("false", "", "false exited"),
        ("c++", "", "self-test failed: RunChain differs from NumPy"),
        ("c++", "__builtin_trap();", "self-test crashed"),
    ],
)
def test_without_sound_kernels_there_is_one_notice_and_stock_cells(
    compiler, body, cause, unbuilt, monkeypatch, caplog
):
    monkeypatch.setenv("CXX", compiler)
    (unbuilt / "all.cc").write_text(f'extern "C" {{ void set_threads() {{}} void RunChain() {{ {body} }} }}')
    cells = [nn.Conv2d(3, 4, 3), nn.Conv2d(3, 4, 3)]
    with pytest.raises(RunError, match=cause):
        accelerate(cells[0], 1)
    monkeypatch.delenv(REQUIRED)
    with caplog.at_level(logging.WARNING):
        for cell in cells:
            accelerate(cell, 1)
    assert not any(map(is_fast, cells))
    (notice,) = caplog.messages
    assert cause in notice
    assert "\n" not in notice


class Penalised(nn.Cell):
    """A gradient penalty, which needs the second derivatives that the kernels lack."""

    def __init__(self, network):
        super().__init__()
        self.network, self.slope = network, ms.grad(network)

    def construct(self, x, y):
        return {"fit": ((self.network(x) - y) ** 2).mean(), "penalty": (self.slope(x) ** 2).mean()}


WithPenalty = variant(build_loss=lambda self, network: Penalised(network))
PLAIN = {"norm": False, "dropout": 0.0, "steps": 3, "mode": "graph"}


def test_a_step_that_does_not_compile_goes_on_with_stock_operators(tmp_path, monkeypatch):
    with pytest.raises(RunError, match="does not compile with the fast kernels"):
        fit(tmp_path / "required", trainer=WithPenalty, **PLAIN)
    monkeypatch.delenv(REQUIRED)
    _, events = fit(tmp_path / "fast", trainer=WithPenalty, **PLAIN)
    assert notices(events).count("stock operators") == 1
    assert "no second derivatives" in notices(events)
    fit(tmp_path / "stock", trainer=WithPenalty, fast_kernels=False, **PLAIN)
    np.testing.assert_equal(weights(tmp_path / "fast"), weights(tmp_path / "stock"))


def test_a_users_own_fault_is_not_blamed_on_the_kernels(tmp_path, monkeypatch):
    class Misshapen(Penalised):
        def construct(self, x, y):
            return ops.matmul(self.network(x), x).mean()

    monkeypatch.delenv(REQUIRED)
    events = []
    with pytest.raises(Exception, match="MatMul"):
        fit(tmp_path, events.append, trainer=variant(build_loss=lambda self, net: Misshapen(net)), **PLAIN)
    assert "stock operators" not in notices(events)


def test_a_kernels_exception_keeps_its_message():
    x, filters = Tensor(np.ones((1, 3, 4, 4), np.float32)), Tensor(np.ones((5, 7, 1, 1), np.float32))
    with pytest.raises(RuntimeError, match="shapes disagree"):
        operators.shaped_like("ConvolveGrad", 2)(x, filters, x, operators.floats(1, 1, 1, 1, 0, 0)).asnumpy()


@pytest.mark.parametrize("channels", [3, 16, 35])
@pytest.mark.parametrize("size", [1, 2])
def test_relu_after_a_convolution_makes_minus_infinity_zero(channels, size):
    cell = nn.SequentialCell([nn.Conv2d(2, channels, size, size, weight_init="ones"), nn.ReLU()])
    accelerate(cell, 1)
    x = np.ones((1, 2, 6, 6), np.float32)
    x[0, 0, 0, 0] = -np.inf
    due = np.full((1, channels, 6 // size, 6 // size), 2.0 * size**2)
    due[:, :, 0, 0] = 0
    np.testing.assert_array_equal(cell(Tensor(x)).asnumpy(), due)


@pytest.mark.parametrize("place", range(4))
def test_max_pooling_passes_nan_on(place):
    cell, x = nn.MaxPool2d(2, 2), np.arange(8, dtype=np.float32).reshape(1, 2, 2, 2)
    accelerate(cell, 1)
    x.flat[place] = np.nan
    np.testing.assert_array_equal(cell(Tensor(x)).asnumpy().ravel(), [np.nan, 7])
