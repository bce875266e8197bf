import json
import logging
import types

import datasets
import numpy as np
import pytest
import torch

import tunestream
from tunestream import InputError

SPACE = {"lr": {"low": 1e-3, "high": 0.5, "log": True, "prior": 2e-3}}


def table(path, count, slope=3.0, first=0):
    rng = np.random.default_rng(first)
    lines = [
        f"{first + n},{x:.4f},{slope * x + rng.normal(0, 0.1):.4f}"
        for n, x in enumerate(rng.normal(size=count))
    ]
    path.write_text("\n".join(["id,x,y", *lines]))
    return str(path)


@pytest.fixture
def data(tmp_path):
    return table(tmp_path / "good.csv", 300)


def errors(state, rows):
    return (state["slope"] * rows["x"] - rows["y"]) ** 2


def fit(trial, calls=None):
    state = {"slope": torch.randn(1).item() / 10, "seen": []}
    for _, batch in zip(trial.steps(state=state), trial.data.batches(16), strict=False):
        gradient = ((state["slope"] * batch["x"] - batch["y"]) * batch["x"]).mean().item()
        state["slope"] -= trial.params["lr"] * gradient
        state["seen"] += batch["id"].tolist()
    if calls is not None:
        calls.append((trial, set(state["seen"]), set(trial.held_out[:]["id"].tolist())))
    return errors(state, trial.held_out[:])


def tune(objective=fit, space=SPACE, **options):
    return tunestream.tune(objective, space, **{"steps": 20, "budget": "3x"} | options)


def test_the_verdict_calls_the_winner_and_the_default_once_on_rows_that_nothing_has_seen(data, tmp_path):
    calls = []
    result = tune(lambda trial: fit(trial, calls), data=data, out=tmp_path / "study")
    *search, (best, _, test), (default, _, same) = calls
    assert len(search) == len(result.segments) and test == same and len(test) > 10
    assert [(t.number, t.start, t.stop) for t in (best, default)] == [
        (result.best.trial, 20, 20),
        (0, 20, 20),
    ]
    assert not any(test & (seen | held) or seen & held for _, seen, held in search)
    result.restore(state=(state := {}))
    assert result.best.test == pytest.approx(errors(state, best.held_out[:]).mean().item())
    assert result.best.validation == pytest.approx(result.best.value)
    assert 0 < result.gain.low < result.gain.value < result.gain.high
    assert result.gain.value == pytest.approx(result.default.test - result.best.test)
    assert result.outcome == "real" and result.verdict in str(result)
    assert json.loads((tmp_path / "study/result.json").read_text())["gain"] == result.gain
    assert result.verdict in (tmp_path / "study/report.html").read_text()


def test_a_paused_trial_reads_the_rows_of_an_unbroken_one_whatever_it_draws_outside_its_loop(data):
    def objective(trial):
        next(trial.data)
        losses = fit(trial)
        next(trial.data.batches(5))
        return losses

    paused = tune(objective, data=data)
    whole = tune(objective, {"lr": [paused.best.params["lr"]]}, data=data, budget="1x")
    assert len(whole.segments) == 1 < len(paused.trials[paused.best.trial].segments)
    states = [{}, {}]
    paused.restore(state=states[0])
    whole.restore(state=states[1])
    assert states[0] == states[1] and len(states[0]["seen"]) == 320


def test_the_mixture_is_searched_and_a_harmful_source_is_named(data, tmp_path):
    sources = [data, table(tmp_path / "bad.csv", 300, slope=-3, first=1000)]
    given = {
        split: table(tmp_path / f"{split}.csv", 60, first=n)
        for split, n in (("validation", 2000), ("test", 3000))
    }
    result = tune(space={"lr": [0.2]}, data=sources, budget="5x", direction="minimize", **given)
    assert result.default.params["mixture"] == {"good": 0.5, "bad": 0.5}
    assert result.best.params["mixture"]["bad"] < 0.1 and result.mixture["bad"]["verdict"] == "hurt"


@pytest.mark.parametrize("nested", [False, True])
def test_rows_in_a_list_are_refused_with_the_way_to_give_them(nested):
    rows = [{"x": n / 9, "y": n / 3, "id": n} for n in range(90)]
    for call in (tunestream.stream, lambda data: tune(data=data)):
        with pytest.raises(InputError, match=r"not a row.*\n.*Dataset\.from_list\(rows\)"):
            call([rows] if nested else rows)
    assert tune(data=datasets.Dataset.from_list(rows), budget="1x").best.test > 0


def test_one_number_gives_a_gain_and_claims_no_interval(data):
    result = tune(lambda trial: -fit(trial).mean(), data=data, direction="maximize")
    assert result.gain.value == pytest.approx(result.best.test - result.default.test)
    assert result.gain.value > 0 and result.gain.low is None and result.outcome == "untested"


def test_the_verdict_of_several_objectives_is_on_the_first(data):
    result = tune(
        lambda trial: {"error": fit(trial), "rate": trial.params["lr"]},
        data=data,
        folds=2,
        direction={"error": "minimize", "rate": "minimize"},
    )
    assert result.outcome == "real" and "test error" in result.verdict
    assert result.front[-1].values == {"error": pytest.approx(result.default.value), "rate": 2e-3}


def test_without_priors_the_winner_is_tested_alone(data):
    result = tune(space={"lr": {"low": 0.01, "high": 0.5}}, data=data)
    assert result.best.test < 0.1 and result.gain is None and "prior" in result.advice[0]


