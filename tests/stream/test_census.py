"""An epoch is the whole source, and the model has every class, also where a sample can't show that."""

import gzip
import json
import math
from itertools import count

import pytest
from streams import SAMPLED_GIVEN_OR_LABELLED_ROWS, corpus_of, numbered_rows, take
from studies import small_study
from tiny import write_jsonl

import tunestream
from tunestream import InputError
from tunestream.data import census, sources
from tunestream.data.census import Census
from tunestream.data.shards import reader, saved
from tunestream.data.survey import Extent

WHOLE = Census(math.inf, sizes=True, classes=True)


@pytest.fixture
def small_samples(monkeypatch):
    for name in ("_TRAINING_SURVEY", "_LABEL_SURVEY"):
        monkeypatch.setattr(sources, name, Extent(0.5, 0.25))
    monkeypatch.setattr(census, "MOST_ROWS", 10_000)


@pytest.fixture
def streamed(monkeypatch, small_samples):
    monkeypatch.setattr(reader, "PREPARED_BYTES", 0)
    monkeypatch.setattr(reader, "FILE_WINDOWS", saved.UNSIZED_WINDOWS)


def sorted_rows(total=9000):
    return ({"text": f"row {i}", "label": "abc"[min(2, 3 * i // total)]} for i in range(total))


def endless():
    return ({"text": f"row {i}", "label": "ab"[i % 2] if i < 12_000 else "late"} for i in count())


def test_every_class_of_a_large_file_is_found(tmp_path, tokenizer):
    rows = [
        {"text": str(i), "label": f"rare{i}" if i % 5000 == 0 else "common"}
        for i in range(SAMPLED_GIVEN_OR_LABELLED_ROWS)
    ]
    with corpus_of(
        write_jsonl(tmp_path / "a.jsonl", rows), tokenizer, task="classify", census=WHOLE
    ) as corpus:
        assert corpus.labels() == sorted({row["label"] for row in rows})


def test_a_sorted_generator_is_shuffled_sized_and_held_out_as_a_file_is(tokenizer, small_samples):
    source = {"generator": sorted_rows, "name": "a"}
    with corpus_of(source, tokenizer, task="classify", census=WHOLE) as corpus:
        first, plan = take(corpus.training({"a": 1}), 40), corpus.plan()
        assert {one.label for one in first} == {one.label for one in corpus.held_out("test")["a"]} == {*"abc"}
        assert corpus.epoch_examples()["a"] == pytest.approx(9000 - 200, rel=0.01)
    with corpus_of(source, tokenizer, task="classify", plan=plan) as resumed:
        assert [one.group for one in take(resumed.training({"a": 1}), 40)] == [one.group for one in first]


def test_a_late_class_of_an_endless_source_stops_the_training(tokenizer, small_samples):
    with corpus_of(endless, tokenizer, task="classify", census=WHOLE) as corpus:
        assert corpus.labels() == ["a", "b"]
        with pytest.raises(InputError, match='lack the classes "late"'):
            take(corpus.training({"endless": 1}), 20_000)


def test_an_epoch_of_a_streamed_file_is_counted_however_it_is_compressed(tmp_path, tokenizer, streamed):
    lines = "".join(json.dumps(row) + "\n" for row in numbered_rows(30_000))
    (path := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    with corpus_of(path, tokenizer, census=WHOLE) as corpus:
        assert corpus.plan()["modes"] == {"data/a": "streamed"}
        assert corpus.epoch_examples()["a"] == pytest.approx(30_000, rel=0.04)


def test_a_streamed_file_that_is_sorted_by_class_is_refused(tmp_path, tokenizer, streamed):
    with pytest.raises(InputError, match="a is sorted by class"):
        corpus_of(
            write_jsonl(tmp_path / "a.jsonl", sorted_rows(30_000)), tokenizer, task="classify", census=WHOLE
        )


def test_an_endless_source_needs_a_length_in_tokens(model_folder, tmp_path, small_samples):
    study = small_study(model_folder, tmp_path, data={"generator": endless}, budget="1x")
    with pytest.raises(InputError, match=r"(?s)No end was found in endless.*length=5M tokens"):
        tunestream.run(study | {"train": {}}, progress=False)
    assert 1900 < tunestream.run(study, progress=False).tokens <= 2000
