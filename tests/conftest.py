import os
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from hypothesis import settings

import stepcell  # noqa: F401  It sets the variables that MindSpore must be imported with.

# The networks in the tests are tiny, and pytest runs one worker on each core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A fallback on the stock operators would let a broken fast path pass.
os.environ["STEPCELL_REQUIRE_KERNELS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Runs leave a record in the cache, which is not to be the developer's."""
    os.environ["STEPCELL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def device():
    """Tests of bare cells get the threads and the launch mode that a trainer sets."""
    if "mindspore" in sys.modules:
        from stepcell.runtime.process.device import start

        start("CPU", None, 1, 1)


@pytest.fixture(scope="session")
def data():
    """The folder of real data sets."""
    if not os.environ.get("STEPCELL_DATA"):
        pytest.skip("needs real data: set STEPCELL_DATA")
    return Path(os.environ["STEPCELL_DATA"]).resolve()


def pytest_terminal_summary(terminalreporter):
    """Ends the report with how much of the manual ran."""
    commands, blocks = Counter(), defaultdict(set)
    for outcome in ("passed", "skipped", "failed"):
        for report in terminalreporter.stats.get(outcome, []):
            if step := dict(getattr(report, "user_properties", ())).get("manual"):
                commands[outcome] += step["kind"] == "sh"
                blocks[step["block"]].add(outcome)
    if blocks:
        whole = Counter(" and ".join(sorted(outcomes)) for outcomes in blocks.values())
        terminalreporter.section("the manual")
        for title, counts in (("blocks and examples", whole), ("shell commands", commands)):
            terminalreporter.line(f"{title}: " + ", ".join(f"{n} {name}" for name, n in counts.most_common()))
