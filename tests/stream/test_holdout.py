import random
from collections import Counter, defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st
from streams import (
    SAMPLED_GIVEN_OR_LABELLED_ROWS,
    SAMPLED_TRAINING_ROWS,
    corpus_of,
    numbered_file,
    numbered_rows,
    take,
)
from tiny import write_jsonl

from tunestream import InputError
from tunestream.data.groups import group_of
from tunestream.data.holdout import choose_holdout


def prompt_of(example, tokenizer):
    return tokenizer.decode(example.tokens.ids).split("<|im_end|>")[0]


def splits_by_prompt(corpus, tokenizer):
    splits = defaultdict(set)
    for _, split, example in corpus.in_file_order():
        splits[prompt_of(example, tokenizer)].add(split)
    return splits


def held(corpus, split):
    return [example for examples in corpus.held_out(split).values() for example in examples]


def answers_to_few_prompts(folder, name, prompts, count):
    rng = random.Random(name)
    rows = [{"prompt": f"[a{rng.choice(prompts)}]", "completion": f"{name} {i}"} for i in range(count)]
    return str(write_jsonl(folder / f"{name}.jsonl", rows))


@pytest.mark.parametrize("rows", [4000, SAMPLED_TRAINING_ROWS], ids=["read whole", "sampled"])
def test_equal_prompts_never_land_in_two_splits_within_or_across_sources(rows, tmp_path, tokenizer):
    data = [
        answers_to_few_prompts(tmp_path, "x", range(500), rows),
        answers_to_few_prompts(tmp_path, "y", range(300, 700), 900),
    ]
    with corpus_of(data, tokenizer) as corpus:
        assert corpus.summaries()[0].exact == (rows < SAMPLED_TRAINING_ROWS)
        splits = splits_by_prompt(corpus, tokenizer)
        assert all(len(found) == 1 for found in splits.values())
        scored = {split: held(corpus, split) for split in ("validation", "test")}
        for split, examples in (scored | {"train": take(corpus.training({"x": 4, "y": 1}), 5000)}).items():
            assert len(examples) > 100 and all(
                splits[prompt_of(one, tokenizer)] == {split} for one in examples
            )


def test_rows_of_one_group_share_a_split(tmp_path, tokenizer):
    rows = [row | {"customer": i % 40} for i, row in enumerate(numbered_rows(400))]
    with corpus_of(
        {"path": write_jsonl(tmp_path / "a.jsonl", rows), "group": "customer"}, tokenizer
    ) as corpus:
        pairs = {((row - 1) % 40, split) for row, split, _ in corpus.in_file_order()}
    assert Counter(split for _, split in pairs) == {"train": 32, "validation": 4, "test": 4}


def test_the_split_depends_on_neither_the_seed_nor_the_order_of_rows(tmp_path, tokenizer):
    backwards = write_jsonl(tmp_path / "b.jsonl", numbered_rows(300)[::-1])
    with (
        corpus_of(numbered_file(tmp_path, 300), tokenizer) as one,
        corpus_of(backwards, tokenizer, seed=7) as other,
    ):
        assert splits_by_prompt(one, tokenizer) == splits_by_prompt(other, tokenizer)


@pytest.mark.parametrize(
    ("rows", "validation", "test"),
    [(2, 1, 0), (5, 1, 0), (10, 1, 1), (500, 50, 50), (3000, 200, 300), (7000, 200, 500)],
)
def test_a_tenth_is_held_out_up_to_the_bounds_and_all_else_is_trained(
    rows, validation, test, tmp_path, tokenizer
):
    with corpus_of(numbered_file(tmp_path, rows), tokenizer) as corpus:
        assert (len(held(corpus, "validation")), len(held(corpus, "test"))) == (validation, test)
        assert corpus.epoch_examples() == {"a": rows - validation - test}


def test_a_single_prompt_can_be_inspected_but_not_split(tmp_path, tokenizer):
    with corpus_of(answers_to_few_prompts(tmp_path, "x", [1], 30), tokenizer) as corpus:
        assert len(list(corpus.in_file_order())) == 30
        with pytest.raises(InputError, match="--validation"):
            corpus.held_out("validation")


