"""Search with Optuna, and stop hopeless trials early: `python examples/optuna_search.py [TRIALS]`."""

import sys
import tempfile

import optuna
from classify import Classify, Config

import stepcell


class Pruning(stepcell.Callback):
    def __init__(self, trial: optuna.Trial) -> None:
        self.trial, self.pruned = trial, False

    def after_validation(self, run, scores):
        self.trial.report(scores.metrics["accuracy"], run.step)
        if run.step < run.total and self.trial.should_prune():
            self.pruned = True
            run.stop()


def objective(trial: optuna.Trial) -> float:
    lr, width = trial.suggest_float("lr", 1e-5, 1, log=True), trial.suggest_int("width", 4, 16, step=4)
    pruning = Pruning(trial)
    with tempfile.TemporaryDirectory() as out:
        config = Config(lr=lr, width=width, val_every=100, out=out)
        result = Classify(config, quiet=True, callbacks=[pruning]).fit()
    if pruning.pruned:
        raise optuna.TrialPruned
    return result.best["accuracy"]


if __name__ == "__main__":
    sampler, pruner = optuna.samplers.TPESampler(seed=0), optuna.pruners.MedianPruner(n_startup_trials=2)
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    study.optimize(objective, n_trials=int(sys.argv[1]) if sys.argv[1:] else 10)
    print(f"best accuracy {study.best_value:.3f} with {study.best_params}")
