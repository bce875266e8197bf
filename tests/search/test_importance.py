import math

import pytest
from simulation import Simulation
from surfaces import BOWL, FINE_TUNING, bowl

from tunestream.search.importance import at_edges, importances, mixture_effects
from tunestream.search.space import Space


def test_importance_follows_the_size_of_each_parameters_effect():
    study = Simulation(BOWL | {"fixed": 1}, lambda p, step: 1 / step + 3 * p["c"] + p["a"]).run(5)
    found = importances(study.space, study.trials)
    assert list(found)[:2] == ["c", "a"]
    assert found["b"] + found["d"] < 0.1
    assert "fixed" not in found
    assert sum(found.values()) == pytest.approx(1)


@pytest.mark.parametrize("seed", range(3))
def test_what_decides_a_full_run_counts_for_more_than_what_decides_its_first_steps(seed):
    def value(params, step):
        return 1 / step + 6 * math.exp(-step / 2) * params["a"] + min(1, step / 10) * (params["c"] - 0.4) ** 2

    study = Simulation(BOWL, value, seed=seed).run(10)
    found = importances(study.space, study.trials)
    assert found["c"] > 0.5


def test_a_mixture_has_one_importance_and_a_conditional_parameter_has_its_own(recwarn, capfd):
    entries = {
        "data": {"mixture": ["good", "bad"]},
        "optimizer": ["sgd", "adam"],
        "momentum": {"low": 0.0, "high": 1.0, "when": {"optimizer": "sgd"}},
        "idle": {"low": 1, "high": 9},
    }
    study = Simulation(entries, lambda p, step: 1 / step + 2 * p["data"]["bad"] + p.get("momentum", 0.5)).run(
        5
    )
    found = importances(study.space, study.trials)
    assert found.keys() == entries.keys() and sum(found.values()) == pytest.approx(1)
    assert found["data"] > found["momentum"] > found["idle"]
    assert not recwarn and not capfd.readouterr().err


def test_sources_are_said_to_have_helped_or_hurt():
    def value(params, step):
        shares = params["data"]
        return bowl(params, step) - 0.2 * math.log(0.02 + shares["good"]) + shares["bad"]

    study = Simulation(BOWL | {"data": {"mixture": ["good", "idle", "bad"]}}, value).run(10)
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


@pytest.mark.parametrize(("runs", "value"), [(0, bowl), (1, bowl), (5, lambda params, step: 1.0)])
def test_nothing_is_claimed_from_too_few_trials_or_equal_ones(runs, value):
    study = Simulation(BOWL | {"data": {"mixture": ["a", "b"]}}, value).run(runs)
    assert importances(study.space, study.trials) == mixture_effects(study.space, study.trials) == {}


def test_values_at_the_end_of_a_range_are_named_unless_that_end_is_zero():
    space = Space.parse(FINE_TUNING)
    params = space.default() | {"learning_rate": 4.9e-3, "batch_size": 2, "warmup": 0, "schedule": "constant"}
    assert at_edges(space, params) == {"learning_rate": "high", "batch_size": "low"}
    assert at_edges(space, space.default()) == {}
