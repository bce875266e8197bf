"""What release 0.1.0 stored about sources that it sampled: the holdout, and positions deep in an epoch."""

import gzip
import json
from itertools import islice
from pathlib import Path

import pytest
from released.large_sources import NAMES, scored, source_of
from transformers import AutoTokenizer

import tunestream
from tunestream.config.source import parse_sources
from tunestream.data.shards import reader as modes
from tunestream.migrations import positions
from tunestream.migrations.corpus import EarlyFormat1Corpus, exact_group_of
from tunestream.text.tokenising import Encoder

FIXTURES = Path(__file__).with_name("0.1.0")
RELEASED = json.loads(gzip.decompress((FIXTURES / "large.json.gz").read_bytes()))
WITH_POSITIONS = [name for name in NAMES if RELEASED[name]["stream"]]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(FIXTURES / "decoder")


@pytest.fixture
def shared_cache(cache_folder, tmp_path_factory, monkeypatch):
    """Finding a position tokenises the whole source, which is worth doing once."""
    monkeypatch.setenv("TUNESTREAM_CACHE", str(tmp_path_factory.getbasetemp() / "large-sources"))


def corpus_of(source, tokenizer, plan, seed=0):
    encoder = Encoder(tokenizer, group_of=exact_group_of)
    return EarlyFormat1Corpus(parse_sources(source), encoder=encoder, seed=seed, plan=plan)


def same_next(resumed, fresh, taken):
    return list(islice(resumed, 5)) == list(islice(fresh, int(taken), int(taken) + 5))


def ids(items):
    return (
        item["input_ids"].tolist() if isinstance(item, dict) else item.tokens.ids.tolist() for item in items
    )


@pytest.mark.parametrize("name", [*NAMES, "by ranges"])
def test_the_holdout_is_the_very_same(name, tmp_path, tokenizer, monkeypatch):
    if name == "by ranges":
        monkeypatch.setattr(modes, "RANGES_BYTES", 0)
        name = "few"
    released = RELEASED[name]
    with corpus_of(source_of(name, tmp_path), tokenizer, plan=released["plan"]) as corpus:
        assert scored(corpus) == released["scored"]
        # Another pyarrow writes other bytes.
        assert corpus.fingerprints() == released["fingerprints"] or name.endswith(("parquet", "gz", "zip"))
        held = {group for groups in released["plan"]["held_out"].values() for group in groups}
        assert held.isdisjoint(example.group for example in islice(corpus.training({"a": 1}), 1500))


@pytest.mark.parametrize("name", WITH_POSITIONS)
@pytest.mark.usefixtures("shared_cache")
def test_a_trial_goes_on_after_as_many_examples_and_warns_once(name, tmp_path, tokenizer, caplog):
    with corpus_of(source_of(name, tmp_path), tokenizer, seed=1, plan=RELEASED[name]["plan"]) as corpus:
        for taken, state in RELEASED[name]["trial"].items():
            resumed = corpus.training({"a": 1})
            resumed.load_state_dict(state)
            assert same_next(ids(resumed), ids(corpus.training({"a": 1})), taken)
    assert sum("another order" in message for message in caplog.messages) == 1


@pytest.mark.parametrize("name", WITH_POSITIONS)
@pytest.mark.parametrize("kind", ["stream", "rank"])
@pytest.mark.usefixtures("shared_cache")
def test_a_stream_goes_on_after_as_many_examples(name, kind, tmp_path, tokenizer):
    ranks = {"rank": 1, "world_size": 2} if kind == "rank" else {}
    data = tunestream.stream(source_of(name, tmp_path), tokenizer=tokenizer, epochs=1, seed=2, **ranks)
    for taken, state in RELEASED[name][kind].items():
        data.load_state_dict(state)
        data.load_state_dict(json.loads(json.dumps(data.state_dict())))
        assert same_next(ids(iter(data)), ids(iter(data)), taken)


@pytest.mark.usefixtures("shared_cache")
def test_in_a_source_too_large_to_count_the_position_follows_from_the_tokens(
    tmp_path, tokenizer, monkeypatch
):
    monkeypatch.setattr(positions, "_COUNTED_BLOCKS", 10)
    data = tunestream.stream(source_of("rows.jsonl", tmp_path), tokenizer=tokenizer, epochs=1, seed=2)
    for taken, state in RELEASED["rows.jsonl"]["stream"].items():
        data.load_state_dict(state)
        assert 26_000 - sum(1 for _ in data) == pytest.approx(int(taken), rel=0.02)
