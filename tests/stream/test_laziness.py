import threading
from itertools import count

import datasets
import pytest
from streams import corpus_of, numbered_file, numbered_rows, take

from tunestream import InputError, stream


def test_making_a_stream_reads_nothing(tmp_path, tokenizer, cache_folder):
    data = stream(tmp_path / "missing.jsonl", tokenizer=tokenizer)
    assert data.state_dict()["progress"] is None and not list(cache_folder.iterdir())
    with pytest.raises(InputError, match=r"missing\.jsonl"):
        next(iter(data))


def test_a_short_read_of_a_large_file_tokenises_little(tmp_path, tokenizer, tokenised_rows):
    take(stream(numbered_file(tmp_path, 200_000), tokenizer=tokenizer), 100)
    assert 100 <= sum(tokenised_rows) <= 2500


def test_an_endless_generator_is_read_only_a_little_ahead(tokenizer):
    numbers = count()

    def rows():
        return ({"prompt": f"[a{number}]", "completion": "Yes."} for number in numbers)

    take(stream(rows, tokenizer=tokenizer), 100)
    assert next(numbers) <= 2500


def test_a_long_read_tokenises_about_what_it_uses(tmp_path, tokenizer, tokenised_rows, small_shards):
    take(stream(numbered_file(tmp_path, 20_000, padding=20), tokenizer=tokenizer), 8000)
    assert sum(tokenised_rows) <= 1.3 * 8000


def test_each_row_is_transformed_once_however_many_epochs(tmp_path, tokenizer):
    seen = []

    def transform(row):
        seen.append(row["prompt"])
        return row

    list(
        stream({"path": numbered_file(tmp_path, 700), "transform": transform}, tokenizer=tokenizer, epochs=3)
    )
    assert len(seen) == len(set(seen)) == 700


def test_sizes_and_the_holdout_of_a_large_source_need_no_full_pass(tmp_path, tokenizer, tokenised_rows):
    with corpus_of(numbered_file(tmp_path, 200_000), tokenizer) as corpus:
        [summary] = corpus.summaries()
        assert len(corpus.held_out("validation")["a"]) == 200
    assert not summary.exact and summary.rows == pytest.approx(200_000, rel=0.02)
    assert sum(tokenised_rows) < 10_000


def test_sources_load_at_the_same_time(tokenizer):
    meeting = threading.Barrier(4, timeout=600)

    def rows():
        for number, row in enumerate(numbered_rows(3200)):
            if number in (0, 1500, 3100):  # In each of three windows.
                meeting.wait()
            yield row

    assert len(list(stream([rows] * 4, tokenizer=tokenizer, epochs=1))) == 12_800


def test_interleave_datasets_reads_only_a_row_or_two_ahead():
    read = []

    def note(row):
        read.append(row)
        return row

    source = datasets.Dataset.from_list(numbered_rows(50)).to_iterable_dataset().map(note)
    mixed = datasets.interleave_datasets([source, source])
    read.clear()
    assert len(take(mixed, 10)) == 10 and len(read) <= 10 + 2 * 2


def test_loading_goes_on_while_the_consumer_is_busy(tokenizer):
    ahead = threading.Event()

    def rows():
        for number in count():
            if number == 1500:  # In the second window.
                ahead.set()
            yield {"prompt": f"[a{number}]", "completion": "Yes."}

    items = iter(stream(rows, tokenizer=tokenizer))
    next(items)
    assert ahead.wait(600)
