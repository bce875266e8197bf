"""Wrong training rows are found, listed and left out."""

import json
import math
import random

import numpy as np
import pytest
import torch
from tiny import save_tiny_model, write_jsonl
from training import network_for

import tunestream
from tunestream.config.load import load_study
from tunestream.finetune.candidates import prepared_candidates
from tunestream.finetune.context import TrainingContext
from tunestream.finetune.suspects import threshold
from tunestream.store.folder import StudyFolder
from tunestream.tasks.critics import of_answers, of_preferences
from tunestream.text.examples import Example, Tokens
from tunestream.train.microbatch import MicroBatching

LETTERS = {"red": "ab", "green": "xy", "blue": "17"}


def labelled(count, seed):
    rng = random.Random(seed)
    labels = [rng.choice(list(LETTERS)) for _ in range(count)]
    return [{"text": "".join(rng.choices(LETTERS[label], k=14)), "label": label} for label in labels]


def study_of(folder, model, wrong=(), **keys):
    rows, others = labelled(240, 0), dict(zip(LETTERS, [*list(LETTERS)[1:], "red"], strict=True))
    for number in wrong:
        rows[number - 1]["label"] = others[rows[number - 1]["label"]]
    files = {"data": rows, "validation": labelled(60, 1), "test": labelled(60, 2)}
    study = {role: str(write_jsonl(folder / f"{role}.jsonl", rows)) for role, rows in files.items()}
    return (
        study | {"model": str(model), "task": "classify", "budget": "4x", "out": str(folder / "out")} | keys
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("encoder"), "bert", initializer_range=0.1)


@pytest.fixture(scope="module")
def noisy(model, tmp_path_factory):
    wrong = set(random.Random(3).sample(range(1, 241), 60))
    study = study_of(tmp_path_factory.mktemp("noisy"), model, wrong)
    return study, wrong, tunestream.run(study, progress=False)


def test_wrong_labels_are_listed_by_row_and_the_winner_leaves_them_out(noisy):
    _, wrong, result = noisy
    found = json.loads((result.path / "result.json").read_text())["suspect_rows"]
    rows = {each["row"] for each in found}
    assert {each["source"] for each in found} == {"data"}
    assert len(rows & wrong) >= 54 and len(rows - wrong) <= 6
    assert result.best.params["drop_suspects"] and not result.default.params["drop_suspects"]
    assert result.tuning_gain.low > 0 and result.setup.validation_examples == result.setup.test_examples == 60
    assert ", ".join(map(str, sorted(rows))) in (result.path / "report.html").read_text()


def test_the_replay_names_the_rows_and_trains_the_same_model(noisy, tmp_path):
    best = noisy[2].path / "best"
    (tmp_path / "replay.yaml").write_text(f"{(best / 'study.yaml').read_text()}out: again\n")
    again = tunestream.run(tmp_path / "replay.yaml", progress=False)
    assert again.study["train"]["leave_out"] == {"data": sorted(row["row"] for row in noisy[2].suspect_rows)}
    assert (again.path / "best" / "model.safetensors").read_bytes() == (
        best / "model.safetensors"
    ).read_bytes()


def test_a_study_of_one_run_looks_for_them_once_its_budget_is_raised(noisy, tmp_path):
    study = noisy[0] | {"out": str(tmp_path / "out")}
    assert tunestream.run(study | {"budget": "1x"}, progress=False).suspect_rows == []
    later = tunestream.run(study, progress=False)
    assert later.suspect_rows == noisy[2].suspect_rows and later.best.params["drop_suspects"]
    assert later.default.test == noisy[2].default.test


def test_rows_that_are_left_out_already_are_no_suspects(noisy, tmp_path):
    given = sorted(noisy[1])[:10]
    study = noisy[0] | {"out": str(tmp_path / "out"), "budget": "3x", "train": {"leave_out": {"data": given}}}
    rows = {each["row"] for each in tunestream.run(study, progress=False).suspect_rows}
    assert rows and rows.isdisjoint(given)


