"""Which signal asks for a save, which is a repeat, and which stops at once."""

import signal
from types import SimpleNamespace

import pytest

from stepcell.runtime.process import signals


def test_a_repeated_ctrl_c_counts_once_and_a_later_one_stops_at_once(monkeypatch):
    times = iter([0.0, 0.01, 5.0, 5.0])
    monkeypatch.setattr(signals, "time", SimpleNamespace(monotonic=lambda: next(times)))
    with signals.deferred() as stops:
        try:
            for number in (signal.SIGINT, signal.SIGINT, signal.SIGTERM):
                signal.raise_signal(number)
        except KeyboardInterrupt:
            pytest.fail("The repeat cut the save short.")
        assert stops == [signal.SIGINT]
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
