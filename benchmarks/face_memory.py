"""Each rank's memory for a classifier of a million identities, on 1 rank and on 2.

    python benchmarks/face_memory.py [--identities 1000000] [--embedding 128] [--ranks 1 2]

Real ranks take real steps on synthetic embeddings. The batch of all ranks together stays the same.
"""

import argparse
import os
import resource
import sys

from stepcell.runtime.process import environment, launch

MB = 2**20


def measure(options: argparse.Namespace) -> None:
    import mindspore as ms
    import numpy as np
    import psutil

    from stepcell.losses.margin import Margin, MarginSoftmax, Shard
    from stepcell.runtime.process import device
    from stepcell.trainers.configs.base import OptimizerConfig
    from stepcell.trainers.engine.optimizers import make_optimizer
    from stepcell.trainers.step import Report, TrainStep

    ranks = device.start("CPU", None, None, environment.world_size()).ranks
    rng, own = np.random.default_rng(1), slice(ranks.rank, None, ranks.size)  # seed 0 draws the class weights
    embeddings = ms.Tensor(rng.standard_normal((options.batch, options.embedding), np.float32)[own].copy())
    labels = ms.Tensor(rng.integers(options.identities, size=options.batch, dtype=np.int32)[own].copy())
    idle = psutil.Process().memory_info().rss

    shard = Shard(ranks.rank, ranks.size)
    head = MarginSoftmax(
        options.identities, options.embedding, Margin(m=0.5), shard=shard, sample_rate=options.sample_rate
    )
    optimizer = make_optimizer(OptimizerConfig(name="sgd", weight_decay=5e-4), [head.weight], 0.001, 3)
    step = TrainStep(head, optimizer).set_train()
    losses = [Report.read(step(embeddings, labels)).terms["loss"] for _ in range(3)]

    state = sum(tensor.nbytes for tensor in (head.weight, *optimizer.velocity))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - idle
    state, peak = np.max(ranks.gather((state, peak)), axis=0) / MB
    if ranks.is_main:
        print(
            f"| {ranks.size} | {head.rows:,} | {state:,.0f} | {peak:,.0f} | {losses[0]:.1f} to {losses[-1]:.1f} |"
        )
    ranks.part()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--identities", type=int, default=1_000_000)
    parser.add_argument("--embedding", type=int, default=128)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--sample_rate", type=float, default=1.0)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    environment.prepare()
    if "MS_ROLE" in os.environ:
        measure(options)
        sys.stdout.flush()
        os._exit(0)  # MindSpore's own shut-down can crash after a job of several ranks.
    print("| Ranks | Rows a rank | Weights and momentum, MB | Peak above idle, MB | Loss over 3 steps |")
    print("|---|---|---|---|---|", flush=True)
    return max(launch.supervise([sys.executable, *sys.argv], count, "CPU") for count in options.ranks)


if __name__ == "__main__":
    sys.exit(main())
