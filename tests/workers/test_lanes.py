"""Trials that take turns on one worker."""

import os
import time

import pytest

from tunestream.config.units import Budget
from tunestream.search.space import Space
from tunestream.store.folder import StudyFolder
from tunestream.tuning.driver import drive
from tunestream.tuning.settings import Settings
from tunestream.workers.turns import give_way

SPACE = Space.parse({"x": {"low": 0.0, "high": 1.0}})


def in_turns(each_step, out, budget, **settings):
    def objective(trial):
        for step in trial.steps():
            each_step(trial, step)
            give_way()
        return trial.params["x"]

    with StudyFolder(out) as folder:
        drive(objective, SPACE, folder, Settings(4, budget, policy="random", trials_per_pass=4, **settings))
        return folder.result()


@pytest.mark.parametrize("fault", [lambda: os._exit(3), lambda: time.sleep(600)], ids=["death", "hang"])
def test_only_the_trial_that_stops_a_shared_worker_fails(fault, tmp_path):
    def each_step(trial, step):
        time.sleep(0.02)
        if (trial.params["x"], step) == (0.5, 2):
            fault()

    result = in_turns(each_step, tmp_path, Budget(7, "runs"), timeout=2, first=[{"x": 0.1}, {"x": 0.5}])
    assert [trial.state for trial in result.trials] == ["finished", "failed", *["finished"] * 5]


def test_a_time_budget_starts_no_more_runs_than_one_worker_can_finish(tmp_path):
    """Four runs side by side take 12 s, as they do in turn."""
    result = in_turns(lambda *_: time.sleep(0.75), tmp_path, Budget(7, "seconds"), step_seconds=0.75)
    assert 1 <= len(result.trials) <= 2 and result.best
