"""What `train` costs before it compiles: both splits with their checks, the epoch's order, and a batch."""

import resource
import subprocess
import sys
import time
from pathlib import Path

COLUMNS = "Seconds | CPU seconds | Peak MB"


def cost(task: str, data: Path) -> str:
    """The cells under COLUMNS, for a fresh process."""
    began = time.monotonic()
    spent = subprocess.check_output([sys.executable, "-m", __name__, task, data], text=True)
    return f"{time.monotonic() - began:.1f} | {spent.strip()}"


def main(task: str, data: str) -> None:
    from stepcell.runtime.loader import Loader
    from stepcell.runtime.locate import locate
    from stepcell.trainers.tasks import trainer_spec

    kind = locate(trainer_spec(task))
    trainer = kind(kind.config_class()(data=data))
    samples, _ = trainer.samples("train"), trainer.samples("val")
    loader = Loader(samples, trainer.build_sampler(samples), trainer.config.batch_size, 0, trainer.ranks)
    next(loader.stream(0, 1, workers=0))
    usage = resource.getrusage(resource.RUSAGE_SELF)
    print(f"{usage.ru_utime + usage.ru_stime:.1f} | {usage.ru_maxrss // 1024:,}")


if __name__ == "__main__":
    main(*sys.argv[1:])
