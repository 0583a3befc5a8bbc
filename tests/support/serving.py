"""What a server does with predictors. Each scene runs in a process of its own, since a failure is a crash or a hang."""

import multiprocessing
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import stepcell

STORED = Path(__file__).parents[1] / "released/stored/4671972"
TASKS = ("denoising", "editing", "pose", "face", "detection")


def load(task, **settings):
    return stepcell.load(STORED / task / "model.safetensors", threads=2, **settings)


def picture(seed):
    return np.random.default_rng(seed).integers(0, 256, (64, 64, 3), np.uint8)


def numbers(answer):
    names = [name for name in ("embeddings", "keypoints", "boxes", "scores") if hasattr(answer, name)]
    return np.asarray(getattr(answer, names[0]) if names else answer, np.float64)


def agree(found, expected):
    for first, second in zip(found, expected, strict=True):
        np.testing.assert_allclose(numbers(first), numbers(second), atol=1e-3)


def threads():
    """The threads also import the library, and load the models."""
    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(lambda task: load(task, fast_kernels=task != "face"), TASKS))
        calls = [(model, picture(seed)) for model in models for seed in range(12)]
        found = list(pool.map(lambda call: call[0](call[1]), calls))
    agree(found, [model(image) for model, image in calls])


def _in_a_fork(function, *arguments):
    child = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    child.start()
    child.join()
    assert child.exitcode == 0


def _forked(model, expected):
    agree([model(picture(0)), load("face")(picture(0))], expected)


def fork():
    """The stock convolution shares its work out to MindSpore's threads, and the fast one to ours."""
    for fast in (False, True):
        model = load("detection", fast_kernels=fast)
        expected = [model(picture(0)), load("face")(picture(0))]
        _in_a_fork(_forked, model, expected)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        agree(pool.map(model, [picture(0)]), expected[:1])


def _trained(out):
    from toy import Toy, ToyConfig

    trainer = Toy(ToyConfig(steps=2, threads=2, out=str(out)), quiet=True)
    trainer.fit()
    return trainer.predictor()(np.ones(3))


def fork_after_compiling():
    """A child compiles for itself only as long as its parent has not."""
    import mindspore as ms

    class Compiled(ms.nn.Cell):
        @ms.jit
        def construct(self, x):
            return 2 * x + 1

    with tempfile.TemporaryDirectory() as folder:
        load("face")(picture(0))
        _in_a_fork(_trained, Path(folder, "before"))
        expected, model = _trained(Path(folder, "parent")), stepcell.Predictor(Compiled())
        assert model([1.0]) == [3]

        def child():
            assert model([2.0]) == [5] and model([3.0, 4.0]).tolist() == [7, 9]
            agree([_trained(Path(folder, "child"))], [expected])

        _in_a_fork(child)


def fork_on_a_card():
    from stepcell.runtime import internals

    model = load("face")
    internals.get_context = {"device_target": "GPU"}.get
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map(model, [picture(0)])


def _answers(models):
    return [model(picture(0)) for model in models]


def spawn():
    models = [load(task) for task in TASKS]
    expected = _answers(models)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        agree(pool.apply(_answers, [models]), expected)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
