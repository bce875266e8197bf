"""The trials that lead early break down late."""

import math

import pytest
from objectives import history, interrupt_at

import tunestream

SPACE = {"x": {"low": 0.0, "high": 1.0}}


def breaking(breakdown=lambda: math.nan):
    def objective(trial):
        for step in trial.steps(state=(state := {"steps": 0})):
            state["steps"] += 1
            if trial.params["x"] > 0.75 and step >= 15:
                return breakdown()
        return 1 - trial.params["x"] + 1 / trial.stop

    return objective


def tune(objective, runs, **settings):
    return tunestream.tune(objective, SPACE, steps=20, budget=f"{runs}x", try_first={"x": 0.9}, **settings)


@pytest.mark.parametrize("policy", ["auto", "random", "grid", "asha", "tpe"])
@pytest.mark.parametrize("runs", [1, 1.5, 2.5, 4])
def test_the_budget_is_never_exceeded(policy, runs):
    assert tune(breaking(), runs, policy=policy).steps_spent <= runs * 20


@pytest.mark.parametrize("runs", [3, 4])
@pytest.mark.parametrize("breakdown", [lambda: math.nan, lambda: 1 / 0], ids=["diverges", "raises"])
def test_from_three_runs_on_there_is_room_for_another_finalist(runs, breakdown):
    for seed in range(5):
        result = tune(breaking(breakdown), runs, seed=seed)
        assert result.best.params["x"] <= 0.75 and result.trials[result.best.trial].step == 20


@pytest.mark.parametrize("breakdown", [lambda: math.nan, lambda: 1 / 0], ids=["diverges", "raises"])
def test_without_that_room_the_best_paused_trial_wins_and_is_said_to_be_no_full_run(
    breakdown, tmp_path, caplog
):
    result = tune(breaking(breakdown), 1.5, out=tmp_path)
    paused = [trial for trial in result.trials if trial.state == "paused"]
    furthest = [trial for trial in paused if trial.step == max(trial.step for trial in paused)]
    assert result.best.value == min(trial.value for trial in furthest) and result.steps_spent <= 30
    assert "not a full run" in caplog.text and "Every full run failed" in repr(tunestream.load(tmp_path))
    result.restore(state=(state := {"steps": 0}))
    assert state["steps"] == furthest[0].step < 20

    extended = tune(breaking(breakdown), 4, out=tmp_path)
    assert extended.trials[extended.best.trial].step == 20 and "Every full run" not in repr(extended)


def test_an_interrupted_study_settles_for_the_same_trial(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        tune(interrupt_at(2, breaking()), 1.5, out=tmp_path)
    resumed, unbroken = tune(breaking(), 1.5, out=tmp_path), tune(breaking(), 1.5)
    assert history(resumed) == history(unbroken) and resumed.best == unbroken.best
