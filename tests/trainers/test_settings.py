"""Flags, YAML files and presets: what people type, and what they are told."""

import subprocess
import sys

import attrs
import pytest
from commands import ROOT, stepcell
from hypothesis import given
from hypothesis import strategies as st

from stepcell import DenoisingConfig, DetectionConfig, EditingConfig, InputError, resolve
from stepcell.cli import TASKS, main
from stepcell.runtime.locate import locate
from stepcell.trainers.configs.backbone import BackboneConfig
from stepcell.trainers.configs.flags import Flags
from stepcell.trainers.configs.storing import dump, storable

CLEAN = "lr: 0.0001\ndata: my photos\nnet:\n  depth: 5\noptimizer:\n  rates: {body: 0.01}\n"


def from_file(folder, content, **flags):
    path = folder / "settings.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return resolve(DenoisingConfig, {"config": path, **flags})


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n"),
        "\ufeff" + CLEAN,
        CLEAN.replace("  depth: ", "\tdepth:\t"),
        CLEAN.replace("0.0001", "1e-4").replace("0.01", "1e-2"),
        CLEAN.replace("net:\n  depth: 5", "net.depth: '5'  # shallow"),
        "---\n" + CLEAN + "schedule:\n",
    ],
)
def test_yaml_as_people_type_it(tmp_path, typed):
    config = from_file(tmp_path, typed)
    assert config == from_file(tmp_path, CLEAN)
    assert (config.lr, config.data, config.net.depth) == (1e-4, "my photos", 5)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("batchsize: 4", "batchsize is not a setting. Did you mean batch_size"),
        ("net:\n  dept: 4", "Did you mean net.depth"),
        ("epochs: 2.7", "--epochs takes a whole number, not 2.7"),
        ("lr: 0,001", "--lr takes a number"),
        ("lr: 1\nlr: 2", "line 2: 'lr' stands twice"),
        ("lr:0.1", "a space after the colon"),
        ("steps: 3\nepochs: 2", "both give the run's length"),
        ("lr: !!python/object/apply:os.getcwd []", "line 1: could not determine a constructor"),
        ("lr: 0.1".encode("utf-16"), "Save it as UTF-8"),
        ("format_version: 99", "Upgrade"),
    ],
)
def test_a_bad_file_is_told_why(tmp_path, typed, message):
    with pytest.raises(InputError, match=message):
        from_file(tmp_path, typed)


def test_flags_beat_the_file_and_the_file_beats_the_preset(tmp_path):
    config = from_file(tmp_path, "preset: paper\nlr: 0.5\nbatch_size: 7\ndata: here", batch_size=9, steps=3)
    assert (config.net.width, config.lr, config.batch_size) == (64, 0.5, 9)
    assert (config.steps, config.epochs) == (3, None)


@given(st.text(st.characters(exclude_categories=["C", "Z"]) | st.sampled_from(" :[]{}#,'\"-"), min_size=1))
def test_a_path_stays_the_text_that_was_typed(name):
    assert resolve(DenoisingConfig, Flags(DenoisingConfig).parse([f"--data={name}"])).data == name


@pytest.mark.parametrize("name", ["2024", "007", "1.10", "1e3", "yes", "[a]", "{a: b}", "a: b", "#1", "~"])
def test_a_path_that_looks_like_yaml_stays_text(name):
    assert resolve(DenoisingConfig, Flags(DenoisingConfig).parse(["--data", name])).data == name


