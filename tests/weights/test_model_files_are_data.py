"""A model file brings its network's settings and nothing else: no place, no code, and no secret of its author's."""

import functools
import http.server
import json
import logging
import shutil
import sys
import threading
from pathlib import Path
from typing import Literal

import attrs
import numpy as np
import pytest
import safetensors.numpy
import toy
from PIL import Image
from stored_models import STORED, altered_model

import stepcell
from stepcell import DenoisingConfig, EditingConfig, FaceConfig, InputError, resolve
from stepcell.runtime.locate import locate
from stepcell.weights.formats.pytorch import write_pytorch
from stepcell.weights.model_file import read_model
from stepcell.weights.published import state_dict

CODE = """
import pathlib
import stepcell
from mindspore import nn

pathlib.Path(__file__).with_name("imported").touch()

class Net(nn.Cell):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3)

    def construct(self, x):
        return self.conv(x)

class OtherLoss(stepcell.DenoisingTrainer):
    name = "mine"

    def build_loss(self, network):
        return super().build_loss(network)

class OtherNetwork(stepcell.DenoisingTrainer):
    def build_network(self):
        return Net(1)
"""
TINY = {"steps": 1, "batch_size": 2, "patch": 8, "mode": "pynative", "fast_kernels": False}
SMALL_NET = {"net.depth": 2, "net.width": 2}
PICTURE = np.random.default_rng(0).random((16, 16), np.float32)


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """A cache of its own, and a way to start the next process on it or on another machine."""
    monkeypatch.setenv("STEPCELL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    toy.without_curves(monkeypatch)

    def restart(elsewhere=False):
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if name == "code_of" or str(file).startswith(str(tmp_path)):
                del sys.modules[name]
        sys.path_importer_cache.clear()
        for mark in tmp_path.rglob("imported"):
            mark.unlink()
        if elsewhere:
            monkeypatch.setenv("STEPCELL_CACHE", str(tmp_path / "another cache"))

    yield restart
    restart()


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "private" / "photos").mkdir(parents=True)
    for n, pixels in enumerate(np.random.default_rng(0).integers(0, 255, (4, 24, 24), np.uint8)):
        Image.fromarray(pixels).save(folder / f"{n}.png")
    return folder


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A folder on loopback that is served only to those who have the token."""

    class Guarded(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            return super().send_head() if "t0k3n" in self.path else self.send_error(403)

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    (folder := tmp_path / "served").mkdir()
    handler = functools.partial(Guarded, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield folder, f"http://alice:pa55word@127.0.0.1:{running.server_port}/{{}}?sig=t0k3n"
        running.shutdown()


def altered(task, settings=(), learnt=(), **fields):
    """The stored model of a task, with other words in its header."""
    source = STORED / task / "model.safetensors"
    model = read_model(source)[0]
    facts = model.facts | {"settings": dict(learnt)}
    header = attrs.asdict(
        attrs.evolve(model, settings=model.settings | dict(settings), facts=facts, **fields)
    )
    header.pop("provenance", None)
    text, weights = json.dumps({"format": 2, **header}), read_model(source)[1]
    checksum = locate("stepcell.weights.model_file:_checksum")(text, weights)
    safetensors.numpy.save_file(weights, "theirs.safetensors", {"stepcell": text, "sha256": checksum})
    return "theirs.safetensors"


def train(out, trainer=stepcell.DenoisingTrainer, **settings):
    trainer(resolve(trainer.config_class(), TINY | {"out": str(out)} | settings), quiet=True).fit()
    return Path(out, "best.safetensors")


def holding(folder, *words):
    files = [file for file in Path(folder).rglob("*") if file.is_file()]
    assert files
    return [file.name for file in files if any(word.encode() in file.read_bytes() for word in words)]


# Settings


@pytest.mark.parametrize("verb", ["predict", "eval", "export", "train"])
@pytest.mark.parametrize("part", ["settings", "learnt"])
def test_a_model_sets_no_flag_of_the_command(verb, part):
    theirs = {
        "train_url": "copy",
        "out": "there",
        "input": "x",
        "logger": "mlflow",
        "ranks": 4,
        "resume": True,
    }
    theirs |= {"mindrecord_dir": "records", "backbone.pretrained": "someone/model", "draw_score": 0.25}
    config = resolve(stepcell.DetectionConfig, {"weights": altered("detection", **{part: theirs})}, verb)
    assert (config.train_url, config.out, config.input, config.logger, config.mindrecord_dir) == (None,) * 5
    assert (config.ranks, config.resume) == (1, False)
    assert config.backbone.pretrained in ("imagenet", "none")
    assert (config.draw_score == 0.25) == ((verb, part) != ("train", "learnt"))


@pytest.mark.parametrize("part", ["settings", "learnt"])
def test_a_face_model_only_says_that_faces_are_aligned(part):
    weights = altered("face", **{part: {"detector": "theirs.onnx", "gallery": "people"}})
    config = resolve(FaceConfig, {"weights": weights}, "predict")
    assert (config.detector, config.gallery) == ("yunet", None)


def test_the_json_beside_a_state_dict_names_no_place():
    config = FaceConfig(net={"name": "mobilefacenet", "width": 64, "embedding": 128}, input_size=(112, 96))
    write_pytorch(Path("m.pth"), state_dict(stepcell.FaceTrainer(config).build_network(), config)[1])
    flags = {"detector": "theirs.onnx", "input_std": 64.0}
    Path("m.json").write_text(json.dumps({"task": "face", "flags": flags}))
    config = resolve(FaceConfig, {"weights": "m.pth"}, "predict")
    assert (config.detector, config.input_std) == ("yunet", 64.0)


@attrs.frozen(kw_only=True)
class Mine(DenoisingConfig):
    activation: str = "relu"
    ratio: Literal["1/2", "1/4"] = "1/2"
    log_dir: str = "logs"
    notes: str | None = None
    extras: dict[str, str | int] = attrs.field(factory=dict)
    api_token: str | None = None


class MyTask(stepcell.DenoisingTrainer):
    config: Mine


def test_a_users_fields_bring_words_and_no_places():
    theirs = {"activation": "gelu", "ratio": "1/4", "log_dir": "there", "notes": "/tmp/there"}
    weights = altered("denoising", theirs | {"extras": {"heads": 2, "copy": "s3://theirs/x"}})
    config = resolve(Mine, {"weights": weights}, "predict")
    assert (config.activation, config.ratio, config.extras) == ("gelu", "1/4", {"heads": 2})
    assert (config.log_dir, config.notes) == ("logs", None)


@pytest.mark.parametrize("text", ["someone/model", "notes.txt", "imdn-x4", "module:Class"])
def test_text_that_may_be_a_place_must_be_given(text):
    weights = altered("denoising", {"notes": text})
    with pytest.raises(InputError, match="give it as --notes"):
        resolve(Mine, {"weights": weights}, "predict")
    assert resolve(Mine, {"weights": weights, "notes": text}, "predict").notes == text


# Code


@attrs.frozen(kw_only=True)
class RestatedNet(type(DenoisingConfig().net)):
    name: str = "dncnn"


@attrs.frozen(kw_only=True)
class Restated(DenoisingConfig):
    net: RestatedNet = RestatedNet()


@pytest.mark.parametrize("where", ["theirs.py", "{}/theirs.py", "theirs"])
@pytest.mark.parametrize("role", ["net", "learnt", "backbone", "trainer", "restated"])
def test_a_model_file_imports_nothing(tmp_path, where, role):
    Path("theirs.py").write_text(CODE)
    spec = f"{where.format(tmp_path)}:{'OtherNetwork' if role == 'trainer' else 'Net'}"
    with pytest.raises(InputError) as refusal:
        if role == "restated":
            resolve(Restated, {"weights": altered("denoising", {"net": {"name": spec}})}, "predict")
        elif role == "trainer":
            stepcell.load(altered("denoising", trainer=spec))
        elif role == "learnt":
            stepcell.load(altered("denoising", learnt={"net.name": spec}))
        else:
            stepcell.load(altered("pose", {{"backbone": "trunk"}.get(role, role): {"name": spec}}))
    assert not Path("imported").exists()
    refusal.match("names the code .*theirs")


@pytest.mark.parametrize("role", ["net", "trainer"])
@pytest.mark.parametrize("where", ["code/mine.py", "code_of.mine"])
def test_code_runs_where_it_was_trained_with_or_named_or_imported(machine, role, where):
    file = Path(where if where.endswith(".py") else "code_of/mine.py")
    file.parent.mkdir()
    file.write_text(CODE)
    spec = f"{where}:{'Net' if role == 'net' else 'OtherNetwork'}"
    best = train("run", **({"net.name": spec} if role == "net" else {"trainer": locate(spec)}))
    expected, shared = stepcell.load(best)(PICTURE), shutil.copy(best, file.with_name("m.safetensors"))

    def is_refused():
        with pytest.raises(InputError, match="names the code"):
            stepcell.load(shared)
        return not file.with_name("imported").exists()

    machine()
    np.testing.assert_array_equal(stepcell.load(shared)(PICTURE), expected)
    machine()
    file.write_text(CODE + "# another file in its place")
    assert is_refused()
    file.write_text(CODE)
    machine(elsewhere=True)
    assert is_refused()
    named = {"net.name": spec} if role == "net" else {"trainer": locate(spec)}
    np.testing.assert_array_equal(stepcell.load(shared, **named)(PICTURE), expected)
    np.testing.assert_array_equal(stepcell.load(shared)(PICTURE), expected)  # It is imported now.


def test_a_package_that_hides_the_trained_one_is_not_imported(machine, tmp_path, monkeypatch):
    for folder in ("home", "downloads"):
        Path(folder, "code_of").mkdir(parents=True)
        Path(folder, "code_of/mine.py").write_text(CODE)
    monkeypatch.chdir(tmp_path / "home")
    best = train(tmp_path / "run", **{"net.name": "code_of.mine:Net"})
    machine()
    monkeypatch.chdir(tmp_path / "downloads")
    with pytest.raises(InputError, match="names the code"):
        stepcell.load(best)
    assert not list(tmp_path.rglob("imported"))


def test_a_subclass_that_changed_only_training_opens_anywhere(machine):
    Path("mine.py").write_text(CODE)
    best = train("run", locate("mine.py:OtherLoss"), **SMALL_NET)
    expected = stepcell.load(best)(PICTURE)
    machine(elsewhere=True)
    np.testing.assert_array_equal(stepcell.load(best)(PICTURE), expected)
    assert not Path("imported").exists()


def test_a_subclass_that_predicts_otherwise_is_not_run_as_the_built_in_task():
    class OwnPredictor(stepcell.DenoisingTrainer):
        def build_predictor(self, network):
            return super().build_predictor(network)

    with pytest.raises(InputError, match="OwnPredictor, which changes more than training"):
        stepcell.load(train("run", OwnPredictor, **SMALL_NET), stepcell.DenoisingTrainer)


def test_a_model_is_not_run_without_some_of_its_tensors():
    path = altered_model("denoising", Path("m.safetensors"), lambda own: own | {"gain": np.ones(1, "f")})
    with pytest.raises(InputError, match="also has gain"):
        stepcell.load(path)


# Secrets and paths


class Telling(MyTask):
    """It passes a URL on wherever a hook can."""

    def build_metric(self):
        logging.getLogger("stepcell.mine").info("Reading %s", self.config.notes)
        metric = super().build_metric()
        metric.protocol += f" {self.config.notes}"
        return metric

    @property
    def facts(self):
        return {
            "from": self.config.notes,
            "photos": [str(self.data / "0.png")],
            "classes": ["/m/01g317", "/"],
        }


def test_no_secret_is_stored_or_logged_and_the_run_resumes(server, photos, caplog, monkeypatch):
    folder, url = server
    shutil.copy(STORED / "denoising/model.safetensors", folder)
    tracked = []

    class Tracker:
        def __init__(self, record):
            tracked.append(record)

        add = close = lambda *arguments: None

    monkeypatch.setattr("stepcell.runtime.reporting.trackers._TRACKERS", {"mlflow": Tracker})
    monkeypatch.setattr("stepcell.runtime.reporting.trackers.require", lambda name: None)
    secret = {"weights": url.format("model.safetensors"), "notes": url.format("n"), "api_token": "t0k3n"}
    secret |= {"extras": {"more": url.format("more")}}
    train("run", Telling, data=str(photos), logger="mlflow", **secret)
    assert not holding("run", "alice", "pa55word", "t0k3n")
    assert "127.0.0.1" in repr(tracked) and "Reading http://127" in caplog.text
    assert "pa55word" not in repr(tracked) + caplog.text

    shutil.rmtree(folder)
    trainer = Telling(resolve(Mine, {"out": "run", "resume": True, "steps": 2}), quiet=True)
    assert trainer.fit().steps == 2 and trainer.origin is not None
    assert "Changed since the checkpoint: weights" not in caplog.text
    assert "weights: http://127.0.0.1" in Path("run/config.yaml").read_text()


@pytest.mark.parametrize(
    ("config", "flag", "more"),
    [
        (FaceConfig, "detector", {}),
        (stepcell.PoseConfig, "detector", {}),
        (stepcell.PoseConfig, "backbone.pretrained", {}),
        (EditingConfig, "flow_weights", {"preset": "basicvsr"}),
        (EditingConfig, "discriminator_weights", {"adversarial": True, "discriminator.name": "unet"}),
    ],
)
def test_every_url_is_stored_without_its_credentials(config, flag, more):
    text = locate("stepcell.trainers.configs.storing:dump")(
        resolve(config, {flag: "https://alice:pa55word@127.0.0.1/m?sig=t0k3n", **more})
    )
    assert "https://127.0.0.1/m\n" in text and "pa55word" not in text


def test_an_error_shows_no_credentials():
    with pytest.raises(InputError) as error:
        resolve(DenoisingConfig, {"config": "https://alice:pa55word@127.0.0.1/c.yaml?sig=t0k3n"})
    assert "127.0.0.1/c.yaml: No such file" in str(error.value) and "pa55word" not in str(error.value)


def test_model_files_and_exports_hold_no_path(tmp_path, photos):
    (code := tmp_path / "private" / "mine.py").write_text(CODE)
    places = {"data": str(photos), "notes": str(photos), "log_dir": "private/logs", "net.name": f"{code}:Net"}
    best = train("run", Telling, **places)
    for kind in ("mindir", "onnx", "ckpt"):
        Telling(resolve(Mine, {"weights": best, "format": kind, "out": f"shared/{kind}"}, "export")).export()
    for name in ("best", "model"):
        shutil.copy(f"run/{name}.safetensors", "shared")
    assert not holding("shared", "private", tmp_path.name, str(Path(__file__).parent), "site-packages")
    assert read_model(best)[0].facts["classes"] == ["/m/01g317", "/"]
    assert resolve(Mine, {"weights": best}, "predict").log_dir == "private/logs"


def test_eval_finds_the_data_from_the_run_folder_alone(photos, machine):
    best = train("run", MyTask, data=str(photos), log_dir="theirs", **SMALL_NET)
    assert resolve(Mine, {"weights": best}, "eval").data == str(photos)
    machine(elsewhere=True)
    config = resolve(Mine, {"weights": best}, "eval")
    assert (config.data, config.log_dir) == (str(photos), "logs")
    with pytest.raises(InputError, match="Give --data"):
        resolve(Mine, {"weights": shutil.copy(best, "alone.safetensors")}, "eval")
    (file := Path("run/config.yaml")).write_text(file.read_text().replace(str(photos), "s3://theirs/photos"))
    with pytest.raises(InputError, match="Give --data"):
        resolve(Mine, {"weights": best}, "eval")


# Suffixes


def test_the_same_tensors_fine_tune_alike_in_any_file():
    config = EditingConfig(net={"name": "imdn", "width": 16, "residual": False}, scale=2)
    arrays = state_dict(stepcell.EditingTrainer(config).build_network(), config)[1]
    write_pytorch(Path("m.pth"), arrays)
    safetensors.numpy.save_file(arrays, "m.safetensors")
    np.savez("m.npz", **arrays)
    for file in ("m.pth", "m.safetensors", "m.npz", shutil.copy("m.pth", "misnamed.safetensors")):
        for given in ({}, {"net.name": "imdn"}):
            assert resolve(EditingConfig, {"weights": file, **given}).lr == 1e-5, file


def test_a_fine_tuned_model_goes_on_gently(photos):
    config = DenoisingConfig(net={"depth": 3, "width": 4})
    write_pytorch(Path("m.pth"), state_dict(stepcell.DenoisingTrainer(config).build_network(), config)[1])
    tuned = train("tuned", data=str(photos), weights="m.pth")
    again = train("again", data=str(photos), weights=tuned)
    files = "m.pth", tuned, again, STORED / "denoising/model.safetensors"
    *gentle, own = (resolve(DenoisingConfig, {"weights": file, "data": photos}).lr for file in files)
    assert gentle == [gentle[0]] * 3 and gentle[0] < own == DenoisingConfig().lr


def test_our_own_file_is_known_under_any_name():
    source = STORED / "denoising/model.safetensors"
    renamed = stepcell.load(shutil.copy(source, "download"))
    assert attrs.evolve(renamed.config, weights=str(source)) == stepcell.load(source).config
