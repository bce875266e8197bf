"""A wider space extends a study. Any other change leads to a new study that starts from it."""

import logging

import pytest
from objectives import SPACE, STEPS, history, interrupt_at, tune, unbroken_value, walk

import tunestream
from tunestream import InputError

NARROW = SPACE | {"x": {"low": 0.7, "high": 1.0, "prior": 0.9}}


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    return tune(out=tmp_path_factory.mktemp("earlier"), seed=5, budget="4x")


def flat(trial):
    return float(trial.number)


def once(space, out, **settings):
    return tunestream.tune(flat, space, **{"steps": 1, "budget": "3x", "out": out} | settings)


@pytest.mark.parametrize("policy", ["auto", "tpe"])
def test_wider_bounds_keep_the_trials_and_are_searched(policy, tmp_path, caplog):
    before = tune(space=NARROW, out=tmp_path, policy=policy)
    after = tune(out=tmp_path, policy=policy, budget="16x")
    assert after.segments[: len(before.segments)] == before.segments
    assert after.default == before.default and after.space["x"]["low"] == 0
    assert after.best.params["x"] < 0.7 and after.best.value == unbroken_value(after.best.params)
    assert f"keeps its {len(before.trials)} trials, and now searches x [0.0 to 1.0] (was [0.7" in caplog.text
    with pytest.raises(InputError, match="leaves out part of what was searched"):
        tune(space=NARROW, out=tmp_path, policy=policy)


def test_a_widened_study_resumes_as_an_unbroken_one(tmp_path):
    for name in "ab":
        tune(space=NARROW, out=tmp_path / name, budget="2x")
    with pytest.raises(KeyboardInterrupt):
        tune(interrupt_at(4), out=tmp_path / "a", budget="5x")
    assert history(tune(out=tmp_path / "a", budget="5x")) == history(tune(out=tmp_path / "b", budget="5x"))


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        ({"a": [1, 2]}, {"a": [0, 1, 2, 4]}),
        ({"a": ["x", None]}, {"a": ["y", None, "x"]}),
        ({"a": [min, max]}, {"a": [sum, min, max]}),
        ({"a": [(1, 2), (3, 4)]}, {"a": [(1, 2), (3, 4), (5, 6)]}),
        ({"a": 0.1}, {"a": {"low": 0.01, "high": 1.0, "log": True}}),
        ({"a": [1, 2]}, {"a": {"low": 0, "high": 9}}),
        ({"a": {"low": 2, "high": 6, "step": 2}}, {"a": {"low": 0, "high": 9}}),
        ({"a": {"low": 0, "high": 10**6}}, {"a": {"low": 0, "high": 10**7}}),
        ({"a": {"mixture": ["p", "q"]}}, {"a": {"mixture": ["p", "q", "r"]}}),
        ({"a": "adam"}, {"a": ["adam", "sgd"], "b": {"low": 0.0, "high": 1.0, "when": {"a": "sgd"}}}),
    ],
)
def test_every_kind_of_parameter_can_grow(narrow, wide, tmp_path, caplog):
    before = once(narrow, tmp_path)
    after = once(wide, tmp_path, budget="8x")
    assert after.segments[: len(before.segments)] == before.segments
    assert len(after.trials) > len(before.trials) and bool(after.default) == bool(before.default)
    for old, new in zip(before.trials, after.trials, strict=False):
        assert new.params["a"] == (old.params["a"] | {"r": 0} if "mixture" in wide["a"] else old.params["a"])
    caplog.clear()
    assert history(once(wide, tmp_path, budget="8x")) == history(after) and not caplog.text


