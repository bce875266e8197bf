from collections import Counter

import datasets
import pytest
from streams import all_tags, numbered_file, numbered_rows, tags, take
from tiny import write_jsonl

from tunestream import InputError, stream


def shares(items):
    tokens = Counter()
    for item in items:
        tokens[item["source"]] += len(item["input_ids"])
    return {name: count / tokens.total() for name, count in tokens.items()}


@pytest.mark.parametrize("examples", [500, 20_000])
def test_weights_are_shares_of_tokens_however_unlike_the_sources(examples, tmp_path, tokenizer):
    prose = write_jsonl(
        tmp_path / "prose.jsonl", [{"text": "The sky is blue. " * (1 + i % 9)} for i in range(90)]
    )
    sources = [
        {"path": numbered_file(tmp_path, 500), "weight": 5},
        {"path": numbered_file(tmp_path, 40, "b", padding=300), "weight": 3},
        {"path": prose, "weight": 2},
    ]
    found = shares(take(stream(sources, tokenizer=tokenizer), examples))
    assert found == pytest.approx({"a": 0.5, "b": 0.3, "prose": 0.2}, abs=0.01)


def test_interleave_datasets_weighs_rows_and_so_misses_shares_of_tokens():
    short, long = (datasets.Dataset.from_list(numbered_rows(300, padding=padding)) for padding in (0, 100))
    lengths = [len(row["prompt"]) for row in datasets.interleave_datasets([short, long], [0.5, 0.5], seed=0)]
    assert sum(length for length in lengths if length > 100) / sum(lengths) > 0.9


def test_a_small_source_repeats_reshuffled(tmp_path, tokenizer):
    sources = [
        {"path": numbered_file(tmp_path, count, tag), "weight": 1} for count, tag in [(999, "a"), (20, "b")]
    ]
    seen = [tag for tag in tags(take(stream(sources, tokenizer=tokenizer), 200), tokenizer) if tag[0] == "b"]
    passes = [seen[start : start + 20] for start in range(0, 80, 20)]
    assert all(sorted(one) == all_tags(20, "b") for one in passes) and len(set(map(tuple, passes))) == 4


def test_without_weights_shares_follow_the_sizes(tmp_path, tokenizer):
    sources = [numbered_file(tmp_path, 6000), numbered_file(tmp_path, 400, "b", padding=100)]
    whole = shares(stream(sources, tokenizer=tokenizer, epochs=1))
    assert shares(take(stream(sources, tokenizer=tokenizer), 1500)) == pytest.approx(whole, abs=0.01)


def test_a_source_of_unknown_size_gets_an_equal_share(tmp_path, tokenizer):
    def unknown():
        yield from numbered_rows(30, "c")

    sources = [numbered_file(tmp_path, 90), numbered_file(tmp_path, 30, "b"), unknown]
    found = shares(take(stream(sources, tokenizer=tokenizer), 2000))
    assert found == pytest.approx({"a": 1 / 2, "b": 1 / 6, "unknown": 1 / 3}, abs=0.01)


def test_a_missing_weight_beside_given_ones_is_one(tmp_path, tokenizer):
    sources = [{"path": numbered_file(tmp_path, 10), "weight": 3}, numbered_file(tmp_path, 500, "b")]
    assert shares(take(stream(sources, tokenizer=tokenizer), 500))["a"] == pytest.approx(0.75, abs=0.01)


def test_a_zero_weight_reads_nothing(tmp_path, tokenizer):
    sources = [numbered_file(tmp_path, 10), {"path": tmp_path / "missing.jsonl", "weight": 0}]
    assert shares(take(stream(sources, tokenizer=tokenizer), 50)) == {"a": 1}


@pytest.mark.parametrize("epochs", [None, 1])
@pytest.mark.parametrize(
    ("kind", "cause"),
    [("no rows", "empty"), ("filtered", "filter"), ("too long", "max_length"), ("bad", "b.jsonl:1")],
)
def test_an_empty_source_is_an_error_that_names_it(kind, cause, epochs, tmp_path, tokenizer):
    path = numbered_file(tmp_path, 30, "b", padding=200 if kind == "too long" else 0)
    if kind == "bad":
        write_jsonl(tmp_path / "b.jsonl", [{"prompt": "Why?", "completion": ""}] * 3)
    origin = {"no rows": {"generator": list}, "filtered": {"path": path, "filter": lambda row: False}}
    source = origin.get(kind, {"path": path}) | {"name": "hollow"}
    with pytest.raises(InputError, match="hollow") as caught:
        take(
            stream([numbered_file(tmp_path, 9), source], tokenizer=tokenizer, max_length=64, epochs=epochs),
            50,
        )
    assert cause in str(caught.value)


def test_interleave_datasets_ends_silently_at_an_empty_source():
    full = datasets.Dataset.from_list(numbered_rows(5)).to_iterable_dataset()
    assert len(list(datasets.interleave_datasets([full, full.filter(lambda row: False)]))) <= 1


def test_a_filter_that_keeps_only_the_last_rows_finds_them(tmp_path, tokenizer):
    source = {"path": numbered_file(tmp_path, 9000), "filter": lambda row: row["prompt"].startswith("[a899")}
    assert len(list(stream([source, numbered_file(tmp_path, 4, "b")], tokenizer=tokenizer, epochs=1))) == 15
