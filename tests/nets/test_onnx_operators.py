"""The table of imported operators against ONNX's own tests of them. `pytest -s` prints each case that is left out."""

import node_cases
import pytest

from stepcell.runtime.errors import InputError

DISPUTED = {
    # onnxruntime gives what we do.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    # The remainder of an infinity, or by one.
    "test_mod_float_edge_cases_fmod_0_float32",
}


@pytest.mark.parametrize("mode", ["uncompiled", "planned", pytest.param("compiled", marks=pytest.mark.slow)])
def test_each_case_passes_or_is_refused(tmp_path, mode):
    passed, refused = {}, {}
    for operator, cases in node_cases.cases().items():
        for case in (case for case in cases if case.name not in DISPUTED):
            try:
                node_cases.run(case, tmp_path / "node.onnx", mode)
            except InputError as error:
                refused[case.name] = str(error).rpartition(": ")[2]
            except Exception as error:
                raise AssertionError(case.name) from error
            else:
                passed[case.name] = operator
    print(*(f"{name}: {cause}" for name, cause in refused.items()), f"{len(passed)} pass", sep="\n")
    assert set(passed.values()) == {operator for operator, cases in node_cases.cases().items() if cases}
    assert len(set(passed.values())) >= 120 and len(passed) > 8 * len(refused)
