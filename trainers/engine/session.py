"""What every verb needs around it: the device, the listeners, and the folder that it writes to."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import attrs

from stepcell.runtime import turns
from stepcell.runtime.errors import InputError, Interrupted
from stepcell.runtime.events import Emitter, Listener
from stepcell.runtime.internals import abandon_gradient
from stepcell.runtime.io.storage import fetch
from stepcell.runtime.process import device, environment
from stepcell.runtime.reporting.display import display
from stepcell.trainers.configs.base import TrainConfig
from stepcell.trainers.engine.output import Output

log = logging.getLogger(__name__)


@attrs.frozen
class Session:
    """Only a verb holds it, and hands its parts to those that need them."""

    device: device.Device
    emit: Emitter
    output: Output
    _input: str | None

    def input(self) -> Path:
        """`--input`, which the output must not overwrite."""
        if not self._input:
            raise InputError("predict needs --input, a file or folder.")
        source, out = fetch(self._input), self.output.named
        if not source.exists():
            raise InputError(f"--input {source}: no such file or folder. Check the path.")
        if out is not None and out.resolve() == (source if source.is_dir() else source.parent).resolve():
            raise InputError(
                f"--out {out}: holds the input, which could be overwritten. Pick another folder."
            )
        return source


@contextmanager
def open_session(
    task: str, verb: str, config: TrainConfig, listeners: Iterable[Listener], quiet: bool
) -> Iterator[Session]:
    if config.ranks > 1 and environment.world_size() == 1 and verb in ("train", "eval", "find_lr"):
        raise InputError("ranks: one Python call is one rank. Use the command line's --ranks, or msrun.")
    threads = 1 if config.deterministic else config.threads
    with turns.turn():
        turns.recover_from_fork()
        started = device.start(
            config.device_target, config.device_id, threads, config.ranks, config.deterministic
        )
    try:
        with ExitStack() as stack:
            if (
                verb == "predict"
            ):  # The other verbs wait for their data's threads, which may call a predictor.
                stack.enter_context(turns.turn())
            shown = [stack.enter_context(display())] if started.ranks.is_main and not quiet else []
            emit = stack.enter_context(
                Emitter([*shown, *listeners] if started.ranks.is_main else []).capturing_logs()
            )
            stack.enter_context(device.uncompiled(config.mode == "pynative"))
            if threads not in (None, started.threads):
                log.warning(
                    "This process runs on %d threads already, and cannot change that.", started.threads
                )
            output = Output(task, verb, config, started.ranks, emit, stack)
            if started.ranks.is_main:
                output.refuse_overwriting()
            yield Session(started, emit, output, config.input)
    except Exception as error:
        with turns.turn():  # The caller may catch the error, fix its loss, and train again in this process.
            abandon_gradient()
        if isinstance(error, Interrupted) or started.ranks.all_know(error):
            started.ranks.part()
        raise
    started.ranks.part()
