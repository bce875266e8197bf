"""Studies stored by release 0.1.0, which every later release must open and extend."""

import json
import shutil
from pathlib import Path

import pytest
from objectives import STEPS, tune, unbroken_value, walk
from released.comparing import missing

import tunestream
from tunestream.cli import main


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "copy")


@pytest.mark.parametrize("study", ["tune", "run/study"])
def test_a_stored_study_reads_as_it_was_written(stored, study):
    written = json.loads((stored / study / "result.json").read_text())
    assert written["format"] == 1
    assert missing(written, tunestream.load(stored / study).to_dict()) == []


def test_an_interrupted_study_of_tune_goes_on_from_its_checkpoints(stored, caplog):
    before = tunestream.load(stored / "tune")
    paused = next(trial for trial in before.trials if trial.state == "paused" and trial.curve)
    starts = []

    def objective(trial):
        starts.append((trial.number, trial.start))
        return walk(trial)

    result = tune(objective, budget="6x", out=stored / "tune")
    assert next(start for number, start in starts if number == paused.number) == paused.step > 0
    assert result.trials[paused.number].curve[-1] == (STEPS, unbroken_value(paused.params))
    assert result.segments[: len(before.segments)] == before.segments
    assert result.steps_spent > 3 * STEPS and result.best.value == unbroken_value(result.best.params)
    assert "damaged" not in caplog.text


def test_a_finished_study_of_run_is_extended(stored, capsys):
    out = stored / "run" / "study"
    before = tunestream.load(out)
    assert main(["run", str(stored / "run" / "study.yaml"), "--budget", "4x"]) == 0
    result = tunestream.load(out)
    assert result.segments[: len(before.segments)] == before.segments
    assert result.tokens > before.tokens and result.best.validation <= before.best.validation
    assert result.default.test == pytest.approx(before.default.test, rel=1e-4)
    assert "failed" not in {trial.state for trial in result.trials}
    assert "damaged" not in capsys.readouterr().err and (out / "best" / "study.yaml").exists()


def test_a_finished_study_of_run_trains_nothing_under_the_same_budget(stored):
    """Its best/ was not kept, so the verdict is drawn again, from the stored checkpoints."""
    before = tunestream.load(stored / "run" / "study")
    result = tunestream.run(stored / "run" / "study.yaml", progress=False)
    assert result.segments == before.segments
    assert (result.outcome, result.best.trial) == (before.outcome, before.best.trial)
    assert result.best.test == pytest.approx(before.best.test, rel=1e-5)
    assert result.gain.value == pytest.approx(before.gain.value, rel=1e-2)
