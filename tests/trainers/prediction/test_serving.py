"""Predictors among threads and processes, and jobs that meet in one folder."""

import copy
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import attrs
import mindspore as ms
import numpy as np
import pytest
import serving
from mindspore import nn
from PIL import Image
from stored_models import STORED, stored_model
from toy import Toy, ToyConfig
from video_files import save_video

import stepcell
from stepcell.cli import main
from stepcell.trainers.engine.assembly import Assembly

LIMIT = 120  # seconds after which something counts as hung


def run(*arguments):
    """A Python process's exit code and errors. It is ended with its children."""
    env = os.environ | {"PYTHONPATH": str(Path(stepcell.__file__).parents[1])}
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(
        command, env=env, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as child:
        try:
            errors = child.communicate(timeout=LIMIT)[1]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    return child.returncode, errors


@pytest.mark.slow
@pytest.mark.parametrize("scene", ["threads", "fork", "fork_after_compiling", "spawn"])
def test_a_server_gets_the_answers_of_a_plain_program(scene):
    code, errors = run(serving.__file__, scene)
    assert code == 0, errors


@pytest.mark.slow
def test_a_fork_that_cannot_work_says_what_does():
    code, errors = run(serving.__file__, "fork_on_a_card")
    assert code == 1 and "RunError" in errors and 'get_context("spawn")' in errors


@pytest.mark.parametrize("hook", ["__call__", "prepare", "run", "decode", "forward"])
def test_two_threads_are_never_in_the_hooks_of_users_predictors_at_once(hook):
    door, met = threading.Barrier(2), []

    def meeting(self, *arguments):
        with suppress(threading.BrokenBarrierError):
            door.wait(0.2)
            met.append(hook)
        return getattr(stepcell.Predictor, hook)(self, *arguments)

    own = type("Own", (stepcell.Predictor,), {hook: meeting})
    mixed = type("Mixed", (type("Mixin", (), {hook: meeting}), stepcell.Predictor), {})
    row = np.array([-1, 2], np.float32)

    def call(predictor):
        return predictor(row) if hook == "__call__" else next(predictor.infer([predictor.prepare(row)]))[1]

    with ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(call, [own(nn.ReLU()), mixed(nn.ReLU())], timeout=LIMIT))
    assert not met
    np.testing.assert_array_equal(answers, [[0, 2]] * 2)


def test_faces_are_searched_for_by_one_thread_at_a_time(monkeypatch):
    from stepcell.datasets.face.yunet import DetectedFaces

    door, met = threading.Barrier(2), []

    def search(image):
        with suppress(threading.BrokenBarrierError):
            door.wait(0.2)
            met.append(image)
        return DetectedFaces(np.zeros((0, 4)), np.zeros((0, 5, 2)), np.zeros(0))

    monkeypatch.setattr("stepcell.trainers.face.predictor.open_detector", lambda _: search)
    model = stepcell.load(STORED / "face/model.safetensors", detector="yunet")
    with ThreadPoolExecutor(2) as pool:
        items = [[model._item(serving.picture(seed))] for seed in range(2)]
        found = list(pool.map(lambda one: next(model.results(one))[1], items, timeout=LIMIT))
    assert not met and not any(found)
    assert not pickle.loads(pickle.dumps(model))(serving.picture(0))


@pytest.mark.parametrize("task", serving.TASKS)
def test_a_pickle_needs_no_model_file(task, tmp_path):
    file = tmp_path / "model.safetensors"
    file.write_bytes((STORED / task / file.name).read_bytes())
    model = stepcell.load(file)
    expected, packed = model(serving.picture(0)), pickle.dumps(model)
    file.unlink()
    found = pickle.loads(packed)(serving.picture(0))
    np.testing.assert_array_equal(serving.numbers(found), serving.numbers(expected))


