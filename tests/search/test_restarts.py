"""Trials that go on at once, or else from their start."""

import pytest

from tunestream.config.units import Budget
from tunestream.search.fidelity import Fidelity
from tunestream.search.history import StepBudget, TrialHistory
from tunestream.search.policies import make_scheduler
from tunestream.search.ranking import Ranking, parse_requirements
from tunestream.search.sampler import Branch
from tunestream.search.space import Space
from tunestream.store.folder import StudyFolder
from tunestream.tuning.driver import drive
from tunestream.tuning.settings import Settings

SPACE = {name: {"low": 0.0, "high": 1.0} for name in "xy"}


def bowl(params, share):
    return (params["x"] - 0.3) ** 2 + (params["y"] - 0.6) ** 2 + 1 / share


def study(runs, value=bowl, *, out=None, space=SPACE, fails_at=None, steps=10, **settings):
    calls = []

    def objective(trial):
        if len(calls) == fails_at:
            raise KeyboardInterrupt
        calls.append(list(trial.steps()))
        if trial.stop == trial.total_steps:
            trial.record(x=trial.params["x"])
        return value(trial.params, trial.stop / trial.total_steps)

    with StudyFolder(out) as folder:
        settings = Settings(
            steps, Budget(runs, "runs"), fidelity=Fidelity.of(steps, resumable=False), **settings
        )
        drive(objective, Space.parse(space), folder, settings)
        return folder.result(), calls


@pytest.mark.parametrize("policy", ["auto", "asha", "random"])
@pytest.mark.parametrize(("steps", "runs"), [(1, 3), (2, 2), (10, 1), (10, 1.3), (10, 2.5), (100, 5)])
def test_every_step_is_paid_for_and_a_winner_is_finished(policy, steps, runs):
    result, calls = study(runs, steps=steps, policy=policy)
    assert steps * (runs - 1) < sum(map(len, calls)) == result.steps_spent <= steps * runs
    assert result.trials[result.best.trial].step == steps
    for before, segment in zip(result.segments, result.segments[1:], strict=False):
        assert not segment.start or (before.trial, before.stop) == (segment.trial, segment.start)


def test_good_trials_go_on_at_once_and_the_default_never_pauses():
    result, _ = study(10, space={name: entry | {"prior": 0.9} for name, entry in SPACE.items()})
    assert result.segments[0].stop == 10
    # A third of the other 90 steps go into starts, at 2 steps each.
    assert 2 * len(result.trials[1:]) >= 30
    assert result.steps_spent - sum(trial.step for trial in result.trials) <= 5
    assert result.best.value < 1.01


@pytest.mark.parametrize("policy", ["auto", "asha"])
def test_a_report_from_before_the_training_decides_nothing(policy):
    result, _ = study(8, lambda params, share: bowl(params, share) if share > 0.2 else 20, policy=policy)
    assert sum(trial.step == 2 for trial in result.trials) <= 2 and result.best.value < 1.05


@pytest.mark.parametrize("seed", range(4))
def test_the_ends_of_a_range_are_left_out_at_first_and_reached_where_they_are_best(seed):
    result, _ = study(10, lambda params, share: params["x"] - params["y"] + 1 / share, seed=seed)
    assert all(0.17 < value < 0.83 for trial in result.trials[:8] for value in trial.params.values())
    assert result.best.params["x"] < 0.05 and result.best.params["y"] > 0.95


@pytest.mark.parametrize("total", [100, 500])
def test_many_workers_all_get_a_trial_before_any_has_reported(total):
    scheduler = make_scheduler("auto", [Branch(Space.parse(SPACE))], Fidelity.of(10, resumable=False), 0)
    trials = []
    for number in range(32):
        segment = scheduler.next(trials, StepBudget(total, total - 2 * number, workers=32))
        trials.append(TrialHistory(number, segment.params, running_to=segment.stop))
    assert len({trial.params["x"] for trial in trials}) == 32


def test_curves_that_cross_are_noticed():
    result, _ = study(10, lambda params, share: params["x"] * (share - 0.6))
    assert result.best.params["x"] < 0.3


@pytest.mark.parametrize("seed", range(6))
def test_a_winner_is_found_where_the_leaders_break_a_requirement_at_their_end(seed):
    ranking = Ranking(require=parse_requirements({"x": ">= 0.5"}))
    assert study(6, ranking=ranking, seed=seed)[0].best.params["x"] >= 0.5


@pytest.mark.parametrize("fails_at", [3, 6, 7, 8])
def test_an_interrupted_study_ends_as_an_unbroken_one(tmp_path, fails_at):
    with pytest.raises(KeyboardInterrupt):
        study(4, out=tmp_path, fails_at=fails_at)
    resumed, unbroken = study(4, out=tmp_path)[0], study(4)[0]
    assert [(t.params, t.curve) for t in resumed.trials] == [(t.params, t.curve) for t in unbroken.trials]
