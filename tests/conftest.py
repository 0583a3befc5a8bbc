import os
from pathlib import Path

import pytest
from hypothesis import settings

# On AVX-512 CPUs, MindSpore's convolutions are a hundred times slower without this cap.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")
os.environ.setdefault("GLOG_v", "3")
# The networks in the tests are tiny, and pytest runs one worker on each core.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder of real data sets."""
    if not os.environ.get("STEPCELL_DATA"):
        pytest.skip("needs real data: set STEPCELL_DATA")
    return Path(os.environ["STEPCELL_DATA"]).resolve()
