"""What every policy promises."""

import copy
import math
from collections import Counter

import pytest
from simulation import Simulation
from surfaces import BOWL, MIXED, bowl, fine_tuning

from tunestream.search.history import StepBudget, TrialHistory, least_promising

pytestmark = pytest.mark.parametrize("policy", ["auto", "random", "grid", "asha", "tpe"])

WITH_PRIORS = {name: entry | {"prior": 0.5} for name, entry in BOWL.items()}
FINITE = {
    "optimizer": ["sgd", "adam"],
    "momentum": {"low": 0, "high": 0.2, "step": 0.1, "when": {"optimizer": "sgd"}},
    "layers": {"low": 1, "high": 2},
}


def finite(params, step):
    return params["layers"] + params.get("momentum", 0.5) + 1 / step


@pytest.mark.parametrize("entries", [BOWL, WITH_PRIORS], ids=["plain", "priors"])
@pytest.mark.parametrize(
    ("steps", "runs", "workers", "pause_cost", "charged"),
    [
        (50, 5, 1, 0, False),
        (1, 6, 1, 0, False),
        (2, 3, 2, 0, False),
        (7, 1.5, 1, 0, False),
        (100, 2, 4, 12, False),
        (100, 1.2, 1, 12, True),
        (100, 6, 3, 25, True),
        (10, 40, 1, 60, True),
        (100_000, 3, 8, 0, False),
    ],
)
def test_a_winner_is_finished_within_the_budget(policy, entries, steps, runs, workers, pause_cost, charged):
    study = Simulation(entries, bowl, steps, 0, policy, workers, pause_cost, charged).run(runs)
    assert study.best.step == steps
    assert runs * steps - study.spent < steps + pause_cost * charged


@pytest.mark.parametrize("entries", [BOWL, WITH_PRIORS], ids=["plain", "priors"])
def test_a_budget_of_one_run_is_one_segment(policy, entries):
    study = Simulation(entries, bowl, policy=policy, workers=2).run(1)
    assert [(segment.start, segment.stop) for segment in study.segments] == [(0, 50)]


def test_the_default_is_trial_0_and_is_finished_before_any_other_starts(policy):
    study = Simulation(WITH_PRIORS, bowl, policy=policy).run(3)
    assert study.trials[0].params == dict.fromkeys("abcd", 0.5)
    order = [segment.trial for segment in study.segments]
    assert 0 not in order[order.index(1) :]
    assert study.trials[0].state == "finished"


def test_configurations_to_try_follow_the_default_and_are_completed_from_priors(policy):
    first = [{"a": 0.9}, {"a": 0.5}, dict.fromkeys("abcd", 0.25)]
    study = Simulation(WITH_PRIORS, bowl, policy=policy, first=first).run(4)
    assert [list(trial.params.values()) for trial in study.trials[:3]] == [
        [0.5] * 4,
        [0.9, 0.5, 0.5, 0.5],
        [0.25] * 4,
    ]


def test_uniform_and_proportional_shares_are_always_tried(policy):
    mixture = {
        "mixture": ["a", "b", "spoilt"],
        "prior": {"a": 3, "b": 1},
        "also": [{"a": 1, "b": 1, "spoilt": 2}],
    }
    study = Simulation(MIXED | {"mixture": mixture}, fine_tuning, 100, policy=policy, pause_cost=7).run(5)
    shares = [list(trial.params["mixture"].values()) for trial in study.trials]
    assert shares[:3] == [[0.75, 0.25, 0], [1 / 3] * 3, [0.25, 0.25, 0.5]]
    assert all(sum(each) == pytest.approx(1) for each in shares)


@pytest.mark.parametrize("workers", [1, 3])
def test_a_finite_space_is_never_repeated_and_ends_when_used_up(policy, workers):
    study = Simulation(FINITE, finite, policy=policy, workers=workers).run(100)
    assert len({str(trial.params) for trial in study.trials}) == len(study.trials) == 8
    assert study.best.params == {"optimizer": "sgd", "momentum": 0, "layers": 1}
    assert study.spent <= 8 * 50


def test_a_space_with_nothing_to_search_is_one_trial(policy):
    study = Simulation({"a": 1}, lambda params, step: 1.0, policy=policy).run(10)
    assert [(trial.params, trial.state) for trial in study.trials] == [({"a": 1}, "finished")]


@pytest.mark.parametrize(("entries", "value", "steps"), [(BOWL, bowl, 50), (MIXED, fine_tuning, 10)])
def test_a_study_resumed_before_every_decision_equals_an_unbroken_one(policy, entries, value, steps):
    runs = 13 if policy == "tpe" else 4  # TPE's first ten trials are random.
    unbroken, broken = (
        Simulation(entries, value, steps, policy=policy).run(runs, forgetful) for forgetful in (False, True)
    )
    assert broken.segments == unbroken.segments


def test_asking_twice_gives_the_same_answer_and_changes_nothing(policy):
    study = Simulation(BOWL, bowl, policy=policy).run(3)
    scheduler, before = study.new_scheduler(), copy.deepcopy(study.trials)
    first = scheduler.next(study.trials, StepBudget(500, 350))
    scheduler.next(
        [TrialHistory(0, dict.fromkeys("abcd", 0.1), "finished", [(50, 1.0)])], StepBudget(500, 450)
    )
    assert scheduler.next(study.trials, StepBudget(500, 350)) == first
    assert study.trials == before


def test_another_seed_gives_another_study(policy):
    one, other = (Simulation(BOWL, bowl, seed=seed, policy=policy).run(2).trials[1] for seed in (-1, 2**70))
    assert (one.params != other.params) == (policy != "grid")


@pytest.mark.parametrize("runs", [1, 3])
def test_a_larger_budget_extends_a_finished_study_and_the_same_one_does_not(policy, runs):
    study = Simulation(WITH_PRIORS, bowl, policy=policy).run(runs)
    trials, segments = len(study.trials), len(study.segments)
    assert len(study.run(runs).segments) == segments
    assert len(study.run(8).trials) > trials
    assert study.spent > 7 * 50


def test_trials_without_a_checkpoint_start_again_and_are_paid_for(policy):
    def lose_checkpoints(study):
        for number in least_promising(study.trials)[:-1]:
            study.trials[number].resumable = False

    assert Simulation(BOWL, bowl, policy=policy).run(5, after_segment=lose_checkpoints).best.step == 50


def test_a_trial_on_its_eighth_segment_goes_to_the_end(policy):
    curve = [(step, 1 / step) for step in range(1, 8)]
    study = Simulation(WITH_PRIORS, bowl, policy=policy)
    segment = study.new_scheduler().next(
        [TrialHistory(0, study.space.default(), curve=curve)], StepBudget(500, 493)
    )
    assert (segment.trial, segment.start, segment.stop) == (0, 7, 50)


def test_it_goes_on_when_most_trials_diverge(policy):
    def value(params, step):
        return math.nan if params["d"] > 0.3 else bowl(params, step)

    study = Simulation(WITH_PRIORS, value, policy=policy).run(12)
    assert study.trials[0].state == "diverged"
    assert study.best.params["d"] <= 0.3


@pytest.mark.parametrize("constant", [0.0, math.nan])
def test_it_ends_when_no_trial_differs_from_another(policy, constant):
    study = Simulation(BOWL, lambda params, step: constant, policy=policy).run(4)
    assert set(Counter(trial.state for trial in study.trials)) - {"paused"} == {
        "finished" if constant == 0 else "diverged"
    }
    assert study.spent > 3 * 50
