"""With steps=1: the distance from the minimum of Branin and of Hartmann-6, beside Optuna's GPSampler.

usage: search_black_box.py SEEDS
"""

import sys

import numpy as np
import optuna

import tunestream

WEIGHTS = np.array([1, 1.2, 3, 3.2])
WIDTHS = np.array(
    [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
)
CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)


def branin(unit):
    a, b = 15 * unit[0] - 5, 15 * unit[1]
    valley = b - 5.1 / (4 * np.pi**2) * a * a + 5 / np.pi * a - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10 - 0.39788735


def hartmann(unit):
    return 3.32236801 - WEIGHTS @ np.exp(-(WIDTHS * (np.array(unit) - CENTRES) ** 2).sum(1))


def ours(function, width, runs, seed):
    space = {f"x{index}": {"low": 0.0, "high": 1.0} for index in range(width)}
    return tunestream.tune(
        lambda trial: function(list(trial.params.values())), space, steps=1, budget=f"{runs}x", seed=seed
    ).best.value


def gp_sampler(function, width, runs, seed):
    study = optuna.create_study(sampler=optuna.samplers.GPSampler(seed=seed))
    study.optimize(lambda trial: function([trial.suggest_float(f"x{i}", 0, 1) for i in range(width)]), runs)
    return study.best_value


def main(seeds):
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    for function, width, runs in ((branin, 2, 30), (hartmann, 6, 60)):
        for method in (ours, gp_sampler):
            found = [method(function, width, runs, seed) for seed in range(int(seeds))]
            quartiles = ", ".join(f"{value:.2g}" for value in np.quantile(found, [0.25, 0.5, 0.75]))
            print(
                f"{function.__name__} after {runs} runs, {method.__name__}: quartiles {quartiles}", flush=True
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
