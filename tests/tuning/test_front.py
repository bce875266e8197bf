import contextlib
import json
import math

import pytest

import tunestream
from tunestream import InputError

SPACE = {"size": {"low": 1.0, "high": 100.0, "log": True}, "waste": {"low": 0.0, "high": 1.0}}
DIRECTION = {"loss": "minimize", "speed": "maximize"}


def objective(trial):
    size, state = trial.params["size"], {"trial": trial.number}
    for step in trial.steps(state=state):
        state["steps"] = step + 1
    return {
        "loss": 1 / trial.stop + size**-0.3 + trial.params["waste"],
        "speed": -math.log(size),
        "note": "kept",
    }


def tune(function=objective, **options):
    return tunestream.tune(
        function, SPACE, **{"steps": 25, "budget": "10x", "direction": DIRECTION} | options
    )


def test_trials_pause_and_the_front_is_the_finished_ones_that_none_dominates():
    result = tune()
    finished = {
        t.number: (t.records["loss"], -t.records["speed"]) for t in result.trials if t.state == "finished"
    }
    assert len(result.trials) > 2 * len(finished) and result.steps_spent <= 250
    front = [
        n
        for n, a in finished.items()
        if not any(b != a and b[0] <= a[0] and b[1] <= a[1] for b in finished.values())
    ]
    assert [entry.trial for entry in result.front] == sorted(front, key=finished.get)
    assert result.front[0].trial == result.best.trial and result.front[0].values["loss"] == result.best.value
    sizes = [entry.params["size"] for entry in result.front]
    assert len(sizes) >= 4 and max(sizes) > 10 * min(sizes)
    assert sum(entry.params["waste"] for entry in result.front) / len(sizes) < 0.2
    assert f"trial {result.front[-1].trial} " in str(result) and result.trials[0].records["note"] == "kept"


@pytest.mark.parametrize("out", [None, "study"])
def test_any_trial_on_the_front_can_be_restored(tmp_path, out):
    result = tune(out=out and tmp_path / out, budget="5x")
    for entry in result.front:
        result.restore(entry.trial, state=(state := {}))
        assert state == {"trial": entry.trial, "steps": 25}
    with pytest.raises(InputError, match="Trial 999 has no checkpoint"):
        result.restore(999, state={})


def test_an_interrupted_study_ends_as_an_unbroken_one_and_its_report_plots_the_front(tmp_path):
    stops = [9, 30]

    def interrupted(trial):
        if stops and trial.number == stops[0] and stops.pop(0):
            raise KeyboardInterrupt
        return objective(trial)

    result = None
    while result is None:
        with contextlib.suppress(KeyboardInterrupt):
            result = tune(interrupted, out=tmp_path)
    assert len(stops) < 2 and result.front == tune().front == tunestream.load(tmp_path).front
    assert json.loads((tmp_path / "result.json").read_text())["front"] == result.front
    page = (tmp_path / "report.html").read_text()
    assert (
        'id="front-0"' in page
        and json.dumps(sorted(e.values["speed"] for e in result.front)).replace(" ", "") in page
    )
    for direction in (
        "minimize",
        {"speed": "maximize", "loss": "minimize"},
        DIRECTION | {"speed": "minimize"},
    ):
        with pytest.raises(InputError, match="objectives changed"):
            tune(out=tmp_path, direction=direction)


def test_the_front_keeps_to_a_requirement():
    result = tune(require={"speed": ">= -2"})
    assert len(result.front) > 1 and all(entry.values["speed"] >= -2 for entry in result.front)


def test_of_two_that_tie_in_the_first_objective_the_best_is_on_the_front():
    result = tune(lambda trial: {"loss": 1, "speed": trial.params["waste"]}, steps=1)
    assert (
        result.front[0].trial == result.best.trial != 0
        and len({e.values["speed"] for e in result.front}) == 1
    )


def test_three_objectives_and_one_that_is_not_finite():
    def three(trial):
        size = trial.params["size"]
        return objective(trial) | {"spare": math.nan if size > 50 else trial.params["waste"]}

    result = tune(three, direction=DIRECTION | {"spare": "maximize"})
    assert all((trial.state == "diverged") == (trial.params["size"] > 50) for trial in result.trials)
    assert len(result.front) == sum(trial.state == "finished" for trial in result.trials) > 4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"direction": DIRECTION | {"cost": "minimize"}}, 'no number as "cost"'),
        ({"direction": {"loss": "minimize", "note": "minimize"}}, 'no number as "note"'),
        ({"function": lambda trial: objective(trial)["loss"]}, "Return a dict"),
        ({"direction": DIRECTION | {"speed": "max"}}, "direction: got 'max'"),
        ({"direction": "minimize"}, "give `direction` a dict"),
        ({"keep": "best"}, "no one pause"),
        ({"policy": "tpe"}, "with several objectives"),
    ],
)
def test_a_mistake_is_named(options, cause):
    with pytest.raises(InputError, match=cause):
        tune(**options)
