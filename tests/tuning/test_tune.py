import math
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict

import numpy as np
import pytest
from objectives import SPACE, STEPS, history, interrupt_at, tune, unbroken_value, walk

import tunestream
from tunestream import InputError
from tunestream.config.units import Budget
from tunestream.search.ranking import Ranking
from tunestream.search.space import Space
from tunestream.store import checkpoint_store
from tunestream.store.folder import StudyFolder
from tunestream.tuning.driver import drive
from tunestream.tuning.settings import Settings


@pytest.mark.parametrize(("steps", "runs"), [(1, 7), (2, 3), (20, 1), (20, 2.5), (37, 10)])
def test_the_budget_is_kept_and_the_best_was_trained_to_the_end(steps, runs):
    done, calls = defaultdict(list), Counter()

    def objective(trial):
        assert os.getpid() == caller
        calls[trial.number] += 1
        return walk(trial, lambda trial, step: done[trial.number].append(step))

    caller = os.getpid()
    result = tune(objective, steps=steps, budget=f"{runs}x")
    assert sum(map(len, done.values())) == result.steps_spent <= runs * steps
    assert done[result.best.trial] == list(range(steps))
    assert max(calls.values()) <= 8
    assert result.best.value == unbroken_value(result.best.params, steps=steps)
    assert result.best.value == min(t.value for t in result.trials if t.state == "finished")


def test_the_priors_are_trial_0_and_without_them_there_is_no_default():
    result = tune()
    assert (result.default.trial, result.default.params) == (0, {"x": 0.9, "y": 0.5})
    assert result.best.value <= result.default.value == unbroken_value(result.default.params)
    assert tune(space=SPACE | {"z": [1, 2]}).default is None


def test_maximising_the_negative_is_the_same_study():
    low, high = tune(), tune(lambda trial: -walk(trial), direction="maximize")
    assert (high.best.params, high.best.value) == (low.best.params, -low.best.value)


def test_the_seed_decides_the_study():
    assert history(tune(seed=1)) == history(tune(seed=1)) != history(tune(seed=2))


def test_every_call_begins_with_the_same_random_state():
    import torch

    seen = set()

    def objective(trial):
        seen.add((trial.seed, random.random(), np.random.random(), torch.rand(1).item()))
        return walk(trial)

    tune(objective, seed=5)
    torch.manual_seed(5)
    assert seen == {(5, random.Random(5).random(), np.random.RandomState(5).random(), torch.rand(1).item())}


def test_the_callers_random_state_is_left_alone():
    random.seed(123)
    tune()
    assert random.random() == random.Random(123).random()


