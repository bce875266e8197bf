import math

import pytest

import tunestream
from tunestream.errors import InputError
from tunestream.search.ranking import Ranking, parse_requirements

SPACE = {"x": {"low": 0.0, "high": 1.0}}


def objective(trial, at_the_end=False):
    for _ in trial.steps():
        pass
    if not at_the_end or trial.stop == trial.total_steps:
        trial.record(latency_ms=100 * trial.params["x"])
    return trial.params["x"] - 1 / trial.stop


def tune(function=objective, **settings):
    defaults = {"steps": 20, "budget": "10x", "direction": "maximize", "require": {"latency_ms": "<= 40"}}
    return tunestream.tune(function, SPACE, **defaults | settings)


@pytest.mark.parametrize("at_the_end", [False, True])
@pytest.mark.parametrize("settings", [{}, {"steps": 1}, {"keep": "best"}, {"policy": "tpe"}])
def test_the_winner_is_the_best_trial_that_keeps_to_it(settings, at_the_end):
    result = tune(lambda trial: objective(trial, at_the_end), **settings)
    kept = [t.value for t in result.trials if t.state == "finished" and t.params["x"] <= 0.4]
    assert result.best.value == max(kept) and any(t.params["x"] > 0.4 for t in result.trials)


@pytest.mark.parametrize("scale", [2.0**40, -(2.0**40), 2.0**-40])
@pytest.mark.parametrize("settings", [{}, {"steps": 1}, {"keep": "best"}, {"policy": "asha"}], ids=str)
def test_the_metrics_size_changes_nothing(scale, settings):
    direction = "maximize" if scale > 0 else "minimize"
    scaled = tune(lambda trial: scale * objective(trial), direction=direction, budget="5x", **settings)
    plain = tune(budget="5x", **settings)
    assert [(t.params, t.step) for t in scaled.trials] == [(t.params, t.step) for t in plain.trials]
    assert scaled.best.params == plain.best.params and scaled.best.params["x"] <= 0.4


def test_a_value_that_grows_with_training_does_not_blind_the_search():
    def growing(trial):
        trial.record(accuracy=trial.stop / trial.total_steps)
        return -abs(objective(trial) + 1 / trial.stop - 0.3)

    required, free = (tune(growing, require=require) for require in ({"accuracy": ">= 0.9"}, None))
    assert required.best.params == free.best.params == pytest.approx({"x": 0.3}, abs=0.03)


def test_the_search_closes_in_on_the_bound():
    assert 0.33 < tune().best.params["x"] <= 0.4


@pytest.mark.parametrize(
    ("require", "note"),
    [({"latency_ms": "< 0"}, "the nearest, trial"), ({"ms": "< 5"}, "has no ms")],
)
def test_where_none_keeps_to_it_there_is_no_best(require, note, caplog, tmp_path):
    assert tune(require=require, budget="3x", out=tmp_path).best is None and note in caplog.text


def test_it_is_stored_plotted_and_cannot_change(tmp_path):
    result = tune(require={"latency_ms": [">= 10", "<=40"]}, budget="3x", out=tmp_path)
    assert result.require == {"latency_ms": [">= 10", "<= 40"]} and 0.1 <= result.best.params["x"] <= 0.4
    assert "required-0" in (tmp_path / "report.html").read_text()
    with pytest.raises(InputError, match=r"require\.latency_ms"):
        tune(require=None, out=tmp_path)


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ("<= 2", [1, 2]),
        ("< 2", [1]),
        (">= 2", [2, 3]),
        (">2e0", [3]),
        ("> 0", [1, 2, 3]),
        (">= 0", [0, 1, 2, 3]),
    ],
)
def test_bounds(condition, kept):
    ranking = Ranking(require=parse_requirements({"v": condition}))
    values = [*([0] if "0" in condition[-2:] else []), 1, 2, 3, math.nan, None, "1"]
    assert [value for value in values if ranking.admits({"v": value})] == kept


@pytest.mark.parametrize("require", ["v <= 2", {"v": 2}, {"v": "== 2"}, {"v": "<= nan"}, {"v": "<= 2 ms"}])
def test_what_is_no_requirement_is_refused(require):
    with pytest.raises(InputError, match="require: got"):
        tune(require=require)
