"""Model files, checkpoints and configs of every release open whole, compute the same, and resume.

`released_runs.py` made `stored/` and `tensors.txt` with those releases. No byte of them may change.
"""

import json
import shutil
from functools import reduce

import numpy as np
import pytest
import yaml
from released_runs import FORMATS, HERE, NETWORKS, RUNS, STOPPED, outputs, tensors, trainer_of
from safetensors.numpy import load_file

import stepcell

SECTIONS = [section.splitlines() for section in (HERE / "tensors.txt").read_text().split("\n\n")]
TENSORS = {title.removeprefix("# "): lines for title, *lines in SECTIONS}

RENAMED = {"trunk": "backbone"}


@pytest.fixture(params=FORMATS)
def stored(request):
    return HERE / "stored" / request.param


def leaves(settings, path=()):
    for name, value in settings.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, (*path, name))
        else:
            yield (*path, name), value


@pytest.mark.parametrize("task", RUNS)
def test_a_config_keeps_every_setting(task, stored):
    file = stored / task / "config.yaml"
    settings = yaml.safe_load(file.read_text())
    assert settings.pop("format_version") == FORMATS[stored.name]
    config = trainer_of(task, {"config": str(file)}).config
    for path, value in leaves({RENAMED.get(name, name): value for name, value in settings.items()}):
        assert json.loads(json.dumps(reduce(getattr, path, config))) == value, path


@pytest.mark.parametrize("task", RUNS)
def test_a_model_gives_the_recorded_outputs(task, stored):
    found = outputs(task, stored / task / "model.safetensors")
    with np.load(stored / task / "outputs.npz") as recorded:
        assert set(found) == set(recorded)
        for name, expected in recorded.items():
            slack = 1 if expected.dtype == np.uint8 else 1e-3 * expected.std()
            np.testing.assert_allclose(np.float64(found[name]), expected, 1e-5, slack, err_msg=name)


@pytest.mark.parametrize("task", RUNS)
def test_a_stopped_run_resumes_to_the_recorded_weights(task, stored, tmp_path):
    released, events = stored / task, []
    shutil.copytree(released / STOPPED, tmp_path / STOPPED)
    shutil.copy(released / "config.yaml", tmp_path)
    trainer = trainer_of(task, {"out": str(tmp_path), "resume": True}, [events.append])
    build = trainer.build_dataset
    trainer.build_dataset = lambda split: build(split) if split == "train" else None  # to save time
    result = trainer.fit()

    notices = "\n".join(event.text for event in events if isinstance(event, stepcell.Notice))
    assert "Changed since" not in notices
    assert [event.step for event in events if isinstance(event, stepcell.Stepped)] == [29, 30]
    before = load_file(released / STOPPED / "state.safetensors")
    found, expected = (load_file(run / "model.safetensors") for run in (result.out, released))
    before, expected = (
        {name.replace("trunk.", "backbone."): file[name] for name in file} for file in (before, expected)
    )
    assert set(found) == set(expected)
    # Adam turns the rounding of a gradient near zero into a whole step, so the typical weight is compared.
    moved = np.concatenate([abs(expected[name] - before[f"network.{name}"]).ravel() for name in expected])
    missed = np.concatenate([abs(expected[name] - found[name]).ravel() for name in expected])
    assert np.quantile(missed[moved > 0] / moved[moved > 0], 0.9) < 0.01
    assert missed.max() < moved.max()


@pytest.mark.parametrize("name", NETWORKS)
def test_tensors_keep_their_names_and_shapes(name):
    assert sorted(tensors(name)) == sorted(line.replace("trunk.", "backbone.") for line in TENSORS[name])
