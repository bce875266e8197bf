"""What the default policy achieves on curves whose best configuration is known."""

import math
from collections import Counter
from statistics import median

import pytest
from simulation import Simulation
from surfaces import BOWL, FINE_TUNING, MIXED, bowl, distance, fine_tuning, slow_starters

from tunestream.search.history import StepBudget, TrialHistory


def typical_distance(entries=BOWL, value=bowl, runs=10, **settings):
    studies = (Simulation(entries, value, seed=seed, **settings).run(runs) for seed in range(5))
    return median(distance(study.best.params) for study in studies)


def with_priors(*priors):
    return {name: BOWL[name] | {"prior": prior} for name, prior in zip("abcd", priors, strict=True)}


def test_it_beats_random_search_on_a_quarter_of_the_budget():
    assert typical_distance(runs=5) < typical_distance(runs=20, policy="random") / 2


def test_it_beats_random_search_on_a_black_box():
    assert typical_distance(runs=30, steps=1) < typical_distance(runs=30, steps=1, policy="random") / 2


def test_it_reaches_a_best_configuration_that_lies_in_a_corner():
    entries = {name: {"low": 0.0, "high": 1.0} for name in "abcdef"}

    def slope(params, step):
        return 1 / step + sum(params.values())

    found = [Simulation(entries, slope, seed=seed).run(5).best.params for seed in range(5)]
    assert median(sum(params.values()) for params in found) < 0.02


def test_it_notices_when_early_ranks_are_the_reverse_of_the_final_ones():
    assert typical_distance(value=slow_starters, runs=20) < 0.15
    assert typical_distance(value=slow_starters, runs=20, policy="asha") > 0.5


@pytest.mark.parametrize("first_step_misleads", [False, True])
def test_it_judges_by_the_first_step_only_if_that_proves_true(first_step_misleads):
    def value(params, step):
        return -bowl(params, step) if step == 1 and first_step_misleads else bowl(params, step)

    later_trials = Simulation(BOWL, value).run(5).trials[16:]
    assert {trial.curve[0][0] for trial in later_trials} == {2 if first_step_misleads else 1}


def test_a_good_prior_speeds_it_up():
    def first_trials(entries):
        return median(distance(trial.params) for trial in Simulation(entries, bowl).run(5).trials[1:16])

    assert first_trials(with_priors(0.7, 0.4, 0.5, 0.2)) < first_trials(BOWL) / 2


def test_a_wrong_prior_is_overcome():
    assert typical_distance(with_priors(0.0, 1.0, 0.0, 1.0)) < 0.05


def test_it_learns_to_keep_out_of_where_trials_diverge():
    study = Simulation(BOWL, lambda params, step: math.nan if params["b"] > 0.5 else bowl(params, step)).run(
        10
    )
    states = [trial.state for trial in study.trials]
    assert states[:16].count("diverged") == 8
    assert states[16:].count("diverged") < 0.15 * len(states[16:])


def test_a_finalist_that_diverges_leaves_another():
    doomed = []

    def value(params, step):
        if step == 50 and not doomed:
            doomed.append(params)
            return math.nan
        return bowl(params, step)

    assert Simulation(BOWL, value).run(5).best.params != doomed[0]


def test_an_earlier_study_gives_it_a_head_start():
    earlier = Simulation(BOWL, bowl, seed=9).run(10)
    study = Simulation(BOWL, bowl, earlier=earlier.trials).run(2)
    assert earlier.best.params in [trial.params for trial in study.trials[:3]]
    assert typical_distance(runs=2, earlier=earlier.trials) < typical_distance(runs=2) / 2


def test_an_earlier_study_of_the_opposite_task_is_overcome():
    earlier = Simulation(BOWL, lambda params, step: -bowl(params, step)).run(5)
    assert typical_distance(earlier=earlier.trials) < 0.05


@pytest.mark.parametrize(("runner_up", "resumed"), [(1.0, 2), (1.001, 1)])
def test_a_trial_that_repeats_the_leaders_value_exactly_waits_behind_the_next_best(runner_up, resumed):
    values = [1.0, runner_up, *range(2, 20)]
    trials = [TrialHistory(n, dict.fromkeys("abcd", n / 20), curve=[(15, v)]) for n, v in enumerate(values)]
    trials[0].curve.append((40, 0.5))
    policy = Simulation(BOWL, bowl, 100).new_policy()
    assert policy.decide(trials, StepBudget(1000, 550, pause_cost=7)).trial == resumed


