"""Made 0.1.0/large.json.gz, with release 0.1.0. It is kept as a record: never make it again.

PYTHONPATH=RELEASE/src python tests/released/make_large.py
"""

import gzip
import json
import os
import tempfile
from itertools import islice
from pathlib import Path

from large_sources import NAMES, scored, source_of
from transformers import AutoTokenizer
from tunestream.data.tokenising import Encoder

import tunestream
from tunestream.config.source import parse_sources
from tunestream.data.corpus import Corpus

FIXTURES = Path(__file__).with_name("0.1.0")
STOPS = {"rows.jsonl": [30, 700, 9000, 25_000], "small.jsonl": [100, 1200], "generator": [5000]}


def states(data, stops):
    items, taken, found = iter(data), 0, {}
    for stop in stops:
        taken += sum(1 for _ in islice(items, stop - taken))
        found[taken] = data.state_dict()
    return found


def record(source, tokenizer, stops):
    with Corpus(parse_sources([source]), encoder=Encoder(tokenizer, "sft", 1024), seed=1) as corpus:
        found = {"plan": corpus.plan(), "fingerprints": corpus.fingerprints(), "scored": scored(corpus)}
        found["trial"] = states(corpus.training({"a": 1}), [stop // 2 for stop in stops])
    found["stream"] = states(tunestream.stream(source, tokenizer=tokenizer, epochs=1, seed=2), stops)
    second = tunestream.stream(source, tokenizer=tokenizer, epochs=1, seed=2, rank=1, world_size=2)
    found["rank"] = states(second, [stop // 3 for stop in stops])
    return found


if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(FIXTURES / "decoder")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TUNESTREAM_CACHE"] = os.path.join(scratch, "cache")
        made = {
            name: record(source_of(name, Path(scratch)), tokenizer, STOPS.get(name, [])) for name in NAMES
        }
    (FIXTURES / "large.json.gz").write_bytes(gzip.compress(json.dumps(made).encode(), mtime=0))
