"""How a contestant takes turns: it works for a while, reports, and stops its own process group."""

import json
import os
import signal
import time
from pathlib import Path

TURN_SECONDS, WARM_UP_STEPS = 1.2, 1


class Pacer:
    """Call `stepped` when a step has run. The first turn is the first step.

    After each turn, `report` holds its `steps`, its `seconds` and the seconds `waited` for data, as JSON.
    """

    def __init__(self, report: Path, turn_steps: int = 2) -> None:
        self.report, self.turn_steps, self.total = report, turn_steps, 0
        self._begin()

    def stepped(self, waited: float = 0.0) -> None:
        self.total += 1
        self.steps += 1
        self.waited += waited
        if self.total == 1:
            self._give_way()
        elif self.total <= 1 + WARM_UP_STEPS:
            self._begin()
        elif self.steps >= self.turn_steps and time.perf_counter() - self.began >= TURN_SECONDS:
            self._give_way()

    def _begin(self) -> None:
        self.steps, self.waited, self.began = 0, 0.0, time.perf_counter()

    def _give_way(self) -> None:
        seconds = time.perf_counter() - self.began
        self.report.write_text(json.dumps({"steps": self.steps, "seconds": seconds, "waited": self.waited}))
        # Data workers and spinning threads stop too, so nothing is prepared in another contestant's time.
        os.killpg(os.getpgrp(), signal.SIGSTOP)
        self._begin()
