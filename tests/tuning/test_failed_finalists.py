"""The trials that lead early break down late."""

import math

import pytest
from objectives import history, interrupt_at

import tunestream

SPACE = {"x": {"low": 0.0, "high": 1.0}}


def breaking(breakdown=lambda: math.nan):
    def objective(trial):
        for step in trial.steps():
            if trial.params["x"] > 0.75 and step >= 15:
                return breakdown()
        return 1 - trial.params["x"] + 1 / trial.stop

    return objective


def tune(objective, runs, **settings):
    return tunestream.tune(objective, SPACE, steps=20, budget=f"{runs}x", try_first={"x": 0.9}, **settings)


@pytest.mark.parametrize("policy", ["auto", "random", "grid", "asha", "tpe"])
@pytest.mark.parametrize("runs", [1, 1.5, 2, 2.5, 4])
@pytest.mark.parametrize("breakdown", [lambda: math.nan, lambda: 1 / 0], ids=["diverges", "raises"])
def test_there_is_a_winner_that_was_trained_to_the_end(policy, runs, breakdown):
    for seed in range(3):
        result = tune(breaking(breakdown), runs, policy=policy, seed=seed)
        assert result.best.params["x"] <= 0.75 and result.trials[result.best.trial].step == 20
        finished = sum(trial.state == "finished" for trial in result.trials)
        assert result.steps_spent <= (runs + 3 * (finished == 1)) * 20


def test_a_hopeless_study_spends_three_more_runs_at_most(tmp_path, caplog):
    def objective(trial):
        return sum(1 for _ in trial.steps()) if trial.stop < 20 else sum(trial.steps()) * math.nan

    for _ in range(2):
        result = tune(objective, 2, out=tmp_path, direction="minimize")
        assert result.best is None and 4 * 20 < result.steps_spent <= 5 * 20
    assert "past the budget" in caplog.text


def test_a_run_past_the_budget_is_resumed(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        tune(interrupt_at(2, breaking()), 1, out=tmp_path)
    assert history(tune(breaking(), 1, out=tmp_path)) == history(tune(breaking(), 1))
