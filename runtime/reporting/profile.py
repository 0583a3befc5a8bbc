"""`--profile`: data wait against compute, and the costliest operators, over a few steps."""

import csv
import io
import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path

import mindspore as ms
from mindspore.profiler import ProfilerActivity

from stepcell.runtime.events import Busy, Event, Listener, Listing, Stepped

log = logging.getLogger(__name__)

WARM_STEPS, TRACED_STEPS, SHOWN = 3, 10, 10


@contextmanager
def profiling(folder: Path, emit: Listener) -> Iterator[Listener]:
    """A listener that traces some steps after the first few, and leaves MindSpore's trace in `folder`."""
    with ExitStack() as stack:
        yield _Profiler(folder, emit, stack)


class _Profiler:
    def __init__(self, folder: Path, emit: Listener, stack: ExitStack) -> None:
        self.folder, self.emit, self.stack = folder, emit, stack
        self.seen = 0
        self.traced: list[Stepped] | None = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, Busy) and self.traced:
            self._report(self.traced)  # A validation's operators are not the step's.
        if not isinstance(event, Stepped):
            return
        self.seen += 1
        if self.traced is not None:
            self.traced.append(event)
            if len(self.traced) == TRACED_STEPS or event.step == event.total:
                self._report(self.traced)
        elif self.seen <= WARM_STEPS and event.step == event.total:
            log.warning("--profile needs more than %d steps.", WARM_STEPS)
        elif self.seen == WARM_STEPS:
            self.traced = []
            device = {"GPU": [ProfilerActivity.GPU], "Ascend": [ProfilerActivity.NPU]}
            self.stack.enter_context(
                ms.profiler.profile(
                    activities=[ProfilerActivity.CPU, *device.get(ms.get_context("device_target"), [])],
                    on_trace_ready=ms.profiler.tensorboard_trace_handler(str(self.folder.resolve())),
                )
            )

    def _report(self, steps: list[Stepped]) -> None:
        self.traced = None
        with redirect_stdout(io.StringIO()):  # MindSpore draws a progress bar of its own.
            self.stack.close()
        total, waited = sum(step.seconds for step in steps), sum(step.waited for step in steps)
        rows = {
            name: f"{1000 * seconds / len(steps):8.1f} ms a step  {seconds / total:4.0%}"
            for name, seconds in [("data wait", waited), ("compute", total - waited), *self._operators()]
        }
        self.emit(Listing(f"profile of {len(steps)} steps", rows | {"trace": str(self.folder)}))

    def _operators(self) -> list[tuple[str, float]]:
        seconds: dict[str, float] = defaultdict(float)
        for path in sorted(self.folder.rglob("cpu_op_type_info_*.csv"))[-1:]:
            with path.open(encoding="utf-8") as file:
                for row in csv.DictReader(file):
                    name = row["op_type"].replace("Custom", "fast kernels")
                    seconds[f"  {name}"] += float(row["total_compute_time"]) / 1000
        return sorted(seconds.items(), key=lambda entry: -entry[1])[:SHOWN]