def test_a_coarse_metric_with_many_ties_is_searched_as_well():
    assert typical_distance(value=lambda params, step: round(bowl(params, step) * 20) / 20) < 0.06


@pytest.mark.parametrize("pause_cost", [1, 2, 3.5])
def test_pauses_add_about_a_fifth_at_most_to_fine_tuning(pause_cost):
    study = Simulation(FINE_TUNING, fine_tuning, 100, pause_cost=pause_cost).run(10)
    assert len(study.segments) * pause_cost <= 0.2 * study.spent


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("pause_cost", [7, 25])
def test_fine_tuning_beats_its_default_and_drops_a_harmful_source(pause_cost, seed):
    study = Simulation(MIXED, fine_tuning, 100, seed, pause_cost=pause_cost).run(10)
    assert len(study.trials) >= 25
    assert study.best_value < study.trials[0].curve[-1][1] - 0.15
    assert study.best.params["mixture"]["spoilt"] <= 0.1


def test_it_finds_the_few_useful_sources_among_twenty():
    def value(params, step):
        return 1 / step - sum(math.log(0.02 + params["data"][source]) for source in "012")

    study = Simulation({"data": {"mixture": list(map(str, range(20)))}}, value).run(10)
    assert sum(study.best.params["data"][source] for source in "012") > 0.5


@pytest.mark.parametrize(("runs", "stops", "trials"), [(3, {15, 100}, 8), (10, {15, 40, 100}, 25)])
def test_a_small_budget_skips_the_late_rung_to_look_at_more_trials(runs, stops, trials):
    study = Simulation(FINE_TUNING, fine_tuning, 100, pause_cost=12).run(runs)
    assert {segment.stop for segment in study.segments} == stops
    assert len(study.trials) >= trials


def test_a_budget_that_shrinks_keeps_a_rung_that_trials_have_reached():
    curves = [[(15, 1.0), (40, 0.9)], [(15, 1.1), (40, 0.5)]]
    trials = [TrialHistory(n, dict.fromkeys("abcd", n / 2), curve=curve) for n, curve in enumerate(curves)]
    budget = StepBudget(400, 75, pause_cost=12, pauses_are_charged=True)
    assert Simulation(BOWL, bowl, 100).new_policy().rungs(budget, trials).milestones == (15, 40, 100)


def test_a_fluctuating_pause_cost_does_not_change_the_rungs():
    def fluctuate(study):
        study.pause_cost = 2.0 + 0.4 * (len(study.segments) % 2)

    study = Simulation(FINE_TUNING, fine_tuning, 100, pause_cost=2.4, charged=True)
    study.run(10, after_segment=lambda study: len(study.trials) > 1 and fluctuate(study))
    assert {segment.stop for segment in study.segments} == {15, 40, 100}


def test_a_trial_that_diverges_at_once_does_not_change_the_rungs():
    first = TrialHistory(0, dict.fromkeys("abcd", 0.1), curve=[(15, 1.0)])
    second = TrialHistory(1, dict.fromkeys("abcd", 0.2), state="diverged")
    budget = StepBudget(1000, 960, pause_cost=2.0, pauses_are_charged=True)
    assert Simulation(BOWL, bowl, 100).new_policy().decide([first, second], budget).stop == 15


def test_many_workers_are_kept_busy_with_different_configurations():
    study = Simulation(BOWL, bowl, workers=32).run(40)
    assert study.busy >= 0.9
    assert max(Counter(str(trial.params) for trial in study.trials).values()) == 1
    assert distance(study.best.params) < 0.03


def test_more_workers_than_segments_still_finish_the_best_trials():
    assert typical_distance(runs=5, workers=16) < 0.1


def test_trials_that_tie_at_their_first_pause_are_told_apart_later():
    import tunestream

    def objective(trial):
        list(trial.steps())
        return 6 - 2 * trial.params["x"] * (trial.stop - 1) / 19 + 0.02 * (trial.params["width"] == 32)

    space = {"x": {"low": 0.0, "high": 1.0}, "width": [16, 32]}
    results = [tunestream.tune(objective, space, steps=20, budget="5x", seed=seed) for seed in range(6)]
    assert min(result.best.params["x"] for result in results) > 0.9
