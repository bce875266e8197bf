import json
import os
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from objectives import SPACE, history, interrupt_at, tune

import tunestream
from tunestream import InputError
from tunestream.store import checkpoint, randomness
from tunestream.store.folder import StudyFolder
from tunestream.store.records import Conclusion, Gain, ModelScores


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def run_sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(statement)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda out: (out / "notes.txt").write_text("mine"), r"other files \(notes.txt\)"),
        (lambda out: (out / "result.json").write_text("{}"), "other files"),
        (lambda out: (out / "checkpoints").mkdir(), "other files"),
        (lambda out: (out / "study.db").write_text("not a database, but long enough"), "is no study"),
        (lambda out: run_sql(out / "study.db", "CREATE TABLE studies (id)"), "another program's database"),
    ],
)
def test_a_folder_with_other_files_is_left_as_it_is(make, words, tmp_path):
    make(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=words):
        tune(out=tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("out", ["file", "file/study"])
def test_a_file_is_no_folder(out, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="is a file"):
        StudyFolder.check(tmp_path / out)


def test_a_study_killed_as_it_made_its_database_starts_again(tmp_path):
    (tmp_path / "study.db").touch()
    assert tunestream.load(tmp_path).to_dict()["trials"] == []
    assert history(tune(out=tmp_path)) == history(tune())


def test_a_folder_in_use_is_refused_in_the_same_process_too(tmp_path):
    with StudyFolder(tmp_path), pytest.raises(InputError, match="in use by process"):
        StudyFolder.check(tmp_path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            {"space": SPACE | {"x": SPACE["x"] | {"low": 0.1}}},
            r"x changed from \[0.0 to 1.0\] to \[0.1 to 1.0\]",
        ),
        ({"space": {"x": SPACE["x"]}}, "y is no longer in the space"),
        ({"steps": 30, "seed": 4}, "steps changed from 20 to 30.\n  seed changed from 0 to 4."),
        ({"direction": "maximize"}, 'direction changed from "minimize" to "maximize"'),
    ],
)
def test_a_changed_study_is_refused_with_what_differs(change, words, tmp_path):
    first, before = tune(out=tmp_path), (tmp_path / "result.json").read_bytes()
    with pytest.raises(InputError, match=words):
        tune(out=tmp_path, **change)
    assert (tmp_path / "result.json").read_bytes() == before
    assert history(tunestream.load(tmp_path)) == history(first)


def test_a_moved_study_goes_on(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        tune(interrupt_at(8), out=tmp_path / "here")
    there = (tmp_path / "here").rename(tmp_path / "what? #1 100%")
    assert history(tune(out=there)) == history(tune())


@pytest.mark.parametrize(
    "upgrade",
    [
        lambda out: run_sql(out / "study.db", "PRAGMA user_version = 3"),
        lambda out: (out / "result.json").write_text(json.dumps({"format": 3})),
    ],
)
def test_a_newer_format_is_refused(upgrade, tmp_path):
    tune(out=tmp_path)
    upgrade(tmp_path)
    for opening in (tunestream.load, lambda out: tune(out=out)):
        with pytest.raises(InputError, match="format 3, from a newer tunestream"):
            opening(tmp_path)


def test_a_conclusion_lasts_until_the_study_goes_on(tmp_path):
    tune(out=tmp_path)
    with StudyFolder(tmp_path) as folder:
        folder.facts.conclusion = Conclusion(gain=Gain(1.0, None, None), best=ModelScores(test=2.0))
    same, extended = tune(out=tmp_path), tune(out=tmp_path, budget="12x")
    assert (same.gain.value, same.best.test, same.best.validation) == (1.0, 2.0, same.best.value)
    assert (extended.gain, extended.best.test) == (None, None)


def test_stray_checkpoints_are_swept_and_other_files_are_not(tmp_path):
    tune(out=tmp_path)
    for name in ("0a1b.part", "trial-99-00ff.pickle", "mine.txt"):
        (tmp_path / "checkpoints" / name).touch()
    before = set(contents(tmp_path))
    tune(out=tmp_path)
    assert {path.name for path in before - set(contents(tmp_path))} == {"0a1b.part", "trial-99-00ff.pickle"}


def test_a_study_of_pickles_is_not_opened_as_a_plain_one(tmp_path):
    tune(out=tmp_path)
    with pytest.raises(InputError, match=r"made by tune\(\)"):
        StudyFolder(tmp_path, plain=True)


def test_a_plain_checkpoint_is_safetensors_and_keeps_every_type(tmp_path):
    import torch
    from safetensors import safe_open

    tied = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3)
    tensors = {"a": tied, "b": tied, "t": tied.T, "step": torch.tensor(3.0), "empty": torch.zeros(0)}
    data = {0: (1, [2.5, None]), "tensor": {"dict": "é"}, "big": 2**80, "inf": float("inf")}
    state = {"tensors": tensors, "data": data, "array": np.arange(3, dtype=np.uint32)}
    saved = checkpoint.save({"state": state}, randomness.capture(), 1, plain=True, folder=tmp_path)
    with safe_open(saved.content, "pt") as file:
        assert "structure" in set(file.keys())
    restored = {}
    randomness.restore(checkpoint.load(saved, {"state": restored}, plain=True))
    torch.testing.assert_close(restored["tensors"], tensors)
    assert restored["data"] == data and restored["array"].dtype == np.uint32
    with pytest.raises(TypeError, match="no object"):
        checkpoint.save({"state": [object()]}, None, 1, plain=True, folder=tmp_path)
    assert list(tmp_path.iterdir()) == [saved.content]


class Planted:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_in_place_of_a_plain_checkpoint_is_never_run(tmp_path):
    from safetensors import SafetensorError

    planted = checkpoint.save({"state": [Planted(tmp_path / "ran")]}, None, 1, plain=False, folder=tmp_path)
    with pytest.raises(SafetensorError):
        checkpoint.load(planted, {"state": []}, plain=True)
    assert not (tmp_path / "ran").exists()
    checkpoint.load(planted, {"state": []}, plain=False)
    assert (tmp_path / "ran").exists()
