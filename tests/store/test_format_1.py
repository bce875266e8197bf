"""Studies stored by release 0.1.0, which every later release must open and extend."""

import json
import shutil
from pathlib import Path

import pytest
from objectives import STEPS, tune, unbroken_value, walk

import tunestream
from tunestream.cli import main
from tunestream.store.folder import StudyFolder
from tunestream.workers.execution import execute
from tunestream.workers.messages import Job


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "copy")


@pytest.mark.parametrize("study", ["tune", "run/study"])
def test_a_stored_study_reads_as_it_was_written(stored, study):
    written = json.loads((stored / study / "result.json").read_text())
    assert written["format"] == 1
    assert tunestream.load(stored / study).to_dict().items() >= written.items()


def test_an_interrupted_study_of_tune_goes_on_from_its_checkpoints(stored, caplog):
    before = tunestream.load(stored / "tune")
    paused = next(trial for trial in before.trials if trial.state == "paused" and trial.curve)
    with StudyFolder(stored / "tune") as folder:
        job = Job(paused.number, paused.params, 0, STEPS, STEPS, folder.checkpoints.get(paused.number))
        assert job.checkpoint and execute(walk, job, print).value == unbroken_value(paused.params)
    result = tune(budget="6x", out=stored / "tune")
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
