import json
import os
import random
import shutil

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from streams import numbered_file, numbered_rows, plain, take
from tiny import tiny_tokenizer, write_jsonl

from tunestream import InputError, stream
from tunestream.data.shards import reader as modes


def rows_of(count, tag):
    rng = random.Random(count)
    return [
        {"prompt": f"[{tag}{i}]", "completion": "blue" + " sky" * rng.randint(0, 90)} for i in range(count)
    ]


@settings(max_examples=20)
@given(
    sizes=st.lists(st.integers(1, 500), min_size=1, max_size=3),
    mode=st.sampled_from(["weights", "sizes", "epochs"]),
    generator=st.booleans(),
    pack=st.booleans(),
    warm=st.booleans(),
    ranks=st.integers(1, 2),
    seed=st.integers(0, 99),
    stops=st.lists(st.floats(0, 1), min_size=1, max_size=3),
)
def test_a_resumed_stream_gives_exactly_what_the_unbroken_one_would(
    sizes, mode, generator, pack, warm, ranks, seed, stops, tmp_path, tokenizer, cache_folder, small_shards
):
    sources = [
        {"path": write_jsonl(tmp_path / f"{tag}.jsonl", rows_of(n, tag))}
        for n, tag in zip(sizes, "abc", strict=False)
    ]
    if generator:
        sources[0] = {"generator": lambda: iter(rows_of(sizes[0], "a"))}
    if mode == "weights":
        sources = [source | {"weight": 1 + number} for number, source in enumerate(sources)]
    options = {"max_length": 256, "seed": seed, "pack": pack, "epochs": 2 if mode == "epochs" else None}

    def make():
        return stream(sources, tokenizer=tokenizer, rank=ranks - 1, world_size=ranks, **options)

    unbroken = plain(take(make(), 2 * sum(sizes) + 5))
    data, pieces = make(), []
    for stop in sorted(stops):
        pieces += take(data, round(stop * len(unbroken)) - len(pieces))
        saved = json.dumps(data.state_dict())
        assert len(saved) < 1500
        if not warm:
            shutil.rmtree(cache_folder, ignore_errors=True)
        data = make()
        data.load_state_dict(json.loads(saved))
    assert plain(pieces + take(data, 2 * sum(sizes) + 5 - len(pieces))) == unbroken


@pytest.mark.parametrize("pack", [False, True])
def test_a_stream_resumes_at_every_position(pack, tmp_path, tokenizer, small_shards):
    sources = [numbered_file(tmp_path, 36, padding=700), numbered_file(tmp_path, 5, "b")]
    data = stream(sources, tokenizer=tokenizer, epochs=2, pack=pack, max_length=1500)
    states, unbroken = [data.state_dict()], []
    for item in data:
        unbroken += plain([item])
        states.append(data.state_dict())
    for position, state in enumerate([*states, data.state_dict()]):
        data.load_state_dict(state)
        assert plain(take(data, 12)) == unbroken[position : position + 12]


def test_the_shuffle_of_datasets_loses_its_buffer_on_resume():
    def make():
        return (
            datasets.Dataset.from_list(numbered_rows(500))
            .to_iterable_dataset()
            .shuffle(seed=0, buffer_size=50)
        )

    first, second = make(), make()
    before = take(first, 200)
    second.load_state_dict(first.state_dict())
    assert len({row["prompt"] for row in before + list(second)}) < 500


def test_only_the_next_iterator_after_loading_goes_on_from_the_state(tmp_path, tokenizer):
    data = stream(numbered_file(tmp_path, 40), tokenizer=tokenizer)
    unbroken = plain(take(data, 20))
    older = iter(data)
    take(data, 10)
    take(older, 3)
    state = data.state_dict()
    data.load_state_dict(state)
    assert data.state_dict() == state
    items = iter(data)
    assert data.state_dict() == state
    assert plain(take(items, 10)) == unbroken[10:]
    assert plain(take(data, 10)) == unbroken[:10]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("seed", "seed=0"),
        ("pack", "pack=False"),
        ("rows", "other data than a"),
        ("tokenizer", "tokenizer"),
        ("ranks", "reader 1 of 1"),
    ],
)
def test_the_state_of_another_stream_is_refused(change, message, tmp_path, tokenizer):
    data = stream(numbered_file(tmp_path, 40), tokenizer=tokenizer)
    take(data, 3)
    options = {"seed": {"seed": 1}, "pack": {"pack": True}, "ranks": {"rank": 0, "world_size": 2}}.get(
        change, {}
    )
    path = numbered_file(tmp_path, 41 if change == "rows" else 40)
    other = stream(path, tokenizer=tiny_tokenizer(None) if change == "tokenizer" else tokenizer, **options)
    with pytest.raises(InputError, match=message):
        other.load_state_dict(data.state_dict())


def test_what_is_no_state_is_refused(tokenizer):
    with pytest.raises(InputError, match="no state of a stream"):
        stream("a.jsonl", tokenizer=tokenizer).load_state_dict({"epoch": 0})


def test_a_moved_file_and_a_transform_that_keeps_notes_still_resume(tmp_path, tokenizer, caplog):
    notes = {}

    def transform(row):
        return notes.setdefault(row["prompt"], row)

    data = stream({"path": numbered_file(tmp_path, 40), "transform": transform}, tokenizer=tokenizer)
    items = iter(data)
    take(items, 7)
    state, rest = data.state_dict(), plain(take(items, 9))
    moved = (tmp_path / "a.jsonl").rename(tmp_path / "moved.jsonl")
    other = stream({"path": moved, "name": "a", "transform": transform}, tokenizer=tokenizer)
    other.load_state_dict(state)
    assert plain(take(other, 9)) == rest and not caplog.messages


def test_a_state_is_refused_once_the_filter_keeps_other_rows(tmp_path, tokenizer):
    banned = {"[a7]"}
    source = {"path": numbered_file(tmp_path, 40), "filter": lambda row: row["prompt"] not in banned}
    take(data := stream(source, tokenizer=tokenizer), 5)
    banned.add("[a30]")
    with pytest.raises(InputError, match="filter or transform of a returns other rows"):
        stream(source, tokenizer=tokenizer).load_state_dict(json.loads(json.dumps(data.state_dict())))


def test_a_state_keeps_its_mode_and_warns_of_a_large_file_that_was_written_since(
    tmp_path, tokenizer, monkeypatch, caplog
):
    data = stream(path := numbered_file(tmp_path, 3000), tokenizer=tokenizer)
    with monkeypatch.context() as patch:
        patch.setattr(modes, "RANGES_BYTES", 0)
        take(items := iter(data), 1500)
    state, rest = data.state_dict(), plain(take(items, 9))
    data.load_state_dict(state)
    assert plain(take(data, 9)) == rest and not caplog.messages
    os.utime(path)
    data.load_state_dict(state)
    assert "a was copied or edited" in caplog.text