def test_a_predictor_built_by_hand_pickles_with_its_present_weights():
    network = nn.Dense(2, 1, has_bias=False)
    ms.ops.assign(network.weight, ms.Tensor([[3.0, 4.0]]))
    assert pickle.loads(pickle.dumps(stepcell.Predictor(network)))(np.array([1, 10])) == [43]


def test_a_call_waits_for_a_training_step_in_another_thread(tmp_path, monkeypatch):
    """The call is made while the step is under way, and must not get in before that has ended."""
    step, order, callers = Assembly.__call__, [], []
    model = type("Noting", (stepcell.Predictor,), {"__call__": lambda *_: order.append("call")})(nn.ReLU())

    def interrupted(self, batch):
        callers.append(threading.Thread(target=model, daemon=True))
        callers[-1].start()
        callers[-1].join(0.2)
        order.append("step")
        return step(self, batch)

    monkeypatch.setattr(Assembly, "__call__", interrupted)
    Toy(ToyConfig(steps=1, mode="pynative", out=str(tmp_path)), quiet=True).fit()
    callers[0].join(LIMIT)
    assert order == ["step", "call"]


def in_a_thread(call):
    """Its result. A thread that hangs does not keep the tests from ending."""
    results = []
    thread = threading.Thread(target=lambda: results.append(call()), daemon=True)
    thread.start()
    thread.join(LIMIT)
    return results[0]


def job(*flags):
    return ["editing", "predict", "--weights", str(STORED / "editing/model.safetensors"), *map(str, flags)]


def during_job(source, out, call):
    """What `call` returns once a job of the command line's kind has its first answer."""
    results = []

    def listen(event):
        if type(event).__name__ == "Progressed" and not results:
            results.append(call())

    settings = {"weights": job()[-1], "input": str(source), "out": str(out)}
    config = stepcell.resolve(stepcell.EditingConfig, settings, "predict")
    stepcell.EditingTrainer(config, [listen], quiet=True).predict()
    return results[0]


def test_a_job_lets_other_threads_call(tmp_path):
    clip = save_video(tmp_path / "in/clip.mp4", [serving.picture(0)])
    face = partial(stored_model("face"), serving.picture(1))
    serving.agree([during_job(clip, tmp_path / "out", partial(in_a_thread, face))], [face()])


@pytest.mark.parametrize("second", ["thread", pytest.param("process", marks=pytest.mark.slow)])
def test_a_second_job_into_a_folder_is_refused_and_the_first_delivers_its_own(second, tmp_path):
    ours, theirs = (save_video(tmp_path / f"{n}/clip.mp4", [serving.picture(n)] * 2) for n in range(2))
    flags = job("--input", theirs, "--out", tmp_path / "out")

    def other():
        if second == "thread":
            return in_a_thread(lambda: main(flags))
        return run(Path(__file__).parents[3] / "cli.py", *flags)[0]

    assert during_job(ours, tmp_path / "out", other) == 2
    [alone] = stored_model("editing").predict(ours, tmp_path / "alone")
    assert (tmp_path / "out/clip.mp4").read_bytes() == alone.read_bytes()
    assert main(flags) == 0


def test_a_job_that_is_refused_leaves_no_folder(tmp_path):
    with pytest.raises(stepcell.InputError):
        stored_model("editing").predict(tmp_path / "missing", tmp_path / "new/out")
    assert not list(tmp_path.iterdir())


def test_resume_does_again_what_changed_while_it_was_processed(tmp_path):
    source = tmp_path / "in/a.png"
    source.parent.mkdir()
    Image.fromarray(serving.picture(0)).save(source)
    model = copy.copy(stored_model("editing"))
    model.config = attrs.evolve(model.config, resume=True)
    changing = copy.copy(model)

    def replace_the_input(*inputs):
        Image.fromarray(serving.picture(1)[:40]).save(source)
        return model.forward(*inputs)

    changing.forward = replace_the_input
    changing.predict(source.parent, tmp_path / "out")
    [written] = model.predict(source.parent, tmp_path / "out")
    np.testing.assert_array_equal(Image.open(written), model(source))
