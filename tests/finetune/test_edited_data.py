"""Data that is edited during a study, or between two commands, is never trained on silently."""

import os
from pathlib import Path

import pytest
from studies import small_study
from tiny import colour_rows, write_jsonl

import tunestream
from tunestream import InputError
from tunestream.data.reading import fingerprints
from tunestream.data.shards import reader as modes
from tunestream.finetune.objective import FineTuning


@pytest.fixture(params=["prepared", "ranges", "streamed"])
def study(request, model_folder, tmp_path, monkeypatch):
    if request.param != "prepared":  # As for a huge file, whose fingerprint has only its two ends.
        monkeypatch.setattr(modes, "RANGES_BYTES" if request.param == "ranges" else "PREPARED_BYTES", 0)
        monkeypatch.setattr(fingerprints, "_WHOLE_BYTES", 0)
        monkeypatch.setattr(fingerprints, "_PLACES", 2)
        monkeypatch.setattr(fingerprints, "_PLACE_BYTES", 100)
    return small_study(model_folder, tmp_path, budget="2x")


def edit(path):
    """One byte in the middle. The size and the modification time stay. Returns how to undo it."""
    path = Path(path)
    before, stamp = path.read_bytes(), path.stat()
    middle = before.index(b"is", len(before) // 2)
    path.write_bytes(before[:middle] + b"I" + before[middle + 1 :])
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    return lambda: path.write_bytes(before)


def test_an_edit_in_mid_study_stops_it_and_undoing_the_edit_lets_it_go_on(study, monkeypatch):
    train, undo = FineTuning.__call__, []

    def editing(objective, trial):
        value = train(objective, trial)
        undo.append(undo or edit(study["data"]))
        return value

    monkeypatch.setattr(FineTuning, "__call__", editing)
    with pytest.raises(InputError, match="colours has changed since the study began"):
        tunestream.run(study, progress=False)
    assert len(undo) == 1
    undo[0]()
    result = tunestream.run(study, progress=False)
    assert result.verdict and "failed" not in {trial.state for trial in result.trials}


def test_an_edit_between_commands_is_refused(study):
    tunestream.run(study | {"budget": "1x"}, progress=False)
    edit(study["data"])
    with pytest.raises(InputError, match=r"(?s)colours has changed.*start_from="):
        tunestream.run(study, progress=False)


def test_an_edit_of_the_guard_is_refused_in_mid_study(model_folder, tmp_path, monkeypatch):
    guard, train = write_jsonl(tmp_path / "notes.jsonl", colour_rows(9, seed=1)), FineTuning.__call__
    monkeypatch.setattr(FineTuning, "__call__", lambda *given: edit(guard) and train(*given))
    with pytest.raises(InputError, match="notes has changed"):
        tunestream.run(
            small_study(model_folder, tmp_path, guard={"data": str(guard), "tolerance": 1}), progress=False
        )


def test_a_generator_that_gives_other_rows_is_refused(model_folder, tmp_path, monkeypatch):
    (module := tmp_path / "made.py").write_text(
        "import os, tiny\ndef rows():\n    return tiny.colour_rows(int(os.environ['COUNT']))\n"
    )
    study = small_study(model_folder, tmp_path, budget="1x", data={"generator": f"{module}:rows"})
    monkeypatch.setenv("COUNT", "150")
    assert tunestream.run(study, progress=False).best == tunestream.run(study, progress=False).best
    monkeypatch.setenv("COUNT", "151")
    with pytest.raises(tunestream.InputError, match="rows gives other rows than when the study began"):
        tunestream.run(study, progress=False)
