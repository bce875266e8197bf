"""What is particular to the other policies."""

import optuna
import pytest
from simulation import Simulation
from surfaces import BOWL, bowl

from tunestream.errors import InputError
from tunestream.search.history import TrialHistory, least_promising


def test_the_grid_is_refined_once_its_coarse_points_are_done():
    study = Simulation({"x": {"low": 0.0, "high": 8.0}}, lambda params, step: 0.0, policy="grid").run(6)
    assert [trial.params["x"] for trial in study.trials] == [0, 4, 8, 2, 6, 1]


def test_asha_looks_at_many_trials_and_finishes_few():
    states = [trial.state for trial in Simulation(BOWL, bowl, policy="asha").run(10).trials]
    assert len(states) > 40
    assert 1 <= states.count("finished") < len(states) / 5


def test_a_seeded_sampler_proposes_what_it_would_in_optuna():
    theirs = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=3))
    theirs.optimize(lambda trial: bowl({name: trial.suggest_float(name, 0, 1) for name in BOWL}, 1), 14)
    ours = Simulation(BOWL, bowl, steps=1, policy=optuna.samplers.TPESampler(seed=3)).run(14)
    assert [trial.params for trial in ours.trials] == [trial.params for trial in theirs.trials]


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize(
    "policy", ["optuna.samplers.NSGAIISampler", "QMCSampler", "bruteforce", optuna.samplers.RandomSampler()]
)
def test_other_samplers_use_up_a_finite_space(policy):
    entries = {"n": {"low": 1, "high": 3}, "shape": [(1,), (1, 1)]}
    study = Simulation(entries, lambda params, step: params["n"], policy=policy).run(10)
    assert len({str(trial.params) for trial in study.trials}) == len(study.trials) == 6


@pytest.mark.parametrize(
    ("policy", "message"),
    [("ahsa", 'Did you mean "asha"'), (3, "is no policy"), ("GridSampler", "needs arguments")],
)
def test_an_unknown_policy_is_refused(policy, message):
    with pytest.raises(InputError, match=message):
        Simulation(BOWL, bowl, policy=policy).new_scheduler()


def test_the_least_promising_trials_are_the_shortest_and_then_the_worst():
    trials = [
        TrialHistory(0, {}, curve=[(2, 1.0), (5, 0.9)]),
        TrialHistory(1, {}, curve=[(2, 2.0)]),
        TrialHistory(2, {}, curve=[(2, 3.0)]),
        TrialHistory(3, {}, curve=[(2, 4.0)], running_to=5),
        TrialHistory(4, {}, "finished", [(50, 5.0)]),
    ]
    assert least_promising(trials) == [2, 1, 0]
