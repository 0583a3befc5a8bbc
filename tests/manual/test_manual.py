"""Every block of README.md and docs/, and every example, runs as it is typed.

`rules.py` has all that is cut or skipped, `stand_ins.py` the data, and `evidence.py` what a command must leave behind.
`pytest tests/manual` ends with the counts, and `-k pose.md` runs one page.
"""

import shutil

import pytest
from pages import PAGES, steps_of
from reader import Reader


def cases():
    for page in PAGES:
        marks = [
            pytest.mark.xdist_group(page.name),
            *([] if page.name == "README.md" else [pytest.mark.slow]),
        ]
        for step in steps_of(page):
            yield pytest.param(page, step, id=str(step), marks=marks)


@pytest.fixture(scope="module")
def reader(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param.stem)
    with Reader(request.param, folder) as reader:
        yield reader
    shutil.rmtree(folder)  # A run of DETR leaves a gigabyte.


@pytest.mark.parametrize(("reader", "step"), list(cases()), indirect=["reader"], scope="module")
def test_it_runs_as_typed(reader, step, record_property):
    record_property("manual", {"block": f"{step.page.name}:{step.block}", "kind": step.kind})
    reader.follow(step)
