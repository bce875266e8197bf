"""Which way a source is read, and that in each its shards hold every row once."""

import gzip
import json

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from readers import bad_rows, jsonl, numbered, reader_of, rows_by_shard, rows_in, save

from tunestream.data.reading.files import LocalFile
from tunestream.data.shards import reader as modes
from tunestream.data.shards import saved
from tunestream.data.shards.windows import spread
from tunestream.errors import InputError

ROWS = numbered(5000)


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(modes, "RANGES_BYTES", 0)
    monkeypatch.setattr(modes, "PREPARED_BYTES", 0)
    monkeypatch.setattr(modes, "FILE_WINDOWS", (1, 2))


def written(folder, name):
    path = folder / name
    if name.endswith("parquet"):
        pq.write_table(pa.Table.from_pylist(ROWS), path, row_group_size=200)
    elif name.startswith("folder"):
        for number in range(files := int(name.split()[1])):
            save(
                path / f"{number:02}.jsonl",
                jsonl(ROWS[number * 5000 // files : (number + 1) * 5000 // files]),
            )
    else:
        texts = {
            "csv": pd.DataFrame(ROWS).to_csv(index=False),
            "json": json.dumps(ROWS),
            "jsonl": jsonl(ROWS),
        }
        save(path, gzip.compress(jsonl(ROWS)) if name.endswith("gz") else texts[name.split(".")[1]])
    return path


LARGE = {"a.jsonl": "ranges", "folder 3": "ranges", "folder 40": "streamed"}
LARGE |= dict.fromkeys(["a.jsonl.gz", "a.csv", "a.json", "a.parquet"], "streamed")


@pytest.mark.parametrize("name", LARGE)
def test_a_small_source_is_prepared(tmp_path, name):
    reader = reader_of(written(tmp_path, name))
    assert reader.mode == "prepared" and rows_in(reader) == rows_by_shard(reader) == ROWS


@pytest.mark.parametrize("name", LARGE)
def test_a_large_source_has_the_same_rows_in_another_mode(tmp_path, all_are_large, name):
    reader = reader_of(written(tmp_path, name))
    assert reader.mode == LARGE[name] and rows_in(reader) == rows_by_shard(reader) == ROWS
    assert reader.origin.size == pytest.approx(len(jsonl(ROWS)), rel=0.6)


@given(st.integers(1, 5000), st.integers(1, 70))
def test_shards_hold_each_item_once_and_one_of_each_stretch(count, shards):
    found = [spread(count, shards, number).tolist() for number in range(shards)]
    assert sorted(item for items in found for item in items) == list(range(count))
    assert all([item // shards for item in items] == list(range(len(items))) for items in found)


def test_a_file_that_repeats_with_the_number_of_shards_is_still_mixed():
    assert len({item % 8 for item in spread(800, 8, 0).tolist()}) == 8


@pytest.mark.parametrize("name", ["folder 40", "a.parquet"])
def test_a_stream_starts_from_many_files_or_row_groups(tmp_path, all_are_large, name):
    reader = reader_of(written(tmp_path, name))
    first = [row for _, row in reader.rows(reader.windows.shard(0, 0).records())]
    assert len({ROWS.index(row) // 1000 for row in first[::20]}) >= 3


def test_a_shard_of_large_json_lines_reads_a_sliver_of_the_file(tmp_path, monkeypatch):
    lengths, plain = [], LocalFile.read
    reader = reader_of(path := save(tmp_path / "a.jsonl", jsonl(ROWS) * 100), mode="ranges")
    monkeypatch.setattr(LocalFile, "read", lambda *given: lengths.append(len(data := plain(*given))) or data)
    assert len(reader.windows.shard(0, 99).records()) > 900 and sum(lengths) < path.stat().st_size / 50
    path.unlink()


def test_datasets_has_one_shard_for_a_text_file(tmp_path):
    rows = datasets.IterableDataset.from_text(str(written(tmp_path, "a.jsonl")), cache_dir=str(tmp_path))
    assert rows.reshard().num_shards == 1


@pytest.mark.parametrize("mode", ["ranges", "streamed"])
def test_faults_are_named_in_every_mode(tmp_path, mode):
    path = save(tmp_path / "a.jsonl", jsonl(ROWS) + b"oops\n" + jsonl(ROWS))
    assert list(bad_rows(path, mode=mode)) == ["a.jsonl:5001"]
    with pytest.raises(InputError, match=r"a\.jsonl is cut short"):
        rows_in(reader_of(save(path, jsonl(ROWS)[:-9]), mode=mode))


def test_a_slow_first_pass_shows_its_progress_and_is_made_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(saved, "_SLOW_PASS_BYTES", 1000)
    path = written(tmp_path, "a.csv")
    assert rows_in(reader_of(path)) == ROWS and "a.csv: 100%" in capsys.readouterr().err
    assert rows_in(reader_of(path)) == ROWS and not capsys.readouterr().err
