"""A damaged study.db is refused and left as it is. A busy or a killed one is not taken for damaged."""

import math
import shutil
import sqlite3
from contextlib import closing

import pytest
from objectives import history, tune, walk

import tunestream
from tunestream import InputError
from tunestream.cli import main


def recording(trial):
    trial.record(odd=math.nan, long="x" * 6000 * (trial.number == 0))
    return walk(trial)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return tune(recording, out=tmp_path_factory.mktemp("whole"), budget="4x")


@pytest.fixture
def folder(whole, tmp_path):
    return shutil.copytree(whole.path, tmp_path / "study")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_cut_anywhere_is_refused(folder):
    data = (folder / "study.db").read_bytes()
    for size in (0, 1, 99, *range(100, len(data), 997), *range(4096, len(data), 4096), len(data) - 1):
        (folder / "study.db").write_bytes(data[:size])
        with pytest.raises(InputError, match=r"study\.db is damaged"):
            tunestream.load(folder)


def test_a_lost_block_is_refused_unless_it_held_nothing(whole, folder):
    data, refused = (folder / "study.db").read_bytes(), 0
    for start in range(0, len(data), 512):
        (folder / "study.db").write_bytes(data[:start] + bytes(512) + data[start + 512 :])
        try:
            assert tunestream.load(folder).to_dict() == whole.to_dict()
        except InputError as error:
            refused += "is damaged" in str(error)
    assert refused > 20


@pytest.mark.parametrize(("end", "cause"), [(-1000, "cut off after"), (0, "it is empty")])
def test_reading_and_writing_give_the_cause_and_change_nothing(folder, end, cause, capsys):
    (folder / "study.db").write_bytes((folder / "study.db").read_bytes()[:end])
    before = contents(folder)
    for settings in ({"out": folder, "budget": "9x"}, {"start_from": folder}):
        with pytest.raises(InputError, match=rf"(?s){cause}.*Restore it.*still in result\.json and report"):
            tune(**settings)
    for command in ("status", "report"):
        assert main([command, str(folder)]) == 2 and cause in capsys.readouterr().err
    assert contents(folder) == before


def test_a_write_that_was_killed_half_way_is_undone(whole, folder, tmp_path):
    with closing(sqlite3.connect(folder / "study.db", isolation_level=None)) as writer:
        writer.executescript(
            "PRAGMA cache_size = 1; BEGIN; DELETE FROM segments;INSERT INTO facts VALUES ('a', zeroblob(1e5))"
        )
        killed = shutil.copytree(folder, tmp_path / "killed")
    assert (killed / "study.db-journal").exists()
    (killed / "study.db").write_bytes((killed / "study.db").read_bytes()[:-1000])
    assert history(tunestream.load(killed)) == history(whole)


@pytest.mark.parametrize(
    "writing", ["BEGIN; DELETE FROM segments;", "PRAGMA journal_mode = WAL;"], ids=["journal", "log"]
)
def test_a_store_that_is_being_written_is_read(whole, folder, writing):
    with closing(sqlite3.connect(folder / "study.db", isolation_level=None)) as writer:
        writer.executescript(f"{writing} INSERT INTO facts VALUES ('a', json_quote(hex(zeroblob(1e4))))")
        assert history(tunestream.load(folder)) == history(whole)