def test_a_time_budget_for_several_methods_looks_for_them_too(noisy, tmp_path):
    study = noisy[0] | {"out": str(tmp_path / "out"), "budget": "1h", "search": {"method": ["lora", "full"]}}
    with (
        StudyFolder(tmp_path / "out") as folder,
        prepared_candidates(load_study(study), folder, TrainingContext, timed=True) as candidates,
    ):
        assert all(each.prepared.plan.space.dimensions["drop_suspects"].width for each in candidates)


def test_wrong_labels_in_the_holdout_are_named_as_the_reason_for_keeping_the_suspects(noisy, tmp_path):
    study = {key: value for key, value in noisy[0].items() if key not in ("validation", "test")}
    result = tunestream.run(study | {"out": str(tmp_path / "out"), "budget": "3x"}, progress=False)
    assert result.suspect_rows and not result.best.params["drop_suspects"]
    assert any("Give checked rows as `validation`" in line for line in result.advice)


def test_nothing_is_dropped_from_clean_data(model, tmp_path):
    result = tunestream.run(study_of(tmp_path, model), progress=False)
    assert result.suspect_rows == [] and not any(trial.params["drop_suspects"] for trial in result.trials)


@pytest.mark.parametrize(
    ("train", "said"),
    [
        ({"drop_suspects": True}, "searches it by itself"),
        ({"leave_out": {"dta": [1]}}, 'no source "dta"'),
        ({"leave_out": {"data": [0]}}, "got 0"),
        ({"leave_out": {"data": [241]}}, "has 240 rows, so none is row 241"),
        ({"leave_out": {"data": list(range(1, 241))}}, "no training row of data is left"),
    ],
)
def test_a_filter_that_makes_no_sense_is_refused(model, tmp_path, train, said):
    with pytest.raises(tunestream.InputError, match=said):
        tunestream.run(study_of(tmp_path, model, train=train), progress=False)


@pytest.mark.parametrize(("apart", "wrong", "most_alarms"), [(4, 0, 0), (2, 0, 4), (0, 0, 2), (0, 0.3, 2)])
def test_a_critic_that_sees_no_wrong_rows_or_is_blind_rarely_drops_any(apart, wrong, most_alarms):
    rng = np.random.default_rng(0)
    draws = [rng.normal(size=128) - apart * (rng.random(128) >= wrong) for _ in range(200)]
    assert sum(threshold(scores, rng.normal(size=96)) < math.inf for scores in draws) <= most_alarms


def answered(prompt, answer):
    ids = np.array([*prompt, *answer], np.int32)
    return Tokens(ids, np.arange(len(ids)) >= len(prompt))


def flagged(critic, examples):
    return set(
        np.flatnonzero(critic.score(examples) > threshold(critic.scores, critic.decoys, critic.harm)).tolist()
    )


def test_swapped_preferences_are_found(model_folder):
    rng, pairs = np.random.default_rng(0), []
    for number in range(400):
        sides = [answered([5, 6], rng.integers(low, low + 4, 8)) for low in (10, 50)]
        chosen, rejected = sides[::-1] if number < 80 else sides
        pairs.append(Example("rows", chosen, number, rejected))
    found = flagged(of_preferences(pairs, network_for(model_folder, task="dpo"), MicroBatching(512)), pairs)
    assert len(found ^ set(range(80))) <= 4


def test_answers_to_other_prompts_are_found(model_folder):
    """The model has learned to repeat its prompt's token."""
    base, rng = network_for(model_folder, method="full"), np.random.default_rng(0)
    optimizer = torch.optim.Adam(base.model.requires_grad_().parameters(), 1e-2)
    for _ in range(60):
        with base.running():
            (-base.log_probabilities([answered([5, n], [n] * 3) for n in range(10, 74)]).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    tokens = [(n, rng.integers(10, 74) if row < 40 else n) for row, n in enumerate(rng.integers(10, 74, 128))]
    rows = [Example("rows", answered([5, a], [b] * 3), row) for row, (a, b) in enumerate(tokens)]
    critic = of_answers(rows, base, MicroBatching(512))
    assert np.median(critic.scores[40:]) < np.quantile(critic.scores[:40], 0.1)
    assert len(flagged(critic, rows) ^ set(range(40))) <= 8