def test_huge_groups_leave_the_held_out_set_bounded(tmp_path, tokenizer):
    with corpus_of(answers_to_few_prompts(tmp_path, "x", range(3), 3000), tokenizer) as corpus:
        assert len(held(corpus, "validation")) == 200 and corpus.epoch_examples()["x"] > 1900


def test_a_small_source_beside_a_large_one_is_scored_too(tmp_path, tokenizer):
    with corpus_of([numbered_file(tmp_path, 6000), numbered_file(tmp_path, 200, "b")], tokenizer) as corpus:
        sizes = {name: len(examples) for name, examples in corpus.held_out("validation").items()}
        assert sizes["a"] == 100 and 10 <= sizes["b"] <= 30
        assert corpus.held_out_weights("validation") == {"a": 0.5, "b": 0.5}


def test_the_holdout_of_a_large_sorted_file_comes_from_all_over_it(tmp_path, tokenizer):
    rows = [{"prompt": f"[a{i}]", "completion": f"{i // 5000}"} for i in range(100_000)]
    with corpus_of(write_jsonl(tmp_path / "a.jsonl", rows), tokenizer) as corpus:
        assert not corpus.summaries()[0].exact
        stretches = Counter(
            one.tokens.ids[one.tokens.trained].tobytes() for one in held(corpus, "validation")
        )
    assert len(stretches) == 20 and max(stretches.values()) <= 25


@given(st.lists(st.dictionaries(st.integers(0, 60), st.integers(1, 50), min_size=1), min_size=1, max_size=4))
def test_splits_share_no_hash_and_leave_every_source_something_to_train_on(sources):
    chosen = choose_holdout(
        {str(i): Counter(groups) for i, groups in enumerate(sources)}, ["validation", "test"]
    )
    validation, test = set(chosen["validation"]), set(chosen["test"])
    assert not validation & test and all(groups.keys() - validation - test for groups in sources)


@pytest.mark.parametrize(("given", "other"), [("validation", "test"), ("test", "validation")])
def test_a_given_set_is_used_whole_and_kept_out_of_training(given, other, tmp_path, tokenizer, caplog):
    twins = [row | {"prompt": f" {row['prompt'].upper()}?"} for row in numbered_rows(300)]
    mine = write_jsonl(tmp_path / "mine.jsonl", twins + numbered_rows(600, "b"))
    with corpus_of(numbered_file(tmp_path, 400), tokenizer, **{given: mine}) as corpus:
        corpus.report()
        corpus.report()
        assert len(held(corpus, given)) == 900 and len(held(corpus, other)) == 10
        trained = take(corpus.training({"a": 1}), 90)
        assert len({one.group for one in trained + held(corpus, given) + held(corpus, other)}) == 1000
        assert corpus.epoch_examples() == {"a": 90} and corpus.epoch_tokens() == {"a": sum(map(len, trained))}
        assert Counter(split for _, split, _ in corpus.in_file_order()) == {
            "train": 90,
            given: 900,
            other: 10,
        }
    [message] = caplog.messages
    assert message.startswith("300 of the examples of a") and f"in the {given} data" in message


def test_a_given_set_is_kept_out_beyond_the_sample_too(tmp_path, tokenizer):
    mine = write_jsonl(tmp_path / "mine.jsonl", numbered_rows(SAMPLED_TRAINING_ROWS)[::625])
    with corpus_of(numbered_file(tmp_path, SAMPLED_TRAINING_ROWS), tokenizer, validation=mine) as corpus:
        trained = {one.group for one in take(corpus.training({"a": 1}), SAMPLED_TRAINING_ROWS)}
        assert len(trained) == SAMPLED_TRAINING_ROWS - 40 - len(held(corpus, "test"))
        assert trained.isdisjoint(one.group for one in held(corpus, "validation"))


def test_a_given_row_is_kept_out_of_a_source_that_is_grouped_by_a_column(tmp_path, tokenizer):
    rows = [row | {"shop": number % 25} for number, row in enumerate(numbered_rows(100))]
    source = {"path": write_jsonl(tmp_path / "a.jsonl", rows), "group": "shop"}
    mine = write_jsonl(tmp_path / "mine.jsonl", numbered_rows(10))
    with corpus_of(source, tokenizer, validation=mine) as corpus:
        trained = {one.tokens.ids.tobytes() for one in take(corpus.training({"a": 1}), 200)}
        assert trained.isdisjoint(one.tokens.ids.tobytes() for one in held(corpus, "validation"))
        assert len(trained) == 90 - len(held(corpus, "test"))