@pytest.mark.parametrize("task", TASKS)
def test_every_preset_survives_its_config_file(task, tmp_path):
    cls = locate(f"stepcell.trainers.{task}.config:{task.title()}Config")
    for preset in cls.PRESETS:
        config = resolve(cls, {"preset": preset})
        (tmp_path / "config.yaml").write_text(dump(config))
        assert attrs.asdict(resolve(cls, {"config": tmp_path / "config.yaml"})) == attrs.asdict(config)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["denoising", "--batch_size", "0"], "--batch_size must be > 0, not 0"),
        (["denoising", "--batchsize", "4"], "Did you mean --batch_size?"),
        (["denoising", "--schedule.gamma", "2"], "--schedule.gamma must be <= 1"),
        (["denoising", "--amp", "O1"], "--amp takes O0|O2|O3"),
        (["denoising", "--lr"], "--lr takes a number"),
        (["denoising", "--lr", "nan"], "--lr"),
        (["denoising", "--preset", "fast"], "is not one of quick, paper"),
        (["denoising", "--resume"], "--resume needs --out"),
        (["denoising", "--config", "absent.yaml"], "absent.yaml: No such file"),
        (["denoising", "eval", "--weights", "absent.npz"], "absent.npz: is not a file"),
        (["denoising", "eval"], "eval needs --weights"),
        (["denoising", "--data", "absent[bold]"], "absent[bold]"),
        (["denoising", "--data", "."], "holds no image"),
        (["denoising", "fit"], "fit is not a verb"),
        (["denoise"], "denoise is not a task"),
        (["absent.py:Task"], "there is no file absent.py"),
        (["pathlib:Path"], "is not a subclass of stepcell.Trainer"),
        (["stepcell:Trainer"], "lacks the hook build_dataset"),
        (["compare", "."], "holds no result.json"),
    ],
)
def test_a_bad_command_gets_one_line_and_leaves_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("task", TASKS)
def test_help_imports_neither_mindspore_nor_numpy(task):
    arguments = [sys.executable, "-X", "importtime", ROOT / "cli.py", task, "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "--batch_size" in done.stdout
    assert not {"mindspore", "numpy"} & {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def test_compare_shows_scores_and_only_the_settings_that_differ(tmp_path):
    for name, lr in ("[red]a", 0.25), ("b", 0.5):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.yaml").write_text(dump(DenoisingConfig(lr=lr)))
        result = f'{{"task": "denoising", "metrics": {{"psnr": {28 + lr}}}, "protocol": "same"}}'
        (tmp_path / name / "result.json").write_text(result)
    rows = [line.split() for line in stepcell("compare", "[red]a", "b", cwd=tmp_path).stdout.splitlines()]
    assert [row for row in rows if len(row) > 1] == [
        ["[red]a", "b"],
        ["task", "denoising", "denoising"],
        ["psnr", "28.25", "28.5"],
        ["lr", "0.25", "0.5"],
    ]


@pytest.mark.parametrize("task", TASKS)
def test_every_preset_without_data_is_a_short_demo(task):
    cls = locate(f"stepcell.trainers.{task}.config:{task.title()}Config")
    for preset in cls.PRESETS:
        config = resolve(cls, {"preset": preset})
        # A preset with a demo of its own trains that long enough to learn something.
        limit = 2000 if preset in cls.DEMOS else 20 if "paper" in preset else 1000
        assert config.epochs is None and config.steps <= limit


def test_constructors_take_paths_and_dicts(tmp_path):
    config = DetectionConfig(data=tmp_path, net={"head": 7}, backbone={"pretrained": tmp_path})
    assert (config.data, config.net.head, config.backbone.pretrained) == (str(tmp_path), 7, str(tmp_path))
    assert config.backbone.frozen_stages == 2  # The rest of a group keeps the task's defaults.
    assert attrs.evolve(config, backbone=BackboneConfig(depth=34)).backbone.depth == 34
    with pytest.raises(TypeError, match="'optimizer' must be a OptimizerConfig or a dict"):
        DetectionConfig(optimizer="sgd")
    with pytest.raises(TypeError, match="heda"):
        DetectionConfig(net={"heda": 7})


def test_stored_paths_mean_the_same_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").touch()
    (tmp_path / "masks").mkdir()
    stored = storable(EditingConfig(job="inpaint", masks="masks", net={"name": "net.py:Net"}))
    assert (stored["masks"], stored["net"]["name"]) == (f"{tmp_path}/masks", f"{tmp_path}/net.py:Net")
