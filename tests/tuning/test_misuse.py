import itertools
import threading

import pytest
from objectives import STEPS, history, tune, walk

from tunestream import InputError, TunestreamError


def looping(**objects):
    return lambda trial: len(list(trial.steps(**objects)))


def returning(value):
    return lambda trial: walk(trial) and value


@pytest.mark.parametrize(
    ("objective", "words"),
    [
        (lambda trial: 1.0, "never called trial.steps.*\n.*steps=1"),
        (lambda trial: trial.steps() and 1.0, "never looped"),
        (lambda trial: next(trial.steps()), "left the loop .* early: at step \\d"),
        (lambda trial: len(list(zip(trial.steps(), "a", strict=False))), "the data ran out"),
        (lambda trial: walk(trial) + walk(trial), "twice"),
        (returning(None), "returned nothing"),
        (returning({"loss": 1.0}), "returned a dict.*\n.*trial.record"),
        (returning("0.5"), "returned a str"),
        (looping(count=0), 'state = {"count"'),
        (looping(data=(i for i in range(9))), "cannot save its position"),
        (looping(data=itertools.count()), "cannot save its position"),
        (looping(state={"lock": threading.Lock()}), "Cannot save the objects"),
        (lambda trial: trial.record(model=object()), "cannot store model"),
    ],
)
def test_misuse_stops_the_study_with_advice_and_the_mended_objective_starts_afresh(
    objective, words, tmp_path
):
    with pytest.raises(InputError, match=words):
        tune(objective, budget="1x", out=tmp_path / "study")
    assert not (tmp_path / "study").exists()


def test_other_names_than_in_the_checkpoint_are_refused():
    with pytest.raises(InputError, match="same names"):
        tune(lambda trial: looping(**{f"a{trial.start}": {}})(trial))


def test_once_a_trial_has_finished_a_slip_fails_only_its_own_trial():
    result = tune(lambda trial: None if trial.number == 2 else walk(trial), budget="10x")
    assert [t.number for t in result.trials if t.state == "failed"] == [2]
    assert "returned nothing" in result.trials[2].cause


@pytest.mark.parametrize("budget", ["1x", "100x"])
def test_first_trials_that_all_fail_alike_stop_the_study_and_show_the_traceback(budget, tmp_path):
    calls = []

    def broken(trial):
        calls.append(trial.number)
        return trial.params["learning_rate"]

    with pytest.raises(TunestreamError, match=r"(?s)Traceback.*in broken.*KeyError: 'learning_rate'"):
        tune(broken, budget=budget, out=tmp_path)
    assert len(calls) <= 8
    assert history(tune(out=tmp_path)) == history(tune())


def test_many_failures_after_a_success_stop_nothing():
    result = tune(lambda trial: 1 / (trial.number == 0), steps=1, budget="20x")
    assert [t.state for t in result.trials] == ["finished"] + ["failed"] * 19


def test_a_study_that_fails_at_every_last_step_says_why():
    with pytest.raises(TunestreamError, match=r"(?s)No trial finished.*ZeroDivisionError"):
        tune(lambda trial: walk(trial) / (STEPS - trial.stop))
