"""A layout that Python and C++ share cannot change on one side alone."""

import re
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pytest
from mindspore import Tensor

from stepcell.kernels import build, layouts, operators
from stepcell.kernels.build import BuildError, build_library
from stepcell.kernels.fastpath import accelerate
from stepcell.kernels.stages import Chain, Stage
from stepcell.nets.attention import Attend
from stepcell.nets.detection.roi_align import PyramidRoIAlign

HEADER = (build.SOURCES / "layouts.h").read_text()
IMAGE = Tensor(np.ones((1, 3, 5, 5), np.float32))


@pytest.fixture
def header(tmp_path, monkeypatch):
    """A copy of layouts.h as the only source, which has built once as it is."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    (tmp_path / "layouts.h").write_text(HEADER)
    assert build_library().exists()
    return tmp_path / "layouts.h"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("epsilon, momentum", "momentum, epsilon", "StageSettings.epsilon differs"),
        ("float group, decay;", "float group, decay, rate;", "WeightSettings differs"),
        ("float saves, ", "float ", "saves"),
        ("float group, decay;", "int group; float decay;", "WeightSettings.group differs"),
        ("dilation_h, dilation_w", "dilation_w, dilation_h", "ConvSettings.dilation_h differs"),
        ("FROZEN, LIVE", "LIVE, FROZEN", "Norm.FROZEN differs"),
        ("DENSE, COUNT", "DENSE, SPARSE, COUNT", "Product differs"),
        ("ALIGNMENT = 16", "ALIGNMENT = 8", "SAVED_ALIGNMENT differs"),
    ],
)
def test_a_change_in_the_header_alone_does_not_build(header, old, new, cause):
    header.write_text(HEADER.replace(old, new))
    with pytest.raises(BuildError, match=cause):
        build_library()


def record(*fields):
    return NamedTuple("WeightSettings", [(field, float) for field in fields])


@pytest.mark.parametrize(
    ("table", "changed", "cause"),
    [
        ("RECORDS", record("decay", "group"), "WeightSettings.decay differs"),
        ("RECORDS", record("group"), "WeightSettings differs"),
        ("RECORDS", record("group", "decay", "rate"), "rate"),
        ("ENUMS", IntEnum("Norm", "NONE LIVE FROZEN", start=0), "Norm.LIVE differs"),
        ("ENUMS", IntEnum("Norm", "NONE FROZEN", start=0), "Norm differs"),
    ],
)
def test_a_change_in_python_alone_neither_builds_nor_finds_the_cached_library(
    header, monkeypatch, table, changed, cause
):
    monkeypatch.setattr(layouts, table, (changed,))
    with pytest.raises(BuildError, match=cause):
        build_library()


def test_every_struct_of_the_header_is_asserted():
    asserted = {kind.__name__ for kind in (*layouts.RECORDS, *layouts.ENUMS)}
    assert set(re.findall(r"struct (\w+)", HEADER)) == asserted


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda table, weights, saved: ([*table, 0], weights, saved), "settings: 23 and 22"),
        (lambda table, weights, saved: (table, weights * 2, saved), "tensors: 7 and 6"),
        (lambda table, weights, saved: (table, weights, saved + 16), "saved floats: 32 and 16"),
    ],
)
def test_a_chain_refuses_other_counts_than_it_reads(change, cause):
    chain, dummy = Chain((Stage(0, slope=0),), saves=True, frozen=False), operators.floats(0)
    table, weights, saved = change(chain.table(IMAGE.shape), [dummy], chain.saved_size([IMAGE.shape]))
    run = operators.custom("RunChain", lambda x, *_: (x, (saved,)), outputs=2)
    with pytest.raises(RuntimeError, match=f"Python and C\\+\\+ disagree on the number of {cause}"):
        run(IMAGE, operators.floats(*table), *weights, dummy)[0].asnumpy()


def test_a_kernel_refuses_a_tensor_too_many():
    with pytest.raises(RuntimeError, match="number of tensors: 4 and 3"):
        operators.shaped_like("Uniform", 1)(IMAGE, IMAGE, IMAGE).asnumpy()


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (lambda: PyramidRoIAlign([(5, 5)], [4]), [(IMAGE,), Tensor([[[0.0, 0, 9, 9]]])]),
        (lambda: Attend(5, 1), [IMAGE[0], IMAGE[0], IMAGE[0], None, None]),
    ],
)
def test_a_setting_that_a_cell_adds_and_its_kernel_lacks_is_refused(make, inputs, monkeypatch):
    cell = make()
    kernel = cell.kernel()
    longer = kernel._replace(settings=(*kernel.settings, 1))
    monkeypatch.setattr(type(cell), "kernel", lambda self: longer)
    accelerate(cell, 1)
    with pytest.raises(RuntimeError, match="disagree on the number of settings"):
        cell(*inputs).asnumpy()