def test_training_data_that_is_all_in_a_given_set_is_refused(tmp_path, tokenizer):
    with pytest.raises(InputError, match="Every prompt of a is also in the validation or test data"):
        corpus_of(path := numbered_file(tmp_path, 30), tokenizer, validation=path)


@pytest.mark.parametrize("shared", [20, 30])
def test_validation_rows_do_not_count_in_the_test(shared, tmp_path, tokenizer, caplog):
    sets = {"validation": numbered_rows(shared, "b"), "test": numbered_rows(30, "b")}
    paths = {split: write_jsonl(tmp_path / f"{split}.jsonl", rows) for split, rows in sets.items()}
    with corpus_of(numbered_file(tmp_path, 50), tokenizer, **paths) as corpus:
        assert (len(held(corpus, "validation")), len(held(corpus, "test"))) == (shared, 30 - shared)
        corpus.report()
    assert f"{shared} of the 30 test examples" in caplog.text


def test_prompts_that_differ_in_case_spacing_or_punctuation_share_a_split(tmp_path, tokenizer):
    prompts = [
        form.format(i) for i in range(200) for form in ("Where is {} ?", "where  is {}", "WHERE IS {}.")
    ]
    rows = [{"ask": prompt, "completion": "Here."} for prompt in prompts]
    source = {"path": write_jsonl(tmp_path / "a.jsonl", rows), "prompt": "Q: {ask}\nA:"}
    with corpus_of(source, tokenizer) as corpus:
        splits = [split for _, split, _ in corpus.in_file_order()]
    assert splits[::3] == splits[1::3] == splits[2::3] and splits.count("test") == 60


def test_closing_quotes_dashes_and_invisible_spaces_do_not_part_prompts():
    twins = ['Say "tide"', 'Say "tide', 'Say "tide?”', 'Say "tide -', 'Say\u200b "tide']
    assert len(set(map(group_of, twins))) == 1 and group_of("-5") != group_of("5")


def test_a_huge_given_set_is_sampled_and_the_user_told(tmp_path, tokenizer, caplog):
    with corpus_of(
        numbered_file(tmp_path, 50),
        tokenizer,
        test=numbered_file(tmp_path, SAMPLED_GIVEN_OR_LABELLED_ROWS, "b"),
    ) as corpus:
        corpus.report()
        assert 0 < len(held(corpus, "test")) < 10_000
    assert "b is too large to score whole" in caplog.text


def test_given_sets_are_weighed_by_their_own_weights(tmp_path, tokenizer):
    given = [
        {"path": numbered_file(tmp_path, 5, tag), "weight": weight}
        for tag, weight in zip("bcd", [3, 1, 0], strict=True)
    ]
    with corpus_of(numbered_file(tmp_path, 50), tokenizer, validation=given) as corpus:
        assert corpus.held_out_weights("validation") == {"b": 0.75, "c": 0.25}
        assert corpus.held_out("validation").keys() == {"b", "c"}


@given(st.integers(0, 2**32))
def test_a_source_that_the_thresholds_miss_is_scored_too(seed):
    rng = random.Random(seed)
    sizes = {"large": 400, "small": 12, "tiny": 3}
    groups = {name: Counter(rng.getrandbits(64) for _ in range(size)) for name, size in sizes.items()}
    chosen = choose_holdout(groups, ["validation", "test"])
    assert all(own.keys() & chosen["validation"] for own in groups.values())
    assert groups["small"].keys() & chosen["test"]


def test_the_holdout_is_the_same_from_few_files_and_from_many(tmp_path, tokenizer):
    rows, found = numbered_rows(3000), []
    for files in (3, 300):
        (folder := tmp_path / str(files) / "a").mkdir(parents=True)
        for number in range(files):
            write_jsonl(
                folder / f"{number:03}.jsonl", rows[number * 3000 // files : (number + 1) * 3000 // files]
            )
        with corpus_of(folder, tokenizer) as corpus:
            found.append([example.group for example in held(corpus, "validation")])
    assert found[0] == found[1] and len(found[0]) == 200
