import math

import pytest
from simulation import Simulation
from surfaces import BOWL, FINE_TUNING, bowl

from tunestream.search.history import TrialHistory
from tunestream.search.importance import at_edges, importances, mixture_effects
from tunestream.search.space import Space

MIXED = {name: BOWL[name] for name in "ac"} | {"data": {"mixture": ["slow", "quick"]}}


def test_the_importances_are_the_shares_of_the_variance():
    study = Simulation(BOWL | {"fixed": 1}, lambda p, step: 1 / step + 2 * p["c"] + p["a"], policy="random")
    found = importances(study.space, study.run(30).trials)
    assert list(found)[:2] == ["c", "a"] and sum(found.values()) == pytest.approx(1)
    assert found == pytest.approx({"c": 0.8, "a": 0.2, "b": 0, "d": 0}, abs=0.06)


def fading(params, step):
    """The mixture decides the first steps, and `c` alone a full run."""
    return 1 / step - 6 * math.exp(-step / 2) * params["data"]["quick"] + (params["c"] - 0.4) ** 2


def late(params, step):
    """`c` decides the first steps, and `a` has 90% of a full run."""
    return 1 / step + (params["c"] - 0.4) ** 2 + 3 * (step / 50) ** 3 * (params["a"] - 0.4) ** 2


@pytest.mark.parametrize(
    ("value", "truth"), [(fading, {"a": 0, "c": 1, "data": 0}), (late, {"a": 0.9, "c": 0.1, "data": 0})]
)
def test_importances_are_those_of_full_runs_or_are_withheld(value, truth):
    for policy, runs in (("auto", 10), ("auto", 20), ("random", 30)):
        study = Simulation(MIXED, value, policy=policy).run(runs)
        found = importances(study.space, study.trials)
        assert found == pytest.approx(truth, abs=0.1) or (policy == "auto" and found == {})


def test_finalists_that_are_all_alike_give_no_importances_however_many_short_runs_there_are():
    def trial(number, a, c, steps):
        params = {"a": a, "c": c, "data": {"slow": 0.5, "quick": 0.5}}
        curve = [(step, 1 / step + a + c) for step in steps]
        return TrialHistory(number, params, "finished" if 50 in steps else "paused", curve)

    trials = [trial(n, n % 8 / 7, n // 8 / 7, [2, 50] if n in (0, 63) else [2]) for n in range(64)]
    trials += [trial(64 + n, 0.01 * n, 0.01, [2, 50]) for n in range(4)]
    assert importances(Space.parse(MIXED), trials) == {}


def test_a_mixture_has_one_importance_and_a_conditional_parameter_has_its_own(recwarn, capfd):
    entries = {
        "data": {"mixture": ["good", "bad"]},
        "optimizer": ["sgd", "adam"],
        "momentum": {"low": 0.0, "high": 1.0, "when": {"optimizer": "sgd"}},
        "idle": {"low": 1, "high": 9},
    }
    study = Simulation(
        entries, lambda p, step: 1 / step + 2 * p["data"]["bad"] + p.get("momentum", 0.5), policy="random"
    ).run(30)
    found = importances(study.space, study.trials)
    assert found.keys() == entries.keys() and sum(found.values()) == pytest.approx(1)
    assert found["data"] > found["momentum"] > found["idle"]
    assert not recwarn and not capfd.readouterr().err


def test_sources_are_said_to_have_helped_or_hurt():
    def value(params, step):
        shares = params["data"]
        return bowl(params, step) - 0.2 * math.log(0.02 + shares["good"]) + shares["bad"]

    study = Simulation(BOWL | {"data": {"mixture": ["good", "idle", "bad"]}}, value, policy="random").run(30)
    effects = mixture_effects(study.space, study.trials)
    assert (effects["good"]["verdict"], effects["bad"]["verdict"]) == ("helped", "hurt")
    assert effects["bad"]["low"] < effects["bad"]["effect"] < effects["bad"]["high"] < 0


@pytest.mark.parametrize("seed", range(3))
def test_a_source_that_helps_only_in_the_first_steps_is_not_said_to_have_helped(seed):
    def value(params, step):
        share = params["data"]["quick"]
        late = (params["c"] - 0.4) ** 2 + 0.02 * share
        return 1 / step - 6 * math.exp(-step / 2) * share + min(1, step / 10) * late

    study = Simulation(BOWL | {"data": {"mixture": ["slow", "quick"]}}, value, seed=seed).run(10)
    assert mixture_effects(study.space, study.trials)["quick"]["verdict"] != "helped"


@pytest.mark.parametrize(("runs", "value"), [(0, bowl), (1, bowl), (2, bowl), (5, lambda params, step: 1.0)])
def test_nothing_is_claimed_from_too_few_full_runs_or_equal_ones(runs, value):
    study = Simulation(BOWL | {"data": {"mixture": ["a", "b"]}}, value).run(runs)
    unknown = {"effect": None, "low": None, "high": None, "verdict": "unclear"}
    assert importances(study.space, study.trials) == {}
    assert mixture_effects(study.space, study.trials) == dict.fromkeys("ab" * (runs > 1), unknown)


def test_values_at_the_end_of_a_range_are_named_unless_that_end_is_zero():
    space = Space.parse(FINE_TUNING)
    params = space.default() | {"learning_rate": 4.9e-3, "batch_size": 2, "warmup": 0, "schedule": "constant"}
    assert at_edges(space, params) == {"learning_rate": "high", "batch_size": "low"}
    assert at_edges(space, space.default()) == {}
