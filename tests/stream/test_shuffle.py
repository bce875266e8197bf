import gzip
import json
import random
from itertools import pairwise

import datasets
import pytest
from streams import all_tags, numbered_file, numbered_rows, tags, take

from tunestream import InputError, stream
from tunestream.data.shards import reader as modes


def sorted_rows(repeats):
    """77 labels of unequal sizes, each in one stretch."""
    rng = random.Random(0)
    return [
        {"prompt": "Which?" + " sky" * 40, "completion": f"[a{label}]"}
        for label in range(77)
        for _ in range(rng.randint(35, 187) * repeats)
    ]


@pytest.fixture
def unseekable(monkeypatch, tmp_path):
    """Writes rows as a gzip file that counts as too large to prepare, in small windows."""
    monkeypatch.setattr(modes, "PREPARED_BYTES", 0)
    monkeypatch.setattr(modes, "FILE_WINDOWS", (1,))

    def write(rows):
        path = tmp_path / "a.jsonl.gz"
        path.write_bytes(gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode(), mtime=0))
        return path

    return write


@pytest.mark.parametrize(
    ("name", "repeats"),
    [("a.jsonl", 1), ("ranges.jsonl", 12), ("a.parquet", 12), ("a.csv", 3), ("a.json", 3)],
)
def test_the_first_thousand_examples_of_a_sorted_file_hold_nearly_all_labels(
    name, repeats, tmp_path, tokenizer, monkeypatch
):
    monkeypatch.setattr(modes, "RANGES_BYTES", 10**7)
    rows = datasets.Dataset.from_list(sorted_rows(repeats))
    writers = {".parquet": rows.to_parquet, ".csv": rows.to_csv, ".jsonl": rows.to_json}
    path = tmp_path / name
    writers[path.suffix](path) if path.suffix in writers else path.write_text(json.dumps(rows.to_list()))
    assert len(set(tags(take(stream(path, tokenizer=tokenizer), 1000), tokenizer))) >= 70


def test_the_shuffle_of_datasets_sees_only_the_start_of_a_sorted_file():
    shuffled = datasets.Dataset.from_list(sorted_rows(1)).to_iterable_dataset().shuffle(seed=0)
    assert len({row["completion"] for row in take(shuffled, 1000)}) < 30


def test_datasets_repeats_one_order_where_a_stream_has_a_new_one_each_epoch(tmp_path, tokenizer):
    theirs = list(
        datasets.Dataset.from_list(numbered_rows(50)).to_iterable_dataset().shuffle(seed=0).repeat(2)
    )
    ours = tags(take(stream(numbered_file(tmp_path, 50), tokenizer=tokenizer), 100), tokenizer)
    assert theirs[:50] == theirs[50:]
    assert ours[:50] != ours[50:] and sorted(ours[:50]) == sorted(ours[50:])


def test_neighbouring_rows_rarely_stay_neighbours(tmp_path, tokenizer):
    seen = tags(stream(numbered_file(tmp_path, 4000, padding=20), tokenizer=tokenizer, epochs=1), tokenizer)
    rows = [int(tag[1:]) for tag in seen]
    assert sum(abs(a - b) == 1 for a, b in pairwise(rows)) < 20


@pytest.mark.parametrize("cache", ["working", "unwritable"])
def test_a_source_that_is_streamed_gives_every_example_each_epoch(cache, unseekable, tokenizer, monkeypatch):
    path = unseekable(numbered_rows(4000, padding=60))
    if cache == "unwritable":
        monkeypatch.setenv("TUNESTREAM_CACHE", str(path / "cache"))
        monkeypatch.setattr("tunestream.data.encoded_source.SHARDS_IN_MEMORY", 0)
    seen = tags(stream(path, tokenizer=tokenizer, epochs=2), tokenizer)
    assert sorted(seen[:4000]) == sorted(seen[4000:]) == all_tags(4000) and seen[:4000] != seen[4000:]


def test_a_source_that_is_streamed_and_changes_between_epochs_is_an_error(unseekable, tokenizer, monkeypatch):
    path = unseekable(numbered_rows(6000, padding=60))
    monkeypatch.setenv("TUNESTREAM_CACHE", str(path / "cache"))
    monkeypatch.setattr("tunestream.data.encoded_source.SHARDS_IN_MEMORY", 0)
    items = iter(stream(path, tokenizer=tokenizer, epochs=3))
    take(items, 3000)
    unseekable(numbered_rows(4000, "b", padding=60))
    with pytest.raises(InputError, match="changed"):
        list(items)