def test_a_widened_study_with_no_budget_left_says_so(tmp_path, caplog):
    once(NARROW, tmp_path)
    once(SPACE, tmp_path)
    assert "may need a larger budget" in caplog.text


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ({"a": [1, 2, 3]}, {"a": [2, 3, 4]}, r"a changed from \[1, 2, 3\] to \[2, 3, 4\], which leaves out"),
        ({"a": 1}, {"a": 2}, "a changed from 1 to 2."),
        ({"a": 1}, {"a": [2, 3]}, "leaves out the value that its trials had"),
        ({"a": {"low": 0.0, "high": 1.0}}, {"a": {"low": 0, "high": 5}}, "in steps of 1"),
        ({"a": [1, 2]}, {"a": [1, 2], "b": {"choices": [1, 2], "prior": 1}}, "b is new, and the value"),
        ({"a": 1}, {"a": {"choices": [1, 2], "prior": 2}}, "The prior of a changed from 1 to 2"),
        ({"a": [1, 2]}, {"a": {"choices": [1, 2, 3], "prior": 3}}, "began with no default"),
        ({"a": [lambda: 1, lambda: 2]}, {"a": [lambda: 0, lambda: 1, lambda: 2]}, "cannot be told apart"),
        ({"a": [1], "b": [1, 2]}, {"a": [1, 2], "b": {"choices": [1, 2], "when": {"a": 2}}}, '"when" of b'),
        ({"a": [1, 2], "b": {"choices": [1], "when": {"a": 2}}}, {"a": [1, 2], "b": [1]}, "b now applies"),
    ],
)
def test_another_change_of_the_space_is_refused_and_stores_nothing(first, second, words, tmp_path):
    before = once(first, tmp_path).to_dict()
    with pytest.raises(InputError, match=words):
        once(second, tmp_path)
    assert tunestream.load(tmp_path).to_dict() == before


@pytest.mark.parametrize("fault", [{"seed": 1}, {"try_first": {"x": 7}}])
def test_a_refused_call_does_not_widen_the_study(fault, tmp_path):
    before = once(NARROW, tmp_path)
    with pytest.raises(InputError):
        once(SPACE, tmp_path, **fault)
    assert tunestream.load(tmp_path).space == before.space


def test_the_refusal_gives_arguments_that_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    winner, out = tune(out="it's mine", budget="2x").best.params, "it's mine"
    for steps, name in ((30, "it's mine-2"), (40, "it's mine-3")):
        with pytest.raises(InputError, match="steps changed") as refusal:
            tune(out=out, steps=steps)
        arguments = str(refusal.value).partition("pass to tune():\n")[2]
        result = eval(f"tune(steps=steps, budget='2x', {arguments})")
        assert result.path.name == name and winner in [trial.params for trial in result.trials]
        winner, out = result.best.params, name
    with pytest.raises(InputError) as refusal:
        tune(out=out, space={"z": [1, 2]})
    assert "start_from" not in str(refusal.value)


@pytest.mark.parametrize("policy", ["auto", "random", "grid", "asha", "tpe"])
def test_start_from_tries_the_winner_and_says_so(policy, earlier, caplog):
    result = tune(start_from=earlier.path, policy=policy, budget="2x")
    assert result.trials[1].params == earlier.best.params
    assert f"trial {earlier.best.trial}, is tried first: x=" in caplog.text


def test_a_winner_outside_the_space_is_tried_at_the_nearest_values(tmp_path, caplog):
    mixture = {"mixture": ["p", "q", "r"], "prior": {"p": 1, "q": 1, "r": 2}}
    once({"a": 0.5, "b": 16, "c": "x", "d": 1, "m": mixture}, tmp_path)
    space = {"a": {"low": 0.6, "high": 1.0}, "b": [2, 8], "c": {"choices": ["y", "z"], "prior": "z"}, "d": 2}
    result = once(space | {"m": {"mixture": ["p", "q"]}}, None, start_from=tmp_path)
    assert result.trials[0].params == {"a": 0.6, "b": 8, "c": "z", "d": 2, "m": {"p": 0.5, "q": 0.5}}
    assert "at the nearest values: a=0.6 b=8 c=z" in caplog.text


def test_an_unfinished_study_gives_its_leading_trial(tmp_path, caplog):
    with pytest.raises(KeyboardInterrupt):
        tune(interrupt_at(2), out=tmp_path)
    with caplog.at_level(logging.INFO):
        tunestream.tune(walk, SPACE, steps=STEPS, budget="2x", start_from=tmp_path)
    [record] = caplog.records
    assert record.levelname == "INFO" and "leading trial" in record.message


def test_a_winner_that_the_budget_did_not_reach_is_owned_up_to(earlier, caplog):
    tune(start_from=earlier.path, budget="2x")
    assert "the budget ended before" not in caplog.text
    tune(start_from=earlier.path, budget="1x")
    assert "the budget ended before the earlier winner was tried" in caplog.text
