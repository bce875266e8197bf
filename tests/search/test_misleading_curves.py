"""Curves whose early scores point the wrong way. `x` decides most, and `t` is the share of the run."""

import math
from functools import cache

import numpy as np
import pytest
from simulation import Simulation

SPACE = {name: {"low": 0.0, "high": 1.0} for name in "xyz"}
SEEDS = range(16)


def late_nan(x, t):
    return math.nan if x > 0.7 and t > 2 / 3 else 1 - x / 2 + 1 / (1 + 10 * t)


def fast_starters_overfit(x, t):
    progress = 10 ** (2 * x - 1) * t
    return 1 + math.exp(-8 * progress) + 0.15 * max(0, progress - 0.5)


def straight_lines_cross(x, t):
    return (1 - t) * (2 - x) + 0.9 * t * (x - 0.15) ** 2


def slow_starters_end_lower(x, t):
    return x / 2 + 2 * math.exp(-t * (2 + 30 * x * x))


def the_order_flips(x, t):
    return (x - 0.3) ** 2 * math.tanh(8 * (t - 0.6)) + 1 / (1 + 5 * t)


def well_behaved(x, t):
    return (x - 0.3) ** 2 + 1 / (1 + 5 * t)


def value_of(curve):
    return lambda p, step: curve(p["x"], step / 50) + 0.1 * ((p["y"] - 0.4) ** 2 + (p["z"] - 0.4) ** 2)


@cache
def random_finals(curve):
    points = np.random.default_rng(0).random((6000, 3))
    finals = [value_of(curve)(dict(zip(SPACE, point, strict=True)), 50) for point in points]
    return np.nan_to_num(finals, nan=np.inf)


def regret(curve, values):
    finals = random_finals(curve)
    return np.clip((np.array(values) - finals.min()) / (np.median(finals) - finals.min()), 0, 1).mean()


def with_priors(x, others=0.5):
    return {name: entry | {"prior": x if name == "x" else others} for name, entry in SPACE.items()}


@pytest.mark.parametrize(
    "space", [SPACE, with_priors(0.85), {"x": SPACE["x"]}], ids=["plain", "bad prior", "x"]
)
@pytest.mark.parametrize("runs", [3, 4, 5, 10])
def test_there_is_a_model_though_the_leaders_turn_to_nan_late(space, runs):
    def value(params, step):
        return value_of(late_nan)({"y": 0, "z": 0} | params, step)

    for seed in SEEDS:
        assert Simulation(space, value, seed=seed).run(runs).best.params["x"] <= 0.7


def late_blow_up(x, t):
    return 3 + x if x > 0.62 and t > 0.5 else 1 - x / 2 + 1 / (1 + 10 * t)


@pytest.mark.parametrize("runs", [5, 10])
@pytest.mark.parametrize("curve", [late_nan, late_blow_up])
def test_regret_is_below_random_searchs_where_the_leaders_diverge_late(curve, runs):
    ours = [Simulation(SPACE, value_of(curve), seed=seed).run(runs).best_value for seed in SEEDS]
    assert regret(curve, ours) < regret(curve, random_finals(curve).reshape(-1, runs).min(1))


@pytest.mark.parametrize(("runs", "factor"), [(5, 1.5), (10, 1)])
@pytest.mark.parametrize(
    "curve", [fast_starters_overfit, straight_lines_cross, slow_starters_end_lower, the_order_flips]
)
def test_regret_keeps_up_with_random_search(curve, runs, factor):
    ours = [Simulation(SPACE, value_of(curve), seed=seed).run(runs).best_value for seed in SEEDS]
    assert regret(curve, ours) <= factor * regret(curve, random_finals(curve).reshape(-1, runs).min(1))


@pytest.mark.parametrize("space", [SPACE, with_priors(0.9, 0.9)], ids=["plain", "priors"])
def test_a_study_extended_a_run_at_a_time_ends_nearly_as_well(space):
    def study(seed, budgets):
        simulation = Simulation(space, value_of(well_behaved), seed=seed)
        return [simulation.run(runs).best_value for runs in budgets][-1]

    at_once, stepwise = ([study(seed, budgets) for seed in SEEDS] for budgets in ([10], range(2, 11)))
    assert regret(well_behaved, stepwise) <= 3 * regret(well_behaved, at_once) < 0.2
