"""The preset `auto`: who gets it, what it picks, and what the user's own settings do to it."""

from types import SimpleNamespace

import attrs
import label_sets
import numpy as np
import pytest
import yaml
from commands import stepcell as cli
from toy import Toy, ToyConfig, fit, notices, weights, without_curves

import stepcell
from stepcell.datasets.detection.demo import drawn_shapes
from stepcell.datasets.pose.demo import figures
from stepcell.runtime.process.ranks import Ranks
from stepcell.trainers.configs.layers import with_recipe
from stepcell.trainers.detection import recipes as for_boxes
from stepcell.trainers.pose import recipes as for_poses


@attrs.frozen(kw_only=True)
class ChoosingConfig(ToyConfig):
    PRESETS = {"auto": {}, "quick": {}, "wide": {"width": 12, "lr": 0.01, "steps": 5}}  # noqa: RUF012


class Choosing(Toy):
    config: ChoosingConfig

    def choose_recipe(self, given):
        return stepcell.Recipe(
            "wide", f"there are {len(self.samples('train'))} points", {"steps": 3, "count": 9}
        )


class Inheriting(Choosing):
    pass


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    without_curves(monkeypatch)


def stored(run, *names):
    settings = yaml.safe_load((run / "config.yaml").read_text())
    return [settings[name] for name in names]


def test_the_choice_is_said_and_stored_and_repeats_the_run(tmp_path):
    _, events = fit(tmp_path / "a", trainer=Choosing, data=str(tmp_path))
    assert "Preset wide, since there are 22 points." in notices(events)
    assert stored(tmp_path / "a", "preset", "width", "lr", "steps") == ["wide", 12, 0.01, 3]
    assert "9 samples" in (tmp_path / "a/train.log").read_text()
    _, events = fit(tmp_path / "b", trainer=Choosing, config=str(tmp_path / "a/config.yaml"))
    assert "Preset" not in notices(events)
    np.testing.assert_equal(weights(tmp_path / "a"), weights(tmp_path / "b"))


@pytest.mark.parametrize(
    ("trainer", "given", "expected"),
    [
        (Choosing, {"width": 8, "steps": 8}, ["wide", 8, 8]),  # which are the defaults too
        (Choosing, {"epochs": 1}, ["wide", 12, None]),
        (Choosing, {"preset": "quick"}, ["quick", 8, 8]),
        (Choosing, {"data": None}, ["quick", 8, 8]),
        (Choosing, {"data": None, "preset": "auto"}, ["quick", 8, 8]),
        (Inheriting, {}, ["quick", 8, 8]),
        (Inheriting, {"preset": "auto"}, ["wide", 12, 3]),
    ],
)
def test_who_gets_a_choice(tmp_path, trainer, given, expected):
    fit(tmp_path / "run", trainer=trainer, **{"data": str(tmp_path)} | given)
    assert stored(tmp_path / "run", "preset", "width", "steps") == expected


def test_settings_that_a_program_changes_stay_and_later_verbs_keep_the_choice(tmp_path):
    config = stepcell.resolve(ChoosingConfig, {"data": tmp_path, "mode": "pynative", "out": tmp_path / "run"})
    trainer = Choosing(attrs.evolve(config, lr=0.2), quiet=True)
    trainer.fit()
    assert (trainer.config.lr, trainer.config.width) == (0.2, 12)
    trainer.config = config
    x = np.float32([1, 2, 3])
    assert trainer.predictor()(x) == pytest.approx(stepcell.load(tmp_path / "run/model.safetensors")(x))


@pytest.fixture
def with_dinov2(monkeypatch):
    monkeypatch.setattr(for_poses, "_require_backbone", lambda: None)


