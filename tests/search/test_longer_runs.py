"""How a budget is shared between finding the rate and training longer, on made-up curves."""

import math
from itertools import pairwise

import pytest

from tunestream.search.fidelity import Fidelity
from tunestream.search.history import StepBudget, mark_running
from tunestream.search.policies import make_scheduler
from tunestream.search.sampler import Branch
from tunestream.search.space import Space

RATE = {"lr": {"low": 1e-5, "high": 1e-1, "log": True, "prior": 1e-3}}


def curve(best_rate=1e-3, turn=300):
    """It falls until step `turn`, and then overfits."""

    def loss(params, step):
        return 2 + 0.3 * abs(math.log(step / turn)) + 0.15 * math.log(params["lr"] / best_rate) ** 2

    return loss


def study(runs, loss, *, longest=800, entries=RATE, policy="auto", workers=1, pause=0.0, trials=None):
    """A new scheduler makes each decision, as after a resume. The objective keeps its best score."""
    space, trials, running, charged = Space.parse(entries), trials or [], [], pause > 0
    spent = sum(trial.step for trial in trials)
    probes = entries is RATE and (workers == 1 or runs < 5)
    branch = Branch(space, rate="lr" if probes else None, untrained=4.0)
    fidelity = Fidelity((15, 100) if entries is RATE else (4, 20, 100), longest, keeps_best=True)
    while True:
        scheduler = make_scheduler(policy, [branch], fidelity, 0)
        budget = StepBudget(100 * runs, 100 * runs - spent, pause or 10, charged, workers)
        if len(running) < workers and (segment := scheduler.next(trials, budget)):
            assert segment.trial not in [other.trial for other in running]
            mark_running(trials, segment)
            trial = trials[segment.trial]
            assert not trial.stopped and trial.step == segment.start < segment.stop <= longest
            spent += segment.stop - segment.start + pause
            running.append(segment)
        elif running:
            segment = running.pop(0)
            trial, value = trials[segment.trial], loss(segment.params, segment.stop)
            before = trial.curve[-1][1] if segment.start else math.inf
            trial.running_to, trial.stopped = None, segment.start >= 100 and value >= before
            trial.state = "diverged" if math.isnan(value) else "finished" if segment.stop >= 100 else "paused"
            trial.curve += [] if math.isnan(value) else [(segment.stop, min(value, before))]
        else:
            assert spent <= 100 * runs + 1e-6
            return trials


def winner(trials):
    return min((trial for trial in trials if trial.curve), key=lambda trial: trial.curve[-1][1])


def test_one_run_of_budget_is_the_default_alone():
    assert [(t.params, t.curve[-1][0], len(t.curve)) for t in study(1, curve())] == [({"lr": 1e-3}, 100, 1)]


def test_a_good_default_is_trained_on_as_the_same_trial():
    trials = study(2, curve())
    assert winner(trials) is trials[0] and trials[0].step >= 170


@pytest.mark.parametrize("workers", [1, 3])
def test_once_the_winner_has_stopped_the_default_trains_on_until_it_stops_too(workers):
    trials = study(14, curve(5e-3, turn=200), workers=workers)
    assert winner(trials) is not trials[0] and trials[0].stopped and trials[0].step == 300


@pytest.mark.parametrize("runs", [3, 4, 5])
def test_a_small_budget_goes_to_the_winner_and_not_to_the_default(runs):
    trials = study(runs, curve(5e-3, turn=500))
    assert trials[0].step == 100 < winner(trials).step


@pytest.mark.parametrize("longest", [100, 800])
@pytest.mark.parametrize("best_rate", [2.5e-4, 4e-3, 9e-3])
def test_two_runs_of_budget_bring_most_of_the_gain_from_a_better_rate(best_rate, longest):
    loss = curve(best_rate)
    default, perfect = (loss({"lr": rate}, 100) for rate in (1e-3, best_rate))
    assert default - winner(study(2, loss, longest=longest)).curve[-1][1] > 0.5 * (default - perfect)


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("pause", [0, 8])
@pytest.mark.parametrize("best_rate", [1e-3, 5e-3])
def test_ten_runs_find_the_rate_and_the_length(best_rate, pause, workers):
    trials = study(10, curve(best_rate), pause=pause, workers=workers)
    assert (
        winner(trials).curve[-1][1] < (2.02 if workers == 1 else 2.05)
        and max(trial.step for trial in trials) <= 400
    )


@pytest.mark.parametrize(("runs", "floor"), [(2, 2.55), (10, 2.2)])
def test_a_rate_that_leads_early_and_then_levels_off_gives_way_to_a_lower_one(runs, floor):
    def loss(params, step):
        progress = 3 - 0.3 * math.log(step / 10) - 0.2 * math.log(params["lr"] / 3e-4)
        return max(progress, floor if params["lr"] > 6e-4 else 0, 2.0)

    best = winner(study(runs, loss))
    assert best.params["lr"] < 6e-4 and best.curve[-1][1] < floor - 0.15


def test_a_run_that_starts_slowly_gives_way_to_a_higher_rate_that_its_probe_ruled_out():
    def loss(params, step):
        return 4.0 + 10 * params["lr"] - min(2.0, params["lr"] * (step - 15))

    assert winner(study(10, loss)).params["lr"] >= 3e-3


def test_a_trial_that_ties_with_a_stopped_leader_trains_on():
    def loss(params, step):
        return 1.0 if params["lr"] < RATE["lr"]["prior"] and step > 100 else 2.0

    assert winner(study(10, loss)).key[1] == 1


def test_no_two_trials_that_train_on_have_nearly_the_same_rate():
    rates = sorted(trial.params["lr"] for trial in study(10, curve()) if trial.step > 100)
    assert len(rates) > 1 and all(high / low > 1.4 for low, high in pairwise(rates))


def test_a_larger_budget_goes_on_from_a_smaller_one():
    assert winner(study(6, curve(), trials=study(2, curve()))).curve[-1][1] == pytest.approx(2)


@pytest.mark.parametrize("policy", ["auto", "random", "grid", "asha", "tpe"])
def test_every_policy_leaves_room_to_train_its_winner_on(policy):
    entries = RATE | {"other": {"choices": [1, 2], "prior": 1}}
    trials = study(10, curve(), entries=entries, policy=policy)
    assert winner(trials).step >= 300 and sum(trial.state == "finished" for trial in trials) >= 3


def test_a_default_that_diverges_gives_way_to_lower_rates():
    trials = study(5, lambda params, step: math.nan if params["lr"] > 5e-4 else curve(1e-4)(params, step))
    assert trials[0].state == "diverged" and winner(trials).step > 100
