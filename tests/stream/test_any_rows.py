"""Rows that are no text are read, cached, held out, shuffled and mixed as text is."""

from collections import Counter

import pytest
from streams import take
from tiny import write_jsonl

from tunestream.config.source import parse_sources
from tunestream.data.corpus import Corpus
from tunestream.data.encoder import Encoding, RowEncoder

encoded = []


class Points(RowEncoder):
    has_labels = True

    def encode_row(self, row):
        encoded.append(row)
        point = [float(row["x"]), float(row["y"])]
        return Encoding({"point": point}, key=str(point), cost=2, label=row["side"])


def points(folder, name, count):
    rows = [{"x": i, "y": ord(name), "side": "lr"[i % 4 == 0], "site": i // 10} for i in range(count)]
    return str(write_jsonl(folder / f"{name}.jsonl", rows))


def corpus_of(data, validation=(), plan=None):
    return Corpus(parse_sources(data), parse_sources(validation), encoder=Points(), seed=0, plan=plan)


def test_rows_are_held_out_by_class_mixed_by_cost_and_resumed(tmp_path):
    sources = [points(tmp_path, "a", 400), points(tmp_path, "b", 400)]
    with corpus_of(sources) as corpus:
        held = [
            one
            for split in ("validation", "test")
            for found in corpus.held_out(split).values()
            for one in found
        ]
        assert corpus.labels() == ["l", "r"] and Counter(one.label for one in held) == {"l": 120, "r": 40}
        assert sum(corpus.epoch_tokens().values()) == 2 * (800 - 160)
        stream = corpus.training({"a": 3, "b": 1})
        first, state, rest = take(stream, 1000), stream.state_dict(), take(stream, 50)
        assert Counter(one.source for one in first) == {"a": 750, "b": 250}
        assert not {one.digest for one in first} & {one.digest for one in held}
        plan = corpus.plan()
    encoded.clear()
    with corpus_of(sources, plan=plan) as corpus:
        (stream := corpus.training({"a": 3, "b": 1})).load_state_dict(state)
        assert take(stream, 50) == rest and not encoded


def test_a_group_column_and_a_given_set_keep_rows_apart(tmp_path):
    (tmp_path / "given").mkdir()
    source = {"path": points(tmp_path, "a", 200), "group": "site"}
    with corpus_of(source, points(tmp_path / "given", "a", 30)) as corpus:
        trained = {one.values["point"][0] for one in take(corpus.training({"a": 1}), 400)}
        tested = {one.values["point"][0] for one in corpus.held_out("test")["a"]}
    assert trained | tested == set(range(30, 200)) and not {x // 10 for x in trained} & {
        x // 10 for x in tested
    }


@pytest.mark.parametrize(
    ("row", "reason"), [('{"x": 1}', "no column 'y'"), ('{"x": "a"}', "could not convert")]
)
def test_a_row_that_the_encoder_cannot_read_is_a_bad_row(row, reason, tmp_path, caplog):
    with open(path := points(tmp_path, "a", 40), "a") as file:
        file.write(row + "\n")
    with corpus_of(path) as corpus:
        corpus.report()
    assert "a.jsonl:41: " in caplog.text and reason in caplog.text