@pytest.mark.parametrize(
    ("given", "preset"),
    [
        ({}, "transfer"),
        ({"steps": 50, "input_size": (64, 48)}, "transfer"),
        ({"backbone.name": "vit"}, "transfer"),
        ({"backbone.depth": 50}, "quick"),
        ({"backbone.pretrained": "none"}, "quick"),
        ({"net.name": "poseresnet", "backbone.name": "dinov2"}, "quick"),
    ],
)
def test_a_setting_of_another_network_keeps_pose_on_quick(with_dinov2, given, preset):
    recipe = for_poses.choose(figures(20, 0), given)
    config = with_recipe(stepcell.resolve(stepcell.PoseConfig, {"data": "d", **given}), recipe)
    assert (config.preset, config.net.name) == (
        preset,
        "light_head" if preset == "transfer" else "poseresnet",
    )
    assert config.backbone.name == given.get("backbone.name", "dinov2" if preset == "transfer" else "resnet")


@pytest.mark.parametrize("stretch", [(1, 3), (3, 1)])
def test_the_crop_follows_the_boxes_and_holds_the_joints(with_dinov2, stretch):
    poses = figures(30, 0)
    poses = attrs.evolve(poses, boxes=poses.boxes * (stretch * 2), keypoints=poses.keypoints * (*stretch, 1))
    settings = for_poses.choose(poses, {}).settings
    assert settings["input_size"] == ([280, 196] if stretch == (1, 3) else [196, 280])
    assert 1 <= settings["padding"] <= 1.2 and settings["cache.views"] * 30 < settings["steps"] * 8


@pytest.mark.parametrize(("shift", "preset"), [(0, "transfer"), (500, "quick")])
def test_detr_is_taken_if_it_finds_the_objects(monkeypatch, shift, preset):
    shapes = drawn_shapes(20, 0)
    boxes = {shapes.pixels(i).tobytes(): shapes.boxes[shapes.objects(i)] + shift for i in range(20)}
    monkeypatch.setattr(
        for_boxes, "_detector", lambda _: lambda image: SimpleNamespace(boxes=boxes[image.tobytes()])
    )
    recipe = for_boxes.choose(shapes, {}, Ranks())
    assert recipe.preset == preset and ("finds 0 of" in recipe.reason) == bool(shift)


def test_crowds_small_objects_and_faster_rcnns_flags_need_no_trial(monkeypatch):
    monkeypatch.setattr(for_boxes, "_detector", None)
    shapes = drawn_shapes(20, 0)
    for found, given, reason in [
        (shapes.take(np.arange(len(shapes.owners)).repeat(11)), {}, "suits crowds"),
        (attrs.evolve(shapes, boxes=shapes.boxes / 10), {}, "suits small ones"),
        (shapes, {"tile": 64}, "--tile is given"),
    ]:
        recipe = for_boxes.choose(found, given, Ranks())
        assert recipe.preset == "quick" and reason in recipe.reason


@pytest.mark.parametrize(
    ("task", "file"), [("pose", "facebook/dinov2-small"), ("detection", "facebook/detr-resnet-50")]
)
def test_offline_it_names_the_file_and_a_way_without(tmp_path, task, file):
    joints = ("nose", "tail") if task == "pose" else ()
    label_sets.coco(tmp_path / "data", label_sets.random_set(0, joints), joints)
    offline = {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path),
        "STEPCELL_MODELS": "",
    }
    error = cli(task, "--data", tmp_path / "data", "--out", tmp_path / "run", env=offline, code=2).stderr
    assert f"https://huggingface.co/{file}/resolve/" in error and len(error.splitlines()) == 1
    way = "--preset quick --backbone.pretrained none"
    assert way in error
    short = "--steps", 1, "--mode", "pynative"
    cli(task, "--data", tmp_path / "data", "--out", tmp_path / "run", *way.split(), *short, env=offline)


@pytest.mark.slow
def test_twenty_kangaroos_train_detr_and_cells_faster_rcnn(data, tmp_path):
    files = "--data", data / "kangaroo/train20.json", "--val_data", data / "kangaroo/val.json"
    small = "--image_size", 320, "--short_side", 320, "--steps", 100
    printed = cli("detection", *files, *small, "--out", tmp_path).stdout
    assert "Preset transfer" in printed and "2 views of each sample" in printed
    assert yaml.safe_load((tmp_path / "result.json").read_text())["metrics"]["ap50"] > 0.7
    cells = stepcell.DetectionTrainer(stepcell.DetectionConfig(data=str(data / "BCCD")))
    assert cells.choose_recipe({}).preset == "quick"
