"""A script is edited, and run again on its study's folder."""

import runpy
import sqlite3
import sys
from contextlib import closing

import pytest

import tunestream
from tunestream import InputError, TunestreamError

SCRIPT = """
import tunestream
import model

SETTINGS = {"target": 0.2}
calls = []

def objective(trial):
    calls.append((trial.number, trial.start))
    for step in trial.steps():
        pass
    bonus = 0.001 if trial.params["kind"] == "c" else 0
    return model.Model().loss(trial.params["x"] - SETTINGS["target"]) + 1 / trial.stop - bonus

space = {"x": {"low": 0.0, "high": 1.0}, "kind": ["a", "b", "c"]}
result = tunestream.tune(objective, space, steps=20, budget="4x", out="study")
"""
MODEL = """
class Model:
    def loss(self, error):
        return abs(error)
"""
LONGER = {'"4x"': '"6x"'}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def edited(edits=()):
        for name, text in (("script.py", SCRIPT), ("model.py", MODEL)):
            for old, new in dict(edits).items():
                text = text.replace(old, new)
            (tmp_path / name).write_text(text)
        try:
            return runpy.run_path("script.py", run_name="__main__")
        finally:
            del sys.modules["model"]

    return edited


@pytest.mark.parametrize(
    "edit",
    [{"1 / trial.stop": "2 / trial.stop"}, {"abs(error)": "error**2"}, {"0.2}": "0.8}"}, {"0.001": "0.002"}],
    ids=["the objective", "an imported class", "a setting", "one choice"],
)
def test_an_edit_that_changes_scores_is_refused_and_the_study_is_kept(run, edit):
    before = run()["result"]
    for _ in range(2):
        with pytest.raises(InputError, match=r"(?s)objective changed: trial \d+ scored.*start_from='study'"):
            run(edit | LONGER)
    again = run()
    assert again["result"].best == before.best and not again["calls"]


def test_a_finished_study_says_whose_result_it_gives(run, caplog):
    before = run()["result"]
    after = run({"abs(error)": "error**2"})
    assert after["result"].best == before.best and not after["calls"]
    assert "result of its earlier version" in caplog.text


def test_a_study_without_a_hash_goes_on(run):
    run()
    with closing(sqlite3.connect("study/study.db")) as database, database:
        assert database.execute("DELETE FROM facts WHERE key = 'objective_code'").rowcount == 1
    assert run(LONGER)["result"].steps_spent > 100
    with pytest.raises(InputError, match="objective changed"):
        run({'"4x"': '"8x"', "abs(error)": "error**2"})


def test_a_new_budget_or_comment_repeats_nothing(run):
    before = run()["result"]
    after = run(LONGER | {"calls = []": "# The trials.\ncalls = []"})
    assert not set(after["calls"]) & {(done.trial, done.start) for done in before.segments}
    assert after["result"].steps_spent > 100


@pytest.mark.parametrize("keep", ["last", "best"])
def test_a_mended_crash_resumes_and_is_checked_once(run, keep):
    keeping = {"steps=20": f"steps=20, keep={keep!r}"}
    with pytest.raises(TunestreamError, match="worked before"):
        run(keeping | {"        pass": "        assert len(calls) < 6"})
    mended = run(keeping)["result"]
    assert mended.best == run(keeping | {'out="study"': "out=None"})["result"].best
    assert not run(keeping)["calls"]


def test_noise_is_told_from_a_change(run):
    def noisy(offset):
        noise = f"{offset} + 0.01 * (len(calls) * 0.618 % 1)"
        return {"- bonus": f"+ {noise}"}

    run(noisy(0))
    assert run(noisy(0) | LONGER | {"        pass": "        str(step)"})["result"].steps_spent > 100
    with pytest.raises(InputError, match="objective changed"):
        run(noisy(1) | {'"4x"': '"8x"'})


def test_an_edit_that_raises_shows_its_error(run):
    run()
    with pytest.raises(TunestreamError, match=r"(?s)worked before.*NameError"):
        run(LONGER | {"abs(error)": "abs(eror)"})
    assert not any(trial.state == "failed" for trial in tunestream.load("study").trials)
