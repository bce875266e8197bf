"""Choices that `==` or JSON would confuse."""

import optuna
import pytest

import tunestream
from tunestream.export.trials import export_trials

CHOICES = ["1", 1, 1.0, True, None, [1, 2], (1, 2), [1.0, 2]]


def preferring(wanted):
    def objective(trial):
        trial.record(got=repr(trial.params["x"]))
        return float(repr(trial.params["x"]) != repr(wanted))

    return objective


def tune(wanted=1, choices=CHOICES, **settings):
    return tunestream.tune(preferring(wanted), {"x": choices}, **{"steps": 1, "budget": "20x"} | settings)


def assert_each_ran_once(result, choices=CHOICES):
    got = [trial.records["got"] for trial in result.trials]
    assert sorted(got) == sorted(map(repr, choices))
    assert [repr(trial.params["x"]) for trial in result.trials] == got
    assert list(map(repr, result.to_pandas()["x"])) == got


@pytest.mark.parametrize("settings", [{}, {"policy": "grid"}, {"policy": "tpe"}, {"workers": 2}], ids=str)
def test_each_reaches_the_objective_as_written_also_after_a_resume(tmp_path, settings):
    tune(budget="4x", out=tmp_path, **settings)
    result = tune(out=tmp_path, **settings)
    assert_each_ran_once(result)
    assert repr(result.best.params) == "{'x': 1}"


def test_an_integer_and_its_float_are_two_among_numbers():
    assert_each_ran_once(tune(choices=[1, 1.0, 0.5]), [1, 1.0, 0.5])


@pytest.mark.parametrize("wanted", [1, 1.0, True, None, [1, 2], (1, 2)], ids=repr)
def test_a_prior_and_an_earlier_winner_name_the_right_one(tmp_path, wanted):
    earlier = tune(wanted, {"choices": CHOICES, "prior": wanted}, budget="2x", out=tmp_path)
    later = tune(wanted, CHOICES[::-1], budget="1x", start_from=tmp_path)
    assert earlier.trials[0].records["got"] == later.trials[0].records["got"] == repr(wanted)


def test_optuna_gets_them_apart(tmp_path):
    tune(True, out=tmp_path / "study")
    export_trials(tunestream.load(tmp_path / "study"), url := f"sqlite:///{tmp_path}/optuna.db")
    study = optuna.load_study(study_name="study", storage=url)
    assert len({trial.params["x"] for trial in study.trials}) == len(CHOICES)
    assert study.best_params == {"x": "True"}


@pytest.mark.parametrize("changed", [[0.0, 1.0], [False, True]], ids=str)
def test_a_study_does_not_take_one_for_another(tmp_path, changed):
    tune(choices=[0, 1], out=tmp_path)
    with pytest.raises(tunestream.InputError, match=r"x changed from \[0, 1\]"):
        tune(choices=changed, out=tmp_path)
    assert_each_ran_once(tune(choices=[0, 1, *changed], out=tmp_path), [0, 1, *changed])
