"""The score to beat: from the starting weights, and across a resume that has lost or changed something."""

import shutil

import numpy as np
import pytest
from toy import Points, Toy, ToyConfig, fit, notices, run, variant, weights, without_curves

import stepcell
from stepcell.weights.model_file import read_model

SHORT = {"steps": 2, "norm": False, "dropout": 0}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    without_curves(monkeypatch)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        without_curves(patch)
        return fit(tmp_path_factory.mktemp("start"), **SHORT | {"steps": 12})[0]


@pytest.fixture
def copy(start, tmp_path):
    return shutil.copytree(start.out, tmp_path / "run")


def test_harmful_fine_tuning_keeps_the_start_as_best_and_resumes_exactly(start, tmp_path):
    settings = SHORT | {"weights": str(start.out / "model.safetensors"), "lr": 5.0}
    result, events = fit(tmp_path / "whole", **settings)
    assert result.best == {"step": 0, **start.metrics}
    np.testing.assert_equal(read_model(result.out / "best.safetensors")[1], weights(start.out))
    assert "no better than the start" in notices(events)

    fit(tmp_path / "halves", max_time=1e-3, **settings)
    again, events = fit(tmp_path / "halves", resume=True, max_time=None)
    assert "no better than the start" in notices(events)
    assert again.history == result.history
    assert [line["step"] for line in result.history["val"]] == [0, 2]
    assert (again.out / "model.safetensors").read_bytes() == (result.out / "model.safetensors").read_bytes()


def test_useful_fine_tuning_gets_no_warning(start, tmp_path):
    result, events = fit(
        tmp_path, weights=str(start.out / "model.safetensors"), lr=3e-3, steps=4, batch_size=22
    )
    assert result.best["step"] == 4
    assert "no better" not in notices(events)


def test_with_its_only_checkpoint_damaged_a_run_does_not_start_afresh(copy):
    (copy / "model.safetensors").unlink()
    (copy / "checkpoints/step-00000012/state.safetensors").write_bytes(b"")
    best = (copy / "best.safetensors").read_bytes()
    for _ in range(2):
        with pytest.raises(stepcell.InputError, match=r"no sound checkpoint.*best\.safetensors"):
            fit(copy, resume=True, val_every=1)
    assert (copy / "best.safetensors").read_bytes() == best


def test_with_its_checkpoints_deleted_a_run_keeps_the_earlier_best(copy):
    (copy / "model.safetensors").unlink()
    shutil.rmtree(copy / "checkpoints")
    best = (copy / "best.safetensors").read_bytes()
    _, events = fit(copy, resume=True, steps=1)
    assert (copy / "best-step-12.safetensors").read_bytes() == best
    assert "kept as best-step-12" in notices(events)


class Shifted(Points):
    def sample(self, index, rng):
        x, y = super().sample(index, rng)
        return x, y + 3


@pytest.mark.parametrize("steps", [12, 13])
def test_other_validation_samples_of_the_same_count_rescore_the_best_model(copy, start, steps):
    task = variant(
        build_dataset=lambda self, split: (
            Shifted(self.config, 5) if split == "val" else Points(self.config, 22)
        )
    )
    result, events = fit(copy, trainer=task, resume=True, steps=steps)
    assert "The validation has changed" in notices(events)
    scored = run("eval", task, weights=str(copy / "best.safetensors"), out=str(copy / "eval"))
    assert result.best["loss"] == pytest.approx(scored.metrics["loss"])
    assert result.best["loss"] > 10 * start.best["loss"]
    assert result.best["step"] == read_model(copy / "best.safetensors")[0].step


def test_an_extended_run_that_is_cut_off_has_no_result(copy, tmp_path):
    mirror = shutil.copytree(copy, tmp_path / "mirror")
    fit(copy, resume=True, steps=20, max_time=1e-3, train_url=str(mirror))
    assert not (copy / "result.json").exists()
    assert not (mirror / "result.json").exists()


def test_after_fit_the_trainer_uses_the_trained_weights(start, tmp_path):
    settings = {"out": tmp_path, "weights": start.out / "model.safetensors", "steps": 2, "mode": "pynative"}
    trainer = Toy(stepcell.resolve(ToyConfig, settings), quiet=True)
    result, x = trainer.fit(), np.float32([0.5, -1, 2])
    written = (tmp_path / "result.json").read_bytes()
    assert trainer.evaluate().metrics == result.metrics != start.metrics
    np.testing.assert_equal(trainer.predictor()(x), stepcell.load(tmp_path / "model.safetensors", Toy)(x))
    assert (tmp_path / "result.json").read_bytes() == written
