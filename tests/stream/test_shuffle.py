import gzip
import json
import random
from itertools import pairwise

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st
from streams import all_tags, numbered_file, numbered_rows, tags, take
from tiny import write_jsonl

from tunestream import InputError, stream
from tunestream.data import shard_reader
from tunestream.data.order import Shard, chunk_blocks, stratified_sample
from tunestream.data.reading import shards


class Blocks:
    """A shard reader whose blocks are never read."""

    def __init__(self, count, span=None):
        self.count, self.span = count, span or count

    def available(self, wanted):
        return min(wanted, self.count)


def epoch_of(blocks, seed, epoch, shard):
    order, chunk = [], 0
    while numbers := chunk_blocks(blocks, seed, epoch, chunk, shard):
        order, chunk = order + numbers, chunk + 1
    return order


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
    """Writes rows as a gzip file that counts as too large to hold, with spans of 8 blocks."""
    monkeypatch.setattr(shards, "HELD_BYTES", 0)
    monkeypatch.setattr(shard_reader, "FILE_SPAN", 8)
    monkeypatch.setattr(shard_reader, "MIN_BLOCKS_KEPT", 16)

    def write(rows):
        path = tmp_path / "a.jsonl.gz"
        path.write_bytes(gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode(), mtime=0))
        return path

    return write


@given(st.integers(1, 3000), st.sampled_from([None, 1, 100]), st.integers(1, 5), st.integers(0, 9))
def test_the_shards_of_an_epoch_read_every_block_once(count, span, shard_count, epoch):
    parts = [epoch_of(Blocks(count, span), 0, epoch, Shard(i, shard_count)) for i in range(shard_count)]
    assert sorted(block for part in parts for block in part) == list(range(count))


@given(st.integers(500, 5000) | st.integers(5000, 10**9), st.integers(0, 1000))
def test_the_first_blocks_of_a_huge_source_leave_no_wide_gap(count, seed):
    first = sorted(n for chunk in range(20) for n in chunk_blocks(Blocks(count), seed, 0, chunk, Shard()))
    gaps = [after - before for before, after in zip(first, [*first[1:], first[0] + count], strict=True)]
    assert max(gaps) < 2 * count / len(first)  # For random blocks it is about 5.6 times.


def test_a_sample_has_a_block_from_each_stretch():
    assert [block // 100 for block in stratified_sample(12_800, 128)] == list(range(128))
    assert stratified_sample(5, 128) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("suffix", "repeats"), [("jsonl", 1), ("jsonl", 12), ("parquet", 12)])
def test_the_first_thousand_examples_of_a_sorted_file_hold_nearly_all_labels(
    suffix, repeats, tmp_path, tokenizer
):
    path, rows = tmp_path / f"sorted.{suffix}", sorted_rows(repeats)
    write_jsonl(path, rows) if suffix == "jsonl" else datasets.Dataset.from_list(rows).to_parquet(path)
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
def test_a_source_that_cannot_seek_gives_every_example_each_epoch(cache, unseekable, tokenizer, monkeypatch):
    path = unseekable(numbered_rows(2000, padding=60))
    if cache == "unwritable":
        monkeypatch.setenv("TUNESTREAM_CACHE", str(path / "cache"))
        monkeypatch.setattr("tunestream.data.tokenised.BLOCKS_IN_MEMORY", 0)
    seen = tags(stream(path, tokenizer=tokenizer, epochs=2), tokenizer)
    assert sorted(seen[:2000]) == sorted(seen[2000:]) == all_tags(2000) and seen[:2000] != seen[2000:]


def test_a_source_that_cannot_seek_and_changes_between_epochs_is_an_error(unseekable, tokenizer, monkeypatch):
    path = unseekable(numbered_rows(4000, padding=60))
    monkeypatch.setenv("TUNESTREAM_CACHE", str(path / "cache"))
    monkeypatch.setattr("tunestream.data.tokenised.BLOCKS_IN_MEMORY", 0)
    items = iter(stream(path, tokenizer=tokenizer, epochs=3))
    take(items, 3000)
    unseekable(numbered_rows(4000, "b", padding=60))
    with pytest.raises(InputError, match="changed"):
        list(items)