def test_a_black_box_is_run_whole_for_its_test_score(data):
    def objective(trial):
        rows = next(trial.data.batches(trial.training_rows))
        assert len(set(rows["id"].tolist())) == trial.training_rows
        slope = rows["x"] @ rows["y"] / (rows["x"] @ rows["x"] + 1 / trial.params["lr"])
        return errors({"slope": slope}, trial.held_out[:])

    assert tune(objective, data=data, steps=1).outcome == "real"


@pytest.mark.parametrize("keep", ["last", "best"])
def test_folds_hold_out_each_row_once_and_the_winner_is_trained_on_all_of_them(data, tmp_path, keep):
    calls, options = [], {"data": data, "folds": 3, "keep": keep}
    result = tune(lambda trial: fit(trial, calls), out=tmp_path / "study", **options)
    folds, test = [held for _, _, held in calls[:3]], calls[-1][2]
    assert sorted(row for rows in (*folds, test) for row in rows) == list(range(300))
    assert not any(
        seen & (held | test) for _, seen, held in calls[: 3 * sum(s.stop > s.start for s in result.segments)]
    )
    assert calls[0][0].training_rows == 300 - len(test) - len(folds[0])
    tunestream.load(tmp_path / "study").restore(state=(state := {}))
    assert set(state["seen"]) == set(range(300)) - test or keep == "best"
    assert result.best.test == pytest.approx(errors(state, calls[-1][0].held_out[:]).mean().item())
    whole = tune(budget="1x", **options)
    assert (
        whole.trials[0].curve[-1] == result.trials[0].curve[-1]
        and whole.trials[0].curve != result.trials[0].curve
    )
    assert result.best.value == pytest.approx(result.best.validation)


def test_confirm_repeats_both_on_other_seeds_and_a_concluded_study_calls_nothing(data, tmp_path):
    calls, options = [], {"data": data, "out": tmp_path / "study"}

    def objective(trial):
        calls.append(trial.seed)
        return fit(trial)

    first = tune(objective, **options)
    result = tune(objective, confirm=2, **options)
    assert result.gain == first.gain and [run["seed"] for run in result.confirm.runs] == [1, 2]
    assert result.confirm.gain["low"] > 0 and len({run["best"] for run in result.confirm.runs}) == 2
    calls.clear()
    assert tune(objective, confirm=2, **options).confirm == result.confirm and not calls


def test_other_processes_give_the_same_scores(data):
    copy = types.FunctionType(
        fit.__code__, {"torch": torch}, argdefs=(None,)
    )  # No worker can import this file.
    copy.__globals__["errors"] = types.FunctionType(errors.__code__, {})
    here, there = (tune(copy, data=data, policy="grid", workers=workers) for workers in (1, 2))
    assert (here.best, here.gain) == (there.best, there.gain)


def test_an_objective_that_needs_a_step_keeps_its_search_and_is_told_why_it_has_no_test_score(data, caplog):
    def objective(trial):
        for step in trial.steps():
            value = trial.params["lr"] / (step + 1)
        return value

    with caplog.at_level(logging.WARNING):
        result = tune(objective, data=data)
    assert result.best.test is None and "no steps left" in caplog.text and "UnboundLocalError" in caplog.text


def test_a_study_refuses_other_rows_or_folds(data, tmp_path):
    tune(data=data, out=(out := tmp_path / "study"), budget="1x")
    for options, cause in (({}, "made with `data`"), ({"data": data, "folds": 2}, "folds changed")):
        with pytest.raises(InputError, match=cause):
            tune(out=out, **options)
    with pytest.raises(InputError, match="good has changed"):
        tune(data=table(tmp_path / "good.csv", 301), out=out)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"data": None}, "Give tune.. `data=`"),
        ({"data": None, "test": "test.csv"}, "`test` needs the training rows"),
        ({"folds": 1}, "folds: got 1"),
        ({"confirm": -1}, "confirm: got -1"),
        ({"space": SPACE | {"mixture": [0.1, 0.2]}}, "shares of the sources"),
        ({"objective": lambda trial: fit(trial)[:3]}, r"shape \(3,\)"),
        ({"objective": lambda trial: fit(trial).numpy().sort()}, "returned nothing"),
    ],
)
def test_a_mistake_is_named(data, options, cause):
    with pytest.raises(InputError, match=cause):
        tune(**{"data": data} | options)


@pytest.mark.parametrize("summed", [float, lambda value: [value] * 30])
def test_a_remembered_validation_score_is_not_passed_off_as_the_test_s(data, caplog, summed):
    def objective(trial):
        state = {"best": 9.0}
        for step in trial.steps(state=state):
            state["best"] = trial.held_out[:]["x"].mean().item() + 1 / (1 + step * trial.params["lr"])
        return summed(state["best"])

    result = tune(objective, data=data)
    assert result.best.test is None and not result.gain and "its validation score again" in caplog.text


def test_a_study_refuses_late_rows_that_its_transform_now_gives_otherwise(data, tmp_path):
    def shifted(row):
        return row | {"y": row["y"] + (float((tmp_path / "shift").read_text()) if row["id"] > 99 else 0)}

    options = {"data": {"path": data, "transform": shifted}, "out": tmp_path / "study"}
    (tmp_path / "shift").write_text("0")
    tune(**options)
    (tmp_path / "shift").write_text("0.5")
    with pytest.raises(InputError, match="good gives other rows"):
        tune(**options)
