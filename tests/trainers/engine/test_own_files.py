"""No verb overwrites or hides a file that it did not write; and what `eval` writes."""

import csv
import json
import logging

import numpy as np
import pytest
from toy import Points, fit, notices, run, variant, without_curves

import stepcell
from stepcell.runtime.io.written import OutputFolder, is_output_folder, without_outputs
from stepcell.runtime.metric import Breakdown
from stepcell.runtime.pictures import Matrix


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        without_curves(patch)
        return str(fit(tmp_path_factory.mktemp("model"), steps=1)[0].out / "model.safetensors")


@pytest.mark.parametrize(
    ("verb", "name", "settings"),
    [
        ("fit", "samples.png", {}),
        ("fit", "train.log", {"resume": True}),
        ("eval", "result.json", {}),
        ("eval", "scores.csv", {}),
        ("check", "samples.png", {}),
        ("export", "model.ckpt", {"format": "ckpt"}),
        ("export", "model.json", {"format": "ckpt"}),
    ],
)
def test_a_users_file_is_not_overwritten(model, tmp_path, verb, name, settings):
    (tmp_path / name).write_text("mine")
    with pytest.raises(stepcell.InputError, match=f"--out .*{name}: would be overwritten"):
        run(verb, weights=model, out=str(tmp_path), **settings)
    assert {path.name: path.read_text() for path in tmp_path.iterdir() if path.name != ".lock"} == {
        name: "mine"
    }


def test_a_verb_replaces_its_own_file_until_someone_edits_it(model, tmp_path):
    for _ in range(2):
        run("eval", weights=model, out=str(tmp_path))
    (tmp_path / "result.json").write_text("my notes")
    with pytest.raises(stepcell.InputError, match="would be overwritten"):
        run("eval", weights=model, out=str(tmp_path))


def test_a_failed_command_leaves_nothing(model, tmp_path):
    (tmp_path / "input.txt").touch()
    with pytest.raises(stepcell.InputError):
        run("predict", weights=model, input=str(tmp_path / "input.txt"), out=str(tmp_path / "out"))
    assert not (tmp_path / "out").exists()


def test_only_written_files_are_passed_over(tmp_path):
    out = tmp_path / "out"
    with OutputFolder(out).writing("deep/a.png") as partial:
        partial.write_text("prediction")
    assert is_output_folder(out)
    assert without_outputs([out / "deep/a.png"], out) == [out / "deep/a.png"]  # Asked for by name.
    (out / "deep/b.png").write_text("photograph")
    assert not is_output_folder(out)
    assert without_outputs(sorted(out.rglob("*.png")), tmp_path) == [out / "deep/b.png"]
    (out / "deep/a.png").write_text("a photograph of the same name")
    assert len(without_outputs(out.rglob("*.png"), tmp_path)) == 2


def test_an_empty_mark_of_the_first_release_never_hides_in_silence(tmp_path, caplog):
    for name in (".stepcell", "a.png"):
        (tmp_path / name).touch()
    with caplog.at_level(logging.WARNING, "stepcell"):
        assert is_output_folder(tmp_path)
    assert f"delete {tmp_path / '.stepcell'}" in caplog.text
    with pytest.raises(stepcell.InputError, match="would be overwritten"):
        OutputFolder(tmp_path).reserve(["a.png"])

    for name in ("config.yaml", "samples.png"):  # A run was made in a folder of photographs.
        (tmp_path / name).touch()
    assert not is_output_folder(tmp_path)
    assert without_outputs(tmp_path.glob("*.png"), tmp_path) == [tmp_path / "a.png"]


class Drawn(Points):
    def source(self, index):
        return f"image\n{index}"

    def draw(self, sample):
        return [stepcell.Panel("", np.zeros((2, 2)))]


class Scripted(stepcell.Metric):
    main = "score"

    def record(self, index, sample, prediction):
        return [0.5, np.nan, 0.1, 0.9, 0.3][index]

    def summarise(self, records):
        details = {f"class {n}": {"score": n} for n in range(13)}
        return stepcell.Scores(
            {"score": 0.5}, baseline=stepcell.Baseline("chance", {"score": 0.5}), details=details
        )

    def breakdown(self, records):
        confusion = Matrix("confusion", np.eye(2), "ab", "ab")
        return Breakdown(
            {"score": records}, {"confusion.png": [[confusion]], "kinds.csv": {"missed": {"count": 2}}}
        )


def test_eval_scores_each_sample_draws_the_worst_and_warns_of_a_tie(model, tmp_path, monkeypatch):
    drawn, events = {}, []

    def save_grid(rows, path, title):
        drawn[path.name.removeprefix(".partial-")] = [row[0].title for row in rows]
        path.touch()

    monkeypatch.setattr("stepcell.trainers.engine.output.save_grid", save_grid)
    task = variant(build_metric=lambda self: Scripted(), build_dataset=lambda self, _: Drawn(self.config, 5))
    run("eval", task, [events.append], weights=model, out=str(tmp_path))

    def table(name):
        with (tmp_path / name).open(encoding="utf-8-sig", newline="") as file:
            return list(csv.reader(file))

    assert table("scores.csv")[:3] == [["name", "score"], ["image\n0", "0.5"], ["image\n1", ""]]
    assert drawn["worst.png"] == [
        f"image\n{n}: score {v}" for n, v in [(2, 0.1), (4, 0.3), (0, 0.5), (3, 0.9)]
    ]
    assert drawn["confusion.png"] == ["confusion"]
    assert table("kinds.csv") == [["name", "count"], ["missed", "2"]]
    assert len(table("details.csv")) == 1 + len(json.loads((tmp_path / "result.json").read_text())["details"])
    assert "does not beat its baseline, chance" in notices(events)


def test_a_run_whose_last_upload_fails_ends_with_an_error_and_resuming_copies_it(tmp_path, monkeypatch):
    def refuse(self, name):
        raise OSError("no route")

    remote = tmp_path / "remote"
    with (
        monkeypatch.context() as patch,
        pytest.raises(stepcell.RunError, match="--train_url is not complete"),
    ):
        patch.setattr("stepcell.runtime.io.mirror.Mirror._upload", refuse)
        patch.setattr("stepcell.runtime.io.remote.RETRY_WAITS", ())
        fit(tmp_path / "run", train_url=str(remote))
    assert (tmp_path / "run/model.safetensors").exists()
    fit(tmp_path / "run", train_url=str(remote), resume=True)
    assert (remote / "model.safetensors").read_bytes() == (tmp_path / "run/model.safetensors").read_bytes()
