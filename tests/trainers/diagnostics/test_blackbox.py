"""Every NaN gets an explanation."""

import json

import numpy as np
import pytest
import safetensors.numpy
from toy import Toy, ToyConfig, fit, notices

import stepcell


def assert_saved_weights_are_finite(run):
    files = list(run.rglob("*.safetensors"))
    assert files
    assert all(
        np.isfinite(array).all() for file in files for array in safetensors.numpy.load_file(file).values()
    )


def test_one_bad_file_is_named_while_the_run_goes_on(tmp_path):
    result, events = fit(tmp_path, spoilt=7, log_every=100)
    assert "[red]point 7.npy holds NaN" in notices(events)
    assert result.steps == 8
    assert [event.skipped for event in events if isinstance(event, stepcell.Logged)][-1] in (1, 2)
    assert_saved_weights_are_finite(tmp_path)


@pytest.mark.parametrize(
    ("settings", "cause", "cell"),
    [
        (
            {"spoilt": 2, "count": 8, "accumulate": 2},
            "the input [red]point 2.npy holds NaN",
            "network.0 (Dense)",
        ),
        ({"fault": "term", "mode": "graph"}, "the loss term 'log' is nan", "the loss (Loss)"),
        ({"fault": "gradient"}, "not the gradient of network.4.bias", "none"),
    ],
)
def test_a_streak_stops_the_run_and_can_be_replayed(tmp_path, settings, cause, cell):
    with pytest.raises(stepcell.RunError) as stopped:
        fit(tmp_path, max_skips=3, log_every=4, **settings)
    box = tmp_path / "blackbox"
    assert cause in str(stopped.value)
    assert f"replay --input {box} --mode pynative" in str(stopped.value)
    report = json.loads((box / "report.json").read_text())
    assert report["step"] == 1
    assert len(report["sources"]) == 4 * settings.get("accumulate", 1)
    assert_saved_weights_are_finite(tmp_path)

    findings = Toy(stepcell.resolve(ToyConfig, {"input": str(box)}, "replay"), quiet=True).replay()
    assert findings["first non-finite cell"] == cell
    assert cause in findings["then"]
    assert "finite this time" not in findings["now"]


def test_a_short_run_that_never_updates_is_no_success(tmp_path):
    with pytest.raises(stepcell.RunError, match="'log' is nan"):
        fit(tmp_path, fault="term", steps=2)
