"""What the default policy achieves on curves whose best configuration is known."""

import math
from collections import Counter
from statistics import median

import pytest
from simulation import Simulation
from surfaces import BOWL, BRANIN, FINE_TUNING, MIXED, bowl, branin, distance, fine_tuning


def typical_distance(entries=BOWL, value=bowl, runs=10, **settings):
    studies = (Simulation(entries, value, seed=seed, **settings).run(runs) for seed in range(5))
    return median(distance(study.best.params) for study in studies)


def with_priors(*priors):
    return {name: BOWL[name] | {"prior": prior} for name, prior in zip("abcd", priors, strict=True)}


def test_it_beats_random_search_on_a_quarter_of_the_budget():
    assert typical_distance(runs=5) < typical_distance(runs=20, policy="random") / 2


def test_a_budget_with_one_finalist_still_searches_near_the_leaders():
    entries = {name: {"low": 0.0, "high": 1.0} for name in "abcdefg"}
    slope = [Simulation(entries, lambda p, step: sum(p.values()), seed=seed).run(5) for seed in range(5)]
    # One random configuration in 5,040 sums to less than 1, and these studies try about 50.
    assert median(study.best_value for study in slope) < 1


def test_it_beats_random_search_on_a_black_box():
    assert typical_distance(runs=30, steps=1) < typical_distance(runs=30, steps=1, policy="random") / 2


@pytest.mark.parametrize(("runs", "regret"), [(30, 0.01), (50, 0.001)])
def test_it_closes_in_on_the_optimum_of_a_smooth_black_box(runs, regret):
    studies = (Simulation(BRANIN, branin, steps=1, seed=seed).run(runs) for seed in range(5))
    assert median(study.best_value for study in studies) - 0.397887 < regret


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


def test_a_coarse_metric_with_many_ties_is_searched_as_well():
    assert typical_distance(value=lambda params, step: round(bowl(params, step) * 20) / 20) < 0.06


@pytest.mark.parametrize("pause_cost", [1, 2, 3.5])
def test_pauses_add_about_a_fifth_at_most_to_fine_tuning(pause_cost):
    study = Simulation(FINE_TUNING, fine_tuning, 100, pause_cost=pause_cost).run(10)
    assert len(study.segments) * pause_cost <= 0.2 * study.spent


def test_fine_tuning_beats_its_default_and_mostly_drops_a_mildly_harmful_source():
    studies = [Simulation(MIXED, fine_tuning, 100, seed, pause_cost=7).run(10) for seed in range(7)]
    assert all(study.best_value < study.trials[0].curve[-1][1] - 0.15 for study in studies)
    assert median(study.best.params["mixture"]["spoilt"] for study in studies) < 0.05


def test_it_finds_the_few_useful_sources_among_twenty():
    def value(params, step):
        return 1 / step - sum(math.log(0.02 + params["data"][source]) for source in "012")

    study = Simulation({"data": {"mixture": list(map(str, range(20)))}}, value).run(10)
    assert sum(study.best.params["data"][source] for source in "012") > 0.5


@pytest.mark.parametrize(("pause_cost", "stops"), [(0, {4, 20, 100}), (12, {20, 100}), (150, {100})])
def test_trials_pause_less_often_where_evaluation_is_dear(pause_cost, stops):
    study = Simulation(FINE_TUNING, fine_tuning, 100, pause_cost=pause_cost, charged=True).run(10)
    assert {segment.stop for segment in study.segments} == stops


def test_a_pause_cost_that_drifts_across_the_limit_loses_no_trial():
    def fluctuate(study):
        study.pause_cost = 5 + 2 * (len(study.segments) % 2)

    study = Simulation(FINE_TUNING, fine_tuning, 100, pause_cost=5, charged=True)
    assert study.run(10, after_segment=fluctuate).best_value < study.trials[0].curve[-1][1] - 0.1


@pytest.mark.parametrize("seed", range(4))
def test_full_runs_are_not_spent_on_nearly_the_same_rate(seed):
    entries = {"learning_rate": FINE_TUNING["learning_rate"]}
    fixed = {"batch_size": 8, "lora_rank": 16, "weight_decay": 0, "warmup": 0.05, "schedule": "linear"}
    study = Simulation(entries, lambda p, step: fine_tuning(fixed | p, step), 100, seed, pause_cost=7).run(8)
    rates = sorted(trial.params["learning_rate"] for trial in study.trials if trial.state == "finished")
    assert len(rates) >= 4 and all(high / low > 1.33 for low, high in zip(rates, rates[2:], strict=False))


def test_proposals_follow_a_given_mixture_that_beats_the_default():
    first = [{"mixture": {"a": 1, "b": 1}}]
    study = Simulation(MIXED, lambda p, step: fine_tuning(p, step, harm=1), 100, first=first, pause_cost=7)
    shares = [trial.params["mixture"]["spoilt"] for trial in study.run(5).trials]
    assert shares.count(0) > 0.7 * len(shares) and study.best.params["mixture"]["spoilt"] == 0


def test_many_workers_are_kept_busy_with_different_configurations():
    study = Simulation(BOWL, bowl, workers=32).run(40)
    assert study.busy >= 0.9
    assert max(Counter(str(trial.params) for trial in study.trials).values()) == 1
    assert distance(study.best.params) < 0.03


def test_more_workers_than_segments_still_finish_the_best_trials():
    assert typical_distance(runs=5, workers=16) < typical_distance(runs=5, policy="random") / 2


def test_trials_that_tie_at_their_first_pause_are_told_apart_later():
    import tunestream

    def objective(trial):
        list(trial.steps())
        return 6 - 2 * trial.params["x"] * (trial.stop - 2) / 18 + 0.02 * (trial.params["width"] == 32)

    space = {"x": {"low": 0.0, "high": 1.0}, "width": [16, 32]}
    results = [tunestream.tune(objective, space, steps=20, budget="5x", seed=seed) for seed in range(6)]
    assert median(result.best.params["x"] for result in results) > 0.9
