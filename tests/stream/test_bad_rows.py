import json

import pytest
from streams import corpus_of, numbered_rows, take

from tunestream import InputError, stream


def file_with_bad_rows(folder, count, bad_lines):
    lines = [json.dumps(row) for row in numbered_rows(count)]
    for line in bad_lines:
        lines[line - 1] = '{"prompt": oops}' if line % 2 else '{"prompt": "Why?", "completion": ""}'
    (folder / "a.jsonl").write_text("\n".join(lines) + "\n")
    return str(folder / "a.jsonl")


@pytest.fixture(params=["stream", "corpus"])
def count_examples(request, tokenizer):
    def from_stream(source, **options):
        return len(list(stream(source, tokenizer=tokenizer, epochs=2, **options))) // 2

    def from_corpus(source, **options):
        with corpus_of(source, tokenizer, **options) as corpus:
            corpus.report()
            examples = list(corpus.in_file_order())
            corpus.report()
        return len(examples)

    return from_stream if request.param == "stream" else from_corpus


def test_bad_rows_are_skipped_counted_and_named_once_from_a_cold_or_a_warm_cache(
    count_examples, tmp_path, caplog
):
    path = file_with_bad_rows(tmp_path, 1000, [3, 800])
    for _ in ("cold", "warm"):
        caplog.clear()
        assert count_examples(path) == 998
        assert sorted(message.split(": ")[0] for message in caplog.messages) == [
            f"{path}:3",
            f"{path}:800",
            "a",
        ]
        assert "skipped 2 bad rows of the 1,000 read" in caplog.text


def test_a_copy_is_reported_under_its_own_name(count_examples, tmp_path, caplog):
    count_examples(file_with_bad_rows(tmp_path, 9, [3]))
    count_examples(str((tmp_path / "a.jsonl").rename(tmp_path / "moved.jsonl")))
    assert "moved.jsonl:3" in caplog.messages[-1]


def test_many_bad_rows_do_not_flood_the_log(count_examples, tmp_path, caplog):
    count_examples(file_with_bad_rows(tmp_path, 2000, range(5, 2000, 21)))
    assert len(caplog.messages) == 21 and "skipped 95 bad rows" in caplog.messages[-1]


def test_strict_makes_a_bad_row_an_error_even_from_a_warm_cache(count_examples, tmp_path):
    path = file_with_bad_rows(tmp_path, 1000, [800])
    count_examples(path)
    with pytest.raises(InputError, match=r"a\.jsonl:800(.|\n)*strict"):
        count_examples({"path": path, "strict": True})


@pytest.mark.parametrize(
    ("count", "bad_lines", "stops"),
    [
        (100, range(5, 101, 10), False),
        (100, range(5, 101, 9), True),
        (99, range(2, 99, 2), False),
        (3000, range(2, 3000, 7), True),
        (3000, range(40, 240), False),  # A run of bad rows in a file that is 93% good.
    ],
)
def test_over_a_tenth_of_bad_rows_after_a_hundred_stops_the_run(
    count, bad_lines, stops, count_examples, tmp_path
):
    path = file_with_bad_rows(tmp_path, count, bad_lines)
    for _ in ("cold", "warm"):
        if stops:
            with pytest.raises(InputError, match=rf"over 10%.*a\.jsonl:{bad_lines[0]}"):
                count_examples(path)
        else:
            assert count_examples(path) == count - len(bad_lines)


def test_an_endless_source_of_nothing_but_bad_rows_stops(count_examples):
    with pytest.raises(InputError, match="over 10%"):
        count_examples(lambda: iter(lambda: 7, None))


def test_rows_that_max_length_drops_are_told_of_and_are_not_bad(count_examples, tmp_path, caplog):
    rows = numbered_rows(100) + numbered_rows(100, padding=200)
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert count_examples({"path": str(tmp_path / "a.jsonl"), "strict": True}, max_length=64) == 100
    [message] = caplog.messages
    assert "100 examples" in message and "max_length" in message and "a.jsonl:101" in message


def test_an_endless_stream_names_a_bad_row_as_soon_as_it_meets_it(tmp_path, tokenizer, caplog):
    items = iter(stream(file_with_bad_rows(tmp_path, 50, [7]), tokenizer=tokenizer))
    take(items, 1)
    assert "a.jsonl:7" in caplog.text


@pytest.mark.parametrize(("name", "content"), [("rows.json", "[]"), ("rows.csv", "prompt,completion\n")])
def test_a_file_with_no_rows_is_named(tmp_path, tokenizer, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"(?s)is empty.*{name}"):
        next(iter(stream(tmp_path / name, tokenizer=tokenizer)))
