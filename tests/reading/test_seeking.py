"""Any block of a large file is cheap, and the blocks tile it."""

import csv
import gzip
import io
import json
import random
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from readers import jsonl, numbered, read, reader_of, rows_in, save

from tunestream.data.reading import parquet, pieces, shards
from tunestream.data.reading.files import LocalFile
from tunestream.errors import InputError


@pytest.fixture
def reads(monkeypatch):
    """The length of every read from a local file."""
    lengths, plain = [], LocalFile.read
    monkeypatch.setattr(LocalFile, "read", lambda *given: lengths.append(len(data := plain(*given))) or data)
    return lengths


def as_csv(rows):
    csv.writer(text := io.StringIO()).writerows([rows[0].keys(), *(row.values() for row in rows)])
    return text.getvalue().encode()


ROWS = numbered(2000)
BROKEN_LINES = [{**row, "completion": f'He said "{row["completion"]}",\n\nand left.'} for row in ROWS]
LARGE = {
    "rows.jsonl": lambda: jsonl(ROWS) * 150,
    "plain.csv": lambda: as_csv(ROWS) * 300,
    "quoted.csv": lambda: as_csv(BROKEN_LINES) * 150,
    "book.txt": lambda: b"A line of the book.\n\n" * 900_000,
}


@pytest.mark.parametrize("name", LARGE)
def test_opening_and_sampling_read_a_sliver_of_the_file(tmp_path, reads, name):
    path = save(tmp_path / name, LARGE[name]())
    reader = reader_of(path)
    for index in random.Random(0).sample(range(reader.block_count), 5):
        rows = reader.block(index).rows()
        assert 0 < len(rows) <= 100 and all(isinstance(row, dict) for row in rows)
    assert sum(reads) < path.stat().st_size / 10
    path.unlink()


def test_datasets_has_one_shard_for_a_text_file_and_one_for_each_row_group(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    save(tmp_path / "rows.json", jsonl(ROWS))
    save(tmp_path / "rows.csv", as_csv(ROWS))
    for builder in ("json", "csv", "parquet"):
        path = str(tmp_path / f"rows.{builder}")
        assert (
            datasets.load_dataset(builder, data_files=path, streaming=True)["train"].reshard().num_shards == 1
        )
        assert reader_of(path).block_count > 30


@pytest.mark.parametrize(
    "line", ["Prose without a separator.\n", "One, two, three, four.\n", 'She said "so".\n', "\n"]
)
def test_a_long_quoted_field_is_never_taken_for_rows(tmp_path, line):
    rows = [*ROWS, {"prompt": "Long?", "completion": "x" + line * (300_000 // len(line))}, *ROWS]
    assert read(save(tmp_path / "rows.csv", as_csv(rows))) == rows


def test_a_table_inside_a_quoted_field_is_never_taken_for_rows(tmp_path):
    rows = [{"prompt": "Table?", "completion": "a,b\n" * length} for length in (10, 1000, 14_000, 3)] * 3
    assert read(save(tmp_path / "rows.csv", as_csv(ROWS + rows))) == ROWS + rows


def nested(number):
    turns = [
        {"role": "user", "content": f"Turn {number}.{turn}", "marks": [turn] * turn}
        for turn in range(number % 4)
    ]
    return {
        "text": f"Row {number}",
        "label": None if number % 3 == 0 else f"label {number // 1000}",
        "turns": turns if number % 7 else None,
        "item": {"even": number % 2 == 0, "tags": [str(number)]},
    }


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"data_page_version": "2.0", "compression": "zstd"},
        {"compression": "none", "use_dictionary": False, "use_compliant_nested_type": False},
        {"compression": "gzip", "dictionary_pagesize_limit": 500, "write_page_checksum": True},
        {"compression": "lz4", "row_group_size": 1500},
    ],
    ids=str,
)
def test_parquet_read_by_page_equals_parquet_read_whole(tmp_path, monkeypatch, options):
    monkeypatch.setattr(parquet, "_SMALL_GROUP_BYTES", 0)
    rows = [nested(number) for number in range(4000)]
    pq.write_table(
        pa.Table.from_pylist(rows), tmp_path / "a.parquet", data_page_size=700, write_batch_size=50, **options
    )
    assert read(tmp_path / "a.parquet") == rows


def test_a_block_deep_in_a_large_row_group_costs_a_page(tmp_path, reads):
    texts = pa.array([f"Row {number} " + "of some length " * 6 for number in range(200_000)])
    pq.write_table(
        pa.table({"text": texts}), path := tmp_path / "a.parquet", compression="none", data_page_size=50_000
    )
    reader = reader_of(path)
    reads.clear()
    assert reader.block(3000).rows()[1]["text"].startswith(f"Row {3000 * 64 + 1} ")
    assert reader.block(3000).locate(1).endswith(f"a.parquet:{3000 * 64 + 2}")
    assert sum(reads) < path.stat().st_size / 50


def test_parquet_with_maps_and_other_types(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_SMALL_GROUP_BYTES", 0)
    columns = {
        "when": pa.array([0, 10**9], pa.timestamp("s", "UTC")),
        "kind": pa.array(["a", "b"]).dictionary_encode(),
        "nothing": pa.nulls(2),
    }
    for more in ({}, {"map": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8()))}):
        pq.write_table(table := pa.table({**columns, **more}), tmp_path / "a.parquet")
        assert read(tmp_path / "a.parquet") == table.to_pylist()


def test_a_small_compressed_file_can_seek_and_has_the_blocks_of_the_plain_one(tmp_path):
    plain = reader_of(save(tmp_path / "a.csv", as_csv(BROKEN_LINES)))
    packed = reader_of(save(tmp_path / "a.csv.gz", gzip.compress(as_csv(BROKEN_LINES))))
    assert packed.block(17).rows() == plain.block(17).rows()


@pytest.mark.parametrize("name", ["rows.json", "wrapped.json", "rows.jsonl.gz"])
def test_a_large_file_that_cannot_seek_streams_in_bounded_memory(tmp_path, monkeypatch, name):
    monkeypatch.setattr(shards, "hold", lambda part: pieces.hold(part, 1 << 20))
    rows = [{"text": f"{number} \\" + '"x' * 500} for number in range(12_000)]
    content = json.dumps({"data": rows} if name == "wrapped.json" else rows).encode()
    reader = reader_of(
        save(tmp_path / name, gzip.compress(jsonl(rows), 1) if name.endswith("gz") else content)
    )
    assert reader.block_count is None and reader.size == pytest.approx(len(content), rel=0.25)
    tracemalloc.start()
    size = sum(block.size for block in reader.blocks())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size / 5 and rows_in(reader) == rows


def test_a_file_that_shrinks_under_the_reader_is_refused(tmp_path):
    reader = reader_of(path := save(tmp_path / "rows.jsonl", jsonl(ROWS)))
    save(path, jsonl(ROWS[:9]))
    with pytest.raises(InputError, match="changed while it was being read"):
        rows_in(reader)
