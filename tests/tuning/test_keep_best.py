"""`tune(keep="best")` on an objective that overfits."""

import math

import pytest
from objectives import interrupt_at, overfits, overfitting_loss

import tunestream

SPACE = {"rate": {"low": 1.0, "high": 4.0, "prior": 2.0}}


def restored(result):
    state = {"progress": 0.0}
    result.restore(state=state)
    return state["progress"]


def tune(objective=overfits, budget="5x", **settings):
    return tunestream.tune(objective, SPACE, steps=60, budget=budget, **{"keep": "best"} | settings)


@pytest.mark.parametrize("settings", [{}, {"budget": "1x"}, {"workers": 2}, {"policy": "random"}])
@pytest.mark.parametrize("stored", [False, True])
def test_the_best_pause_of_all_wins_and_is_restored(tmp_path, settings, stored):
    result = tune(out=tmp_path if stored else None, **settings)
    assert result.best.value == min(value for trial in result.trials for _, value in trial.curve) < 1.03
    assert overfitting_loss(restored(tunestream.load(tmp_path) if stored else result)) == result.best.value
    assert result.steps_spent <= 5 * 60 and max(len(trial.segments) for trial in result.trials) <= 8


@pytest.mark.parametrize("breaks_down", [False, True])
def test_the_records_are_those_of_the_kept_pause(tmp_path, breaks_down):
    def objective(trial):
        trial.record(value_seen=(value := overfits(trial)), at=trial.stop, **{f"past_{trial.stop}": True})
        return math.nan if breaks_down and trial.stop > 40 else value

    for result in (tune(objective, out=tmp_path), tunestream.load(tmp_path)):
        frame = result.to_pandas()
        assert list(frame["value_seen"]) == list(frame["value"])
        assert list(frame["at"]) == list(frame["kept_step"]) != list(frame["step"])
        assert result.trials[0].records["at"] == 21 and "past_30" not in result.trials[0].records


@pytest.mark.parametrize("first_recorded", [0, 30])
def test_a_requirement_is_judged_at_the_kept_pause(first_recorded):
    def objective(trial):
        if trial.stop >= first_recorded:
            trial.record(at=trial.stop)
        return overfits(trial)

    result = tune(objective, "1x", require={"at": ">= 25"})
    assert result.trials[0].records["at"] == 30 and restored(result) == 60


def test_by_default_only_the_end_counts():
    assert tune(keep="last").best.value >= 1.2


def test_a_higher_score_is_kept_where_that_is_better():
    result = tune(lambda trial: -overfits(trial), direction="maximize")
    assert overfitting_loss(restored(result)) == -result.best.value < 1.03


@pytest.mark.parametrize("breakdown", [lambda: math.nan, lambda: 1 / 0], ids=["diverges", "raises"])
def test_a_run_that_breaks_down_late_keeps_its_best_pause(tmp_path, breakdown):
    def objective(trial):
        value = overfits(trial)
        return breakdown() if trial.stop > 40 else value

    result = tune(objective, "1x", out=tmp_path)
    assert restored(result) == 42 and result.best.value == overfitting_loss(42)


@pytest.mark.parametrize("call", [3, 5, 14])
def test_an_interrupted_study_ends_as_an_unbroken_one(tmp_path, call):
    with pytest.raises(KeyboardInterrupt):
        tune(interrupt_at(call, overfits), out=tmp_path)
    resumed, unbroken = tune(out=tmp_path), tune()
    assert [t.curve for t in resumed.trials] == [t.curve for t in unbroken.trials]
    assert restored(resumed) == restored(unbroken)


def test_a_study_keeps_its_rule_and_a_wrong_one_is_named(tmp_path):
    tune(budget="1x", out=tmp_path)
    with pytest.raises(tunestream.InputError, match="keep"):
        tune(keep="last", out=tmp_path)
    with pytest.raises(tunestream.InputError, match='Did you mean "best"'):
        tune(keep="bset")
