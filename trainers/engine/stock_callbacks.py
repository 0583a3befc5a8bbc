"""The callbacks of `mindspore.train`, called as `Model.fit` calls them."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import mindspore as ms
from mindspore import train

from stepcell.runtime.errors import InputError
from stepcell.runtime.internals import CallbackParameters
from stepcell.runtime.metric import Scores
from stepcell.trainers.engine.callbacks import Callback, Control

_RESUME = "Every run saves and goes on by itself: see --resume."
_REFUSED = {
    "ReduceLROnPlateau": "Use --schedule.name plateau.",
    "LearningRateScheduler": "Return the learning rates from build_lr.",
    "BackupAndRestore": _RESUME,
    "OnRequestExit": _RESUME,
    "TrainFaultTolerance": _RESUME,
    "SummaryCollector": "The run folder has tensorboard/; see also --logger.",
    "SummaryLandscape": "It needs a mindspore.Model.",
    "FlopsUtilizationCollector": "Use --profile.",
}
_NEVER_CALLED = ("on_eval_epoch_begin", "on_eval_epoch_end", "on_eval_step_begin", "on_eval_step_end")


def as_callbacks(found: Iterable[Any], stack: ExitStack) -> list[Callback]:
    """`stack` leaves the contexts of stock callbacks."""
    callbacks = []
    for callback in found:
        if not isinstance(callback, Callback):
            _require_workable(callback)
            stack.enter_context(callback)
        callbacks.append(callback if isinstance(callback, Callback) else _Stock(callback))
    return callbacks


def _require_workable(callback: Any) -> None:
    reasons = [_REFUSED[cls.__name__] for cls in type(callback).__mro__ if _is_refused(cls)]
    if not isinstance(callback, train.Callback):
        reasons.append("Give an instance of stepcell.Callback or of mindspore.train.Callback.")
    elif isinstance(callback, train.EarlyStopping) and callback.restore_best_weights:
        reasons.append("Leave restore_best_weights out: best.safetensors holds those weights.")
    elif never := [name for name in _NEVER_CALLED if _has_own(callback, name)]:
        reasons.append(f"Its {never[0]} would never be called. Use on_eval_end, or a stepcell.Metric.")
    if reasons:
        raise InputError(f"The callback {type(callback).__name__} cannot be used here. {reasons[0]}")


def _is_refused(cls: type) -> bool:
    return cls.__name__ in _REFUSED and cls.__module__.startswith("mindspore.")


def _has_own(callback: train.Callback, name: str) -> bool:
    """The base's `on_eval_*` call the methods that are meant for training."""
    return not (getattr(getattr(callback, name), "__module__", None) or "").startswith("mindspore.")


class _Parameters(CallbackParameters):
    def __missing__(self, key: str) -> Any:
        if key.startswith("__"):
            raise AttributeError(key)
        name = self["list_callback"][0].__class__.__name__
        raise InputError(f"The callback {name} reads cb_params.{key}. Here it has only {', '.join(self)}.")


class _Stock(Callback):
    """`cb_params` has what `Model` would put there, as far as a run has it."""

    def __init__(self, callback: train.Callback) -> None:
        self._callback, self._name = callback, type(callback).__name__
        self._params = _Parameters(list_callback=[callback])
        self._context = train.RunContext(self._params)
        self._monitor = callback.monitor if isinstance(callback, train.EarlyStopping) else "loss"
        self._in_epoch = False

    def on_start(self, run: Control) -> None:
        if self._monitor != "loss" and not run.has_validation:
            raise InputError(f"The callback {self._name} monitors {self._monitor}, but nothing is validated.")
        self._params.update(
            mode="train",
            dataset_sink_mode=False,
            parallel_mode="stand_alone" if run.ranks.size == 1 else "data_parallel",
            device_number=run.ranks.size,
            batch_num=run.steps_per_epoch,
            epoch_num=-(-run.total // run.steps_per_epoch),
            cur_step_num=run.step,
            cur_epoch_num=run.step // run.steps_per_epoch,
            network=run.network,
            train_network=run.train_step,
            optimizer=run.train_step.optimizer,
            net_outputs=None,
            metrics=None,
            eval_results={},
        )
        self._call("on_train_begin", run)

    def before_step(self, run: Control) -> None:
        self._params.update(cur_step_num=run.step + 1, cur_epoch_num=run.step // run.steps_per_epoch + 1)
        if not self._in_epoch:
            self._in_epoch = True
            self._call("on_train_epoch_begin", run)
        self._call("on_train_step_begin", run)

    def after_step(self, run: Control) -> None:
        epoch = (run.step - 1) // run.steps_per_epoch + 1  # A resumed run may begin with this call.
        self._params.update(cur_epoch_num=epoch, net_outputs=ms.Tensor(run.loss, ms.float32))
        self._call("on_train_step_end", run)
        if run.ends_epoch and self._monitor != "loss":
            run.validate()

    def after_validation(self, run: Control, scores: Scores) -> None:
        results = {"eval_loss" if name == "loss" else name: value for name, value in scores.metrics.items()}
        if self._monitor not in ("loss", *results):
            known = ", ".join(results)
            raise InputError(f"The callback {self._name} monitors {self._monitor}. The scores are {known}.")
        self._params.update(metrics=dict(scores.metrics), eval_results=results)
        for method in ("on_eval_begin", "on_eval_end"):
            if _has_own(self._callback, method):
                self._call(method, run)

    def after_epoch(self, run: Control) -> None:
        self._call("on_train_epoch_end", run)
        self._in_epoch, self._params["metrics"] = False, None

    def on_end(self, run: Control) -> None:
        self._call("on_train_end", run)

    def _call(self, method: str, run: Control) -> None:
        holders = run.train_step.rate_holders
        before = [float(holder.asnumpy()) for holder in holders]
        getattr(self._callback, method)(self._context)
        if before != [float(holder.asnumpy()) for holder in holders]:
            raise InputError(
                f"The callback {self._name} sets the learning rate, which each step takes from its schedule. "
                "Return the learning rates from build_lr."
            )
        if self._context.get_stop_requested():
            run.stop()
