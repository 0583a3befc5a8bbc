"""Each preset, architecture and published model trains, compiled, as it does on stock operators, and is then used."""

import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor

import onnx_graphs
import pytest
import table_rows
import twin_runs
from commands import ROOT
from published_stand_ins import provide_model

from stepcell.trainers.tasks import TASKS, trainer_spec

pytestmark = pytest.mark.slow

# Each row gets a new process, for its peak memory. They are forks of one that has done the importing.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["stepcell", *(trainer_spec(task).partition(":")[0] for task in TASKS)])


def each(rows):
    return pytest.mark.parametrize("row", rows.values(), ids=rows)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "src"))  # The server would preload any installed stepcell.
    with ProcessPoolExecutor(1, FORKS) as pool:
        yield lambda row: pool.submit(twin_runs.run, row, tmp_path).result()
    shutil.rmtree(tmp_path)


@each(table_rows.presets())
def test_preset(row, run):
    assert run(row) < 4e9


@each(table_rows.architectures())
def test_architecture(row, run):
    for name, write in onnx_graphs.BY_ROW.items():
        write(f"{name}.onnx")
    run(row)


@each(table_rows.models())
def test_published_model(row, run):
    provide_model(row.settings["weights"])
    run(row)
