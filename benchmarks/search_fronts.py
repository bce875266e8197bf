"""Two objectives: the hypervolume of our front, beside that of Optuna's samplers, which can't prune there.

usage: search_fronts.py CURVES SEEDS [METHOD:BUDGET ...]

CURVES is the folder that holds regret.py and its data. A method is tunestream or an Optuna sampler's name.
A hypervolume is a share of that of 4,000 random full runs. Its reference point lies a tenth of their
front's extent beyond its worst values.
"""

import json
import math
import sys
import warnings
import zlib
from pathlib import Path
from typing import ClassVar

import numpy as np
from search_simulation import simulate

from tunestream.search.fidelity import Fidelity
from tunestream.search.pareto import non_dominated
from tunestream.search.policies import make_scheduler
from tunestream.search.sampler import Branch
from tunestream.search.space import Space

METHODS = ["tunestream:15", "tunestream:30", "GPSampler:30", "TPESampler:30", "NSGAIISampler:30"]


def log(low, high):
    return {"low": low, "high": high, "log": True}


def noise(params, step):
    """Part of it stays with a configuration."""
    rngs = (np.random.default_rng(zlib.crc32(repr(key).encode())) for key in (params, (params, step)))
    return sum(rng.normal() for rng in rngs) / 2**0.5


class Scaling:
    """Made up: a larger network ends lower and wants a lower rate. The cost is its log size."""

    steps = 50
    space: ClassVar = {
        "width": log(32, 2048),
        "depth": {"low": 1, "high": 12},
        "lr": log(1e-5, 1e-1),
        "decay": log(1e-4, 1.0),
        "dropout": {"low": 0.0, "high": 0.6},
    }

    def values(self, params, step):
        size, done = params["depth"] * params["width"] ** 2, step / self.steps
        miss = math.log10(params["lr"] * params["width"] ** 0.7 * done**0.3 / 0.1)
        loss = 1.5 + 6 / size**0.18 + 0.25 * (size / 1e5) ** 0.05 / done**0.4 + 0.18 * miss**2
        loss += (
            0.03 * math.log(params["width"] / params["depth"] / 64) ** 2
            + 0.6 * (params["dropout"] - 0.2 * done) ** 2
        )
        loss += 0.02 * done * math.log10(params["decay"] / 0.03) ** 2
        return loss + 0.01 * noise(params, step), math.log10(size)


class Crossing(Scaling):
    """The same, but a larger network is behind for most of its run."""

    def values(self, params, step):
        loss, cost = super().values(params, step)
        return loss + 0.12 * cost * ((self.steps / step) ** 0.5 - 1), cost


class Zdt1:
    """Zitzler, Deb and Thiele's first problem, under a made-up learning curve whose speed is a parameter."""

    steps, space = 50, {name: {"low": 0.0, "high": 1.0} for name in "abcd"}

    def values(self, params, step):
        g = 1 + 3 * (params["b"] + params["c"] + params["d"])
        early = (1 + params["b"]) * ((self.steps / step) ** 0.3 - 1)
        return g * (1 - (params["a"] / g) ** 0.5) + early + 0.02 * noise(params, step), params["a"]


class Deberta:
    """Recorded: the error against the log of a run's updates. A configuration gets the nearest run."""

    def __init__(self, regret, curves):
        path = curves / "deberta/deberta-base_tuning.results.jsonl"
        epochs = sorted({json.loads(line)["num_train_epochs"] for line in path.read_text().splitlines()})
        self.tasks = {count: regret.Deberta(path, count) for count in epochs}
        self.steps, self.space = 20, regret.Deberta.space | {"epochs": {"low": epochs[0], "high": epochs[-1]}}

    def values(self, params, step):
        return self.tasks[params["epochs"]].value(params, step), math.log2(
            params["epochs"] / params["batch_size"]
        )


def reference_point(points):
    front = points[non_dominated(points)]
    return front.max(0) + 0.1 * np.ptp(front, axis=0)


def hypervolume(points, reference):
    volume, ceiling = 0.0, reference[1]
    for first, second in sorted(points):
        if first < reference[0] and second < ceiling:
            volume, ceiling = volume + (reference[0] - first) * (ceiling - second), second
    return volume


def full_runs(method, task, budget, seed):
    """The values of those that the method finished."""
    if method == "tunestream":
        scheduler = make_scheduler("auto", [Branch(Space.parse(task.space))], Fidelity.of(task.steps), seed)
        trials = simulate(scheduler, task.values, budget * task.steps)
        return [task.values(trial.params, task.steps) for trial in trials if trial.state == "finished"]
    import optuna

    def objective(trial):
        suggest = {int: trial.suggest_int, float: trial.suggest_float}
        params = {name: suggest[type(entry["low"])](name, **entry) for name, entry in task.space.items()}
        return task.values(params, task.steps)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    options = {"population_size": 10} if method == "NSGAIISampler" else {}
    sampler = getattr(optuna.samplers, method)(seed=seed, **options)
    study = optuna.create_study(directions=["minimize"] * 2, sampler=sampler)
    study.optimize(objective, n_trials=budget)
    return [tuple(trial.values) for trial in study.trials]


def measure(curves, seeds, methods):
    sys.path.append(str(curves))
    import regret

    for task in (Scaling(), Crossing(), Zdt1(), Deberta(regret, curves)):
        units = np.random.default_rng(0).random((4000, len(task.space)))
        random = [task.values(regret.decode(task.space, unit), task.steps) for unit in units]
        reference = reference_point(np.array(random))
        for method, budget in (entry.split(":") for entry in methods):
            found = [full_runs(method, task, int(budget), seed) for seed in seeds]
            shares = np.array([hypervolume(runs, reference) for runs in found]) / hypervolume(
                random, reference
            )
            runs = np.mean(list(map(len, found)))
            figure = f"{shares.mean():.3f} ± {shares.std(ddof=1) / len(seeds) ** 0.5:.3f}"
            print(
                f"{type(task).__name__:9}{method:15}{budget:>3}x  {figure}  {runs:.0f} full runs",
                flush=True,
            )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    measure(Path(sys.argv[1]), range(int(sys.argv[2])), sys.argv[3:] or METHODS)