def test_torch_is_imported_only_by_the_user_and_is_seeded_even_then():
    script = """
import sys, tunestream
tunestream.tune(lambda trial: len(list(trial.steps())), {"x": [1, 2]}, steps=4, budget="2x")
assert "torch" not in sys.modules
def objective(trial):
    import torch
    return torch.rand(1).item()
result = tunestream.tune(objective, {"x": [1, 2]}, steps=1, budget="2x")
assert result.trials[0].value == result.trials[1].value
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("memory", [checkpoint_store.MEMORY_LIMIT, 0])
def test_without_a_folder_nothing_is_left_on_disk(tmp_path, monkeypatch, memory):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(checkpoint_store, "MEMORY_LIMIT", memory)
    result, state = tune(), {}
    assert not list(tmp_path.iterdir())
    result.restore(state=state)
    assert state["steps"] == list(range(STEPS))


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("when", ["before", "inside", "after"])
def test_nan_or_infinity_at_any_point_means_diverged(value, when):
    def objective(trial):
        if trial.params["x"] < 0.7:
            return walk(trial)
        if when == "inside":
            next(trial.steps())
        if when == "after":
            list(trial.steps())
        return value

    result = tune(objective)
    assert {t.state for t in result.trials if t.params["x"] >= 0.7} == {"diverged"}
    assert result.best.params["x"] < 0.7
    assert result.default.value is None
    assert str(value) in result.trials[0].cause


def test_a_study_in_which_everything_diverges_ends_with_no_best(caplog):
    result = tune(lambda trial: math.nan, steps=1000, budget="2x")
    assert result.best is None
    assert len(result.trials) <= 100
    assert "No trial finished" in caplog.text


@pytest.mark.parametrize("error", [ZeroDivisionError, MemoryError])
def test_an_exception_fails_its_trial_alone_and_is_stored(error, tmp_path, caplog):
    def objective(trial):
        if trial.number in (1, 2):
            raise error("no luck \udcff")
        return walk(trial)

    tune(objective, out=tmp_path)
    result = tunestream.load(tmp_path)
    assert [t.number for t in result.trials if t.state == "failed"] == [1, 2]
    assert "Traceback" in result.trials[1].cause and f"{error.__name__}: no luck" in result.trials[1].cause
    assert result.best is not None
    assert sum("failed" in record.message for record in caplog.records) == 1
    assert "no luck \\udcff" in caplog.text


def test_records_are_stored_beside_the_value():
    import torch

    def objective(trial):
        trial.record(self="me", accuracy=np.float32(0.5), tokens=10)
        trial.record(losses=torch.tensor([1.0, 2.0], requires_grad=True))
        return torch.tensor(walk(trial), requires_grad=True)

    result = tune(objective)
    assert result.trials[0].records == {"self": "me", "accuracy": 0.5, "tokens": 10, "losses": [1.0, 2.0]}
    assert result.tokens == 10 * len(result.segments)


def test_choices_may_be_any_objects_and_the_objective_may_change_its_params(tmp_path):
    def objective(trial):
        trial.params["sizes"].append(0)
        return trial.params.pop("function")(0.5)

    space = {"function": [math.sin, math.cos], "sizes": {"choices": [[1], [1, 2]]}}
    for _ in range(2):
        result = tune(objective, space, steps=1, out=tmp_path)
        assert result.best.params["function"] is math.sin
        assert sorted(t.params["sizes"] for t in result.trials) == [[1], [1], [1, 2], [1, 2]]


def test_a_study_interrupted_at_any_call_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setattr("tunestream.report.html.write_report", lambda result: None)  # Most of the time.
    whole = tune(budget="4x")
    for call in range(1, len(whole.segments) + 1):
        with pytest.raises(KeyboardInterrupt):
            tune(interrupt_at(call), budget="4x", out=tmp_path / str(call))
        assert len(tunestream.load(tmp_path / str(call)).segments) == call - 1
        assert history(tune(budget="4x", out=tmp_path / str(call))) == history(whole)


def test_a_finished_study_runs_nothing_again_and_a_larger_budget_extends_it(tmp_path):
    first = tune(out=tmp_path)
    for budget in ("6x", "2x"):
        assert history(tune(interrupt_at(1), out=tmp_path, budget=budget)) == history(first)
    second = tune(out=tmp_path, budget="12x")
    assert second.segments[: len(first.segments)] == first.segments
    assert 6 * STEPS < second.steps_spent <= 12 * STEPS
    assert second.best.value <= first.best.value and second.seconds > first.seconds


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"steps": 0}, "steps: got 0"),
        ({"steps": 2.5}, "whole number"),
        ({"budget": "0.5x"}, "too small for one full run"),
        ({"budget": "5M tokens"}, "cannot know the tokens"),
        ({"budget": 10}, '"10x"'),
        ({"direction": "maximise"}, 'Did you mean "maximize"'),
        ({"workers": 0}, "workers: got 0"),
        ({"checkpoint_limit": "lots"}, "is no size"),
        ({"try_first": [{"z": 1}]}, 'try: There is no parameter "z"'),
        ({"try_first": [{"x": 7}]}, "try: x: 7"),
        ({"start_from": "no/such/folder"}, "start_from: no/such/folder does not exist"),
        ({"objective": 3}, "Pass a function"),
        ({"ray": "local", "files": ["/etc/hosts"]}, "relative"),
    ],
)
def test_bad_settings_are_refused_and_leave_no_folder(settings, words, tmp_path):
    with pytest.raises(InputError, match=words):
        tune(**{"out": tmp_path / "runs" / "a"} | settings)
    assert not list(tmp_path.iterdir())


def test_configurations_to_try_run_first_and_take_priors_for_the_rest():
    result = tune(try_first=[{"x": 0.3, "y": 0.6}, {"x": 0.1}])
    assert [t.params for t in result.trials[1:3]] == [{"x": 0.3, "y": 0.6}, {"x": 0.1, "y": 0.5}]
    assert result.best.trial == 1


@pytest.mark.parametrize("policy", ["random", "grid", "asha", "sampler"])
def test_every_policy_is_reached_from_tune(policy):
    if policy == "sampler":
        import optuna

        policy = optuna.samplers.RandomSampler(seed=0)
    result = tune(policy=policy)
    assert result.best.value == unbroken_value(result.best.params)
    assert history(result) != history(tune())


def test_an_earlier_study_is_rescaled_and_copied(tmp_path):
    earlier = tune(lambda trial: -walk(trial), direction="maximize", budget="10x", out=tmp_path / "a")
    space = {"x": {"low": 0.0, "high": 0.5}, "y": SPACE["y"], "z": {"choices": [1, 2], "prior": 2}}
    settings = {"space": space, "steps": 2 * STEPS, "start_from": tmp_path / "a", "out": tmp_path / "b"}
    first = tune(**settings)
    with StudyFolder(tmp_path / "b") as folder:
        assert folder.facts.earlier == [
            [t.params | {"z": 2}, t.state, [[2 * step, -value] for step, value in t.curve]]
            for t in earlier.trials
            if t.params["x"] <= 0.5
        ]
    (tmp_path / "a").rename(tmp_path / "gone")
    assert history(tune(**settings)) == history(first)
    assert history(first) != history(tune(space=space, steps=2 * STEPS))


def drive_walk(objective=walk, observers=(), **settings):
    with StudyFolder(None) as folder:
        settings = Settings(steps=STEPS, budget=Budget(6, "runs"), **settings)
        drive(objective, Space.parse(SPACE), folder, settings, observers)
        return folder.result()


def test_the_best_is_the_best_trial_that_the_guard_admits():
    def objective(trial):
        trial.record(minus_x=-trial.params["x"])
        return walk(trial)

    assert drive_walk(objective).best.params["x"] < 0.6
    assert drive_walk(objective, ranking=Ranking(limits={"minus_x": -0.6})).best.params["x"] >= 0.6
    assert drive_walk(objective, ranking=Ranking(limits={"never_recorded": 0})).best is None


def test_an_optuna_sampler_is_told_true_values_with_the_guard_as_a_constraint():
    import optuna

    told = {}

    class Watching(optuna.samplers.RandomSampler):
        def after_trial(self, study, trial, state, values):
            told[trial.params["x"]] = values[0], trial.constraints["x"]

    def objective(trial):
        trial.record(x=trial.params["x"])
        return walk(trial)

    result = drive_walk(objective, policy=Watching(seed=0), ranking=Ranking(limits={"x": 0.7}))
    expected = {t.params["x"]: (t.value, t.params["x"] - 0.7) for t in result.trials[:-1]}
    assert told == expected and {excess > 0 for _, excess in told.values()} == {True, False}


def test_observers_hear_of_each_segment_once_and_cannot_fail_the_study(caplog):
    class Watcher(list):
        update = list.append

        def close(self):
            self.closed = True

    class Broken:
        def update(self, progress):
            raise OSError("no server")

        close = update

    watcher = Watcher()
    result = drive_walk(observers=[Broken(), watcher])
    assert [progress.last for progress in watcher if progress.last] == result.segments
    assert watcher[-1].leaders[0].value == result.best.value and watcher.closed
    assert watcher[0].used == 0 and watcher[-1].used == result.steps_spent / (6 * STEPS)
    assert "no server" in caplog.text
