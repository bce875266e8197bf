import json
import shutil
import subprocess
import sys

import pytest
from streams import (
    SAMPLED_TRAINING_ROWS,
    corpus_of,
    numbered_file,
    numbered_rows,
    take,
)
from tiny import write_jsonl

from tunestream import InputError


def ids(examples):
    return [(example.source, example.tokens.ids.tobytes()) for example in examples]


def test_the_first_epoch_tokens_of_one_source_are_exactly_one_pass(tmp_path, tokenizer):
    with corpus_of(numbered_file(tmp_path, 2500), tokenizer) as corpus:
        examples = take(corpus.training({"a": 1}), corpus.epoch_examples()["a"])
        assert sum(map(len, examples)) == corpus.epoch_tokens()["a"]
        assert sorted(ids(examples)) == sorted(
            ids(one for _, split, one in corpus.in_file_order() if split == "train")
        )


def test_every_mixture_sees_the_same_order_within_a_source_and_tokenises_nothing_again(
    tmp_path, tokenizer, tokenised_rows
):
    with corpus_of(
        [numbered_file(tmp_path, 400), numbered_file(tmp_path, 90, "b", padding=120)], tokenizer
    ) as corpus:
        alone = ids(take(corpus.training({"a": 1, "b": 0}), 2000))
        for share in (0.1, 0.7):
            examples = take(corpus.training({"a": share, "b": 1 - share}), 1000)
            of_a = [example for example in examples if example.source == "a"]
            assert ids(of_a) == alone[: len(of_a)]
            assert sum(map(len, of_a)) / sum(map(len, examples)) == pytest.approx(share, abs=0.005)
    assert sum(tokenised_rows) == 490


def test_a_stream_restores_at_any_position_with_or_without_a_peek(tmp_path, tokenizer, small_shards):
    shares = {"a": 0.8, "b": 0.2}
    with corpus_of(
        [numbered_file(tmp_path, 60, padding=700), numbered_file(tmp_path, 6, "b")], tokenizer
    ) as corpus:
        unbroken, state = ids(take(corpus.training(shares), 600)), corpus.training(shares).state_dict()
        for position in range(0, 600, 3):
            with corpus.training(shares) as examples:
                examples.load_state_dict(json.loads(json.dumps(state)))
                assert ids(take(examples, 3)) == unbroken[position : position + 3]
                if position % 2:
                    assert examples.peek() is examples.peek()
                state = examples.state_dict()
                assert examples.waited > 0


def test_a_stored_plan_gives_the_same_splits_and_stream_whatever_the_cache_holds(
    tmp_path, tokenizer, cache_folder, tokenised_rows
):
    def seen(corpus):
        scored = [ids(corpus.held_out(split)["a"]) for split in ("validation", "test")]
        return ids(take(corpus.training({"a": 1}), 300)), scored, corpus.epoch_tokens(), corpus.fingerprints()

    path = numbered_file(tmp_path, SAMPLED_TRAINING_ROWS)
    with corpus_of(path, tokenizer) as corpus:
        plan, expected = json.loads(json.dumps(corpus.plan())), seen(corpus)
    with corpus_of(path, tokenizer) as corpus:
        assert corpus.plan() == plan
    shutil.rmtree(cache_folder)
    tokenised_rows.clear()
    with corpus_of(path, tokenizer, plan=plan) as corpus:
        assert not tokenised_rows and seen(corpus) == expected


def test_fingerprints_change_with_the_data_and_not_with_its_place(tmp_path, tokenizer):
    def fingerprints(path):
        with corpus_of([{"path": path, "name": "a"}, lambda: numbered_rows(5)], tokenizer) as corpus:
            return corpus.fingerprints()

    before = fingerprints(numbered_file(tmp_path, 500))
    moved = (tmp_path / "a.jsonl").rename(tmp_path / "moved.jsonl")
    assert fingerprints(moved) == before and before["data/lambda"] is None
    moved.write_text(moved.read_text().replace("[a250]", "[z250]"))
    assert fingerprints(moved)["data/a"] != before["data/a"]


def test_shares_follow_weights_or_else_sizes_and_repeats_follow_from_them(tmp_path, tokenizer):
    a, b = numbered_file(tmp_path, 300), numbered_file(tmp_path, 100, "b")
    with corpus_of([a, b, {"path": "missing.jsonl", "weight": 0}], tokenizer) as corpus:
        assert corpus.default_shares() == pytest.approx({"a": 0.75, "b": 0.25, "missing": 0}, abs=0.03)
        epoch = sum(corpus.epoch_tokens().values())
        assert corpus.repeats(corpus.default_shares(), 2 * epoch) == pytest.approx({"a": 2, "b": 2})
    with corpus_of([{"path": a, "weight": 1}, {"path": b, "weight": 4}], tokenizer) as corpus:
        assert corpus.default_shares() == {"a": 0.2, "b": 0.8}
    with pytest.raises(InputError, match="weight above 0"):
        corpus_of({"path": a, "weight": 0}, tokenizer)


def test_file_order_numbers_records_from_one_and_counts_those_that_gave_nothing(tmp_path, tokenizer):
    rows = numbered_rows(700)
    rows[1] = {"prompt": "Why?", "completion": ""}
    source = {"path": write_jsonl(tmp_path / "a.jsonl", rows), "filter": lambda row: row["prompt"] != "[a2]"}
    with corpus_of(source, tokenizer, validation=numbered_file(tmp_path, 3, "b")) as corpus:
        assert [row for row, _, _ in corpus.in_file_order()] == [1, *range(4, 701), 1, 2, 3]
        assert [(row, one.source) for row, _, one in corpus.in_file_order(2)] == [
            (1, "a"),
            (4, "a"),
            (1, "b"),
            (2, "b"),
        ]
        data, validation = corpus.summaries()
    assert (data.rows, data.examples, data.skipped, data.exact) == (700, 698, 1, True)
    assert data.splits == {"train": 629, "test": 69} and validation.splits == {"validation": 3}


@pytest.mark.parametrize("task", ["classify", "dpo"])
def test_labels_and_rejected_sides_survive_the_cache(task, tmp_path, tokenizer):
    rows = [
        {"text": f"row {i}", "label": "bac"[i % 3]}
        if task == "classify"
        else {"prompt": f"{i}?", "chosen": "Yes.", "rejected": "No."}
        for i in range(30)
    ]
    path, seen = write_jsonl(tmp_path / "a.jsonl", rows), []
    for _ in ("cold", "warm"):
        with corpus_of(path, tokenizer, task=task) as corpus:
            assert corpus.labels() == (["a", "b", "c"] if task == "classify" else [])
            examples = take(corpus.training({"a": 1}), 24)
            seen.append([(one.label, one.rejected and one.rejected.labels().tolist()) for one in examples])
            assert sum(map(len, examples)) == corpus.epoch_tokens()["a"]
    assert seen[0] == seen[1] and all(label or rejected for label, rejected in seen[0])


def test_a_corpus_needs_no_torch():
    script = "import sys, tunestream.data.corpus; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], timeout=600).returncode == 0
