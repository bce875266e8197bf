"""The sharing of a budget among base models, on made-up curves."""

import math
from heapq import heappop, heappush
from itertools import groupby

import pytest

from tunestream.search.fidelity import Fidelity
from tunestream.search.history import StepBudget, mark_running
from tunestream.search.policies import make_scheduler
from tunestream.search.sampler import Branch
from tunestream.search.space import Space

RATE = {"lr": {"low": 1e-4, "high": 1e-2, "log": True, "prior": 1e-3}}


def curve(floor, start=1.0, best_rate=1e-3):
    return lambda rate, step: floor + start * step**-0.5 + 0.2 * math.log10(rate / best_rate) ** 2


def scheduler_for(curves, charges, probes, winners):
    branches = [
        Branch(
            Space.parse({"model": name} | RATE),
            {"model": name},
            first=[winners[name]] if name in winners else [],
            rate="lr" if probes else None,
            is_asked_for=name in winners,
        )
        for name in curves
    ]
    fidelity = Fidelity((15, 100), 800, keeps_best=True, cost=lambda params: charges.get(params["model"], 1))
    return make_scheduler("auto", branches, fidelity, 0)


def search(curves, *budgets, workers=1, charges=None, winners=None):
    """The segments in the order of their start, the trials, and the time taken at one step a tick.

    Each decision is made by a new scheduler.
    """
    trials, segments, running, now = [], [], [], 0
    for total in budgets:
        while True:
            spent = sum((s.stop - s.start) * (charges or {}).get(s.params["model"], 1) for s in segments)
            assert spent <= total + 1e-6
            budget = StepBudget(total, total - spent, 5, False, workers)
            scheduler = scheduler_for(curves, charges or {}, workers == 1 or total < 500, winners or {})
            if len(running) < workers and (segment := scheduler.next(trials, budget)):
                if segment.trial == len(trials):
                    assert not segment.start or segment.params == trials[0].params  # Only trial 0 is copied.
                assert segment.trial not in [number for _, number in running]
                mark_running(trials, segment)
                assert trials[segment.trial].params == segment.params
                segments.append(segment)
                heappush(running, (now + segment.stop - segment.start, segment.trial))
            elif running:
                now, number = heappop(running)
                trial = trials[number]
                stop, trial.running_to = trial.running_to, None
                value = curves[trial.params["model"]](trial.params["lr"], stop)
                trial.state = "diverged" if value is None else "finished" if stop >= 100 else "paused"
                trial.curve += [] if value is None else [(stop, value)]
            else:
                break
    return segments, trials, now


def steps_of(segments, model):
    return sum(s.stop - s.start for s in segments if s.params["model"] == model)


def winner(trials):
    return min((t for t in trials if t.curve), key=lambda trial: trial.curve[-1][1]).params["model"]


APART = {"poor": curve(3), "good": curve(1), "fair": curve(2)}


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("budgets", [[150], [250], [400], [1000], [250, 1000], [3000]])
def test_the_budget_is_kept_the_default_finished_and_the_best_model_found(budgets, workers):
    segments, trials, _ = search(APART, *budgets, workers=workers)
    assert 0.8 * budgets[-1] <= sum(s.stop - s.start for s in segments) <= budgets[-1]
    assert (trials[0].params["model"], trials[0].step, winner(trials)) == ("poor", 100, "good")
    assert steps_of(segments, "poor") == 100 and steps_of(segments, "fair") <= 100


def test_a_model_that_only_tuning_shows_to_be_the_best_is_found():
    curves = {"steady": curve(1), "late": curve(0.9, 2, best_rate=3e-3), "poor": curve(3)}
    assert curves["late"](1e-3, 100) > curves["steady"](1e-3, 100)
    segments, trials, _ = search(curves, 1000)
    assert winner(trials) == "late" and steps_of(segments, "late") > steps_of(segments, "steady") > 100


def test_a_model_whose_default_diverges_is_tried_at_other_rates():
    curves = {"poor": curve(3), "touchy": lambda rate, step: curve(1)(rate, step) if rate < 9e-4 else None}
    assert winner(search(curves, 1000)[1]) == "touchy"


def test_a_large_model_pays_its_charge():
    segments, *_ = search(APART, 1000, charges={"good": 2})
    assert 350 <= steps_of(segments, "good") <= (1000 - 200) / 2


def test_one_worker_seldom_changes_its_model():
    segments, *_ = search({name: curve(1 + index / 1000) for index, name in enumerate("abcd")}, 4000)
    turns = [name for name, _ in groupby(segment.params["model"] for segment in segments)]
    assert max(map(turns.count, "abcd")) <= 4 and len(segments) > 3 * len(turns)


@pytest.mark.parametrize("best_first", [True, False])
@pytest.mark.parametrize("gap", [0.001, 1])
def test_several_workers_are_kept_busy_whichever_model_leads(gap, best_first):
    curves = {name: curve(1 + gap * index) for index, name in enumerate("abc")}
    segments, trials, taken = search(
        curves if best_first else dict(reversed(curves.items())), 3000, workers=3
    )
    assert taken < 0.65 * sum(s.stop - s.start for s in segments)
    assert gap < 1 or winner(trials) == "a"


@pytest.mark.parametrize("budget", [300, 1000])
@pytest.mark.parametrize("model", ["weak", "strong"])
def test_the_winner_of_an_earlier_study_is_tried_once_on_whichever_model(model, budget):
    curves, earlier = {"weak": curve(2), "strong": curve(1)}, {"lr": 2.5e-3}
    _, trials, _ = search(curves, budget, charges={"strong": 1.7}, winners={model: earlier})
    assert [trial.params for trial in trials].count({"model": model} | earlier) == 1
    assert winner(trials) == "strong"
