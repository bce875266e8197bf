import json

import numpy as np
import pytest
from report_studies import scores, scripted, tuned

from tunestream.store.records import Conclusion
from tunestream.verdict import Confirmation, Evidence, draw_verdict
from tunestream.verdict.sentence import verdict_of

HARDNESS = np.random.default_rng(0).gamma(4, 0.5, 100)


def model(offset, seed=0, count=100):
    noise = np.random.default_rng(seed).normal(0, 0.1, count)
    return scores(HARDNESS[:count] + offset + noise - noise.mean())


def verdict(best=-0.2, *, curves=({100: 2.0}, {100: 1.9}), test=None, validation=None, others=(), **study):
    found = {"base": model(1, 1), "default": model(0, 2), "best": model(best, 3)}
    confirmations = [
        Confirmation(seed, None if offset is None else model(offset, 3), model(0, 2))
        for seed, offset in enumerate(others, 1)
    ]
    evidence = Evidence(validation or found, found if test is None else test, confirmations)
    draw_verdict(scripted(curves, **{"metric": "loss"} | study), evidence, drawn := Conclusion(), seed=0)
    sections = drawn.as_json()
    json.dumps(sections, allow_nan=False)
    assert sections["verdict"].endswith(".") and ". " not in sections["verdict"]
    return sections


@pytest.mark.parametrize(
    ("offset", "outcome", "words"),
    [
        (
            -0.2,
            "real",
            "is real: the winner beats the default by 0.20 in test loss (95% interval 0.17 to 0.23)",
        ),
        (-0.005, "noise", "The gain is within noise"),
        (0.005, "noise", "The difference is within noise: the winner trails the default by 0.0050"),
        (
            0.2,
            "worse",
            "did not help: the winner trails the default by 0.20 in test loss (95% interval 0.17 to",
        ),
    ],
)
def test_one_sentence_says_whether_the_gain_is_real(offset, outcome, words):
    sections = verdict(offset)
    assert sections["outcome"] == outcome and words in sections["verdict"]
    assert sections["gain"]["value"] == pytest.approx(-offset)
    assert sections["gain"]["value"] == sections["default"]["test"] - sections["best"]["test"]
    assert sections["gain_over_base"]["low"] < 1 - offset < sections["gain_over_base"]["high"]


def test_a_winner_without_the_weights_of_its_first_run_gets_no_tuning_gain():
    best = model(-0.2, 3)
    sections = verdict(test={"base": model(1, 1), "default": model(0, 2), "best": best, "one_run": best})
    assert (
        sections.get("tuning_gain") is sections.get("length_gain") is None and sections["outcome"] == "real"
    )


@pytest.mark.parametrize(("others", "words"), [([{10: 3.0}], "did not help"), ([], "Nothing was tuned")])
def test_a_default_that_wins_gains_nothing_and_is_compared_with_the_base(others, words):
    default = model(0)
    found = {"base": model(1, 1), "default": default, "best": default}
    sections = verdict(curves=[{100: 2.0}, *others], validation=found, test=found)
    assert sections["gain"] == {"value": 0, "low": 0, "high": 0}
    assert words in sections["verdict"] and "beats the base model by 1.0" in sections["verdict"]


def test_a_winner_behind_the_base_model_is_owned_up_to():
    found = {"base": model(-1, 1), "default": model(0, 2), "best": model(-0.2, 3)}
    sentence = verdict(test=found)["verdict"]
    assert "is real" in sentence and "; but the winner trails the base model by 0.80" in sentence
    assert "base model" not in verdict()["verdict"]


def test_there_is_no_gain_over_a_default_that_diverged():
    found = {"base": model(1, 1), "best": model(0)}
    sections = verdict(curves=[{40: None}, {100: 2.0}], validation=found, test=found)
    assert sections["gain"] is None and sections["default"]["test"] is None
    assert "default configuration diverged" in sections["verdict"] and "base model" in sections["verdict"]


def test_without_a_test_set_no_gain_is_claimed():
    sections = verdict(test={})
    assert sections["gain"] is None and sections["outcome"] == "untested"
    assert "validation set, which chose it" in sections["verdict"]


def test_a_score_that_is_not_a_number_gives_no_interval():
    sections = verdict(test={"base": model(1), "default": model(np.nan), "best": model(0)})
    assert sections["gain"] is None and sections["gain_over_base"]["value"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("others", "outcome", "words"),
    [
        ([-0.19, -0.21], "real", "and with 2 other seeds by 0.20"),
        ([0.02, -0.03], "unconfirmed", "may be a lucky seed's"),
        ([-0.05], "unconfirmed", "with 1 other seed the gain is 0.050"),
        ([-0.2, None], "unconfirmed", "diverged with 1 of 2 other seeds"),
    ],
)
def test_a_lucky_seed_is_not_sold_as_a_better_recipe(others, outcome, words):
    sections = verdict(others=others)
    assert sections["outcome"] == outcome and words in sections["verdict"]
    assert sections["gain"]["value"] == pytest.approx(0.2)
    assert [run["seed"] for run in sections["confirm"]["runs"]] == list(range(1, len(others) + 1))


def advice(**options):
    return " ".join(verdict(**options)["advice"])


@pytest.mark.parametrize(
    ("metric", "best", "is_solved"),
    [("loss", 0.0, True), ("loss", 2e-4, True), ("loss", 0.05, False), ("accuracy", 1.0, True)],
)
def test_a_perfect_score_is_not_told_to_search_further(metric, best, is_solved):
    curves = [{100: 0.3}, {100: best}, {10: 0.5}]
    direction = "minimize" if metric == "loss" else "maximize"
    params = [{"lr": 1e-3}, {"lr": 1e-1}, {"lr": 1e-4}]
    said = advice(curves=curves, params=params, metric=metric, direction=direction)
    assert ("nothing to gain" in said, "Search further out" in said) == (is_solved, not is_solved)


def test_a_sound_study_gets_no_advice():
    assert advice(curves=[{100: 2.0}, {10: 2.5, 30: 1.91, 100: 1.9}, {10: 2.7}]) == ""


def test_a_best_value_at_an_edge_is_named_unless_nothing_lies_beyond():
    space = {"lr": {"low": 1e-5, "high": 1e-3, "log": True}, "batch_size": [1, 2, 4], "warmup": [0, 0.1, 0.2]}
    params = [{"lr": lr, "batch_size": 1, "warmup": 0} for lr in (1e-4, 1e-3, 1e-5)]
    said = advice(curves=[{100: 2.0}, {100: 1.9}, {10: 3.0}], space=space, params=params)
    assert "edge of its range: lr 1e-3 (high end of 1e-5 to 1e-3)." in said


def test_a_loss_that_was_still_falling_asks_for_a_longer_run():
    said = advice(curves=[{100: 2.0}, {10: 2.5, 50: 2.2, 100: 1.9}])
    assert "still falling" in said and 'train.length="2 epochs"' in said


def test_a_fall_from_early_in_the_run_says_nothing_of_its_end():
    assert advice(curves=[{100: 2.0}, {8: 3.5, 100: 1.9}]) == ""


def test_a_curve_that_has_levelled_off_does_not():
    assert advice(curves=[{100: 2.0}, {10: 4.0, 50: 1.95, 100: 1.9}]) == ""


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("winner", [{10: 2.1, 30: 1.7, 100: 1.9}, {100: 1.8}])
def test_overfitting_is_told_with_the_length_that_was_best(sign, winner):
    curves = [{100: 2.0}, winner, {10: 2.1, 30: 1.71, 100: 2.4}]
    curves = [{step: sign * value for step, value in curve.items()} for curve in curves]
    said = advice(curves=curves, direction="minimize" if sign > 0 else "maximize")
    assert "overfits" in said and 'train.length="0.3 epochs"' in said and "still" not in said


def test_a_wobble_of_an_accuracy_is_not_overfitting():
    curves = [{100: 0.6}, {30: 0.72, 100: 0.70}]
    assert "overfits" not in advice(curves=curves, direction="maximize", metric="accuracy")


@pytest.mark.parametrize(("count", "lead"), [(8, 0.5), (100, 0.005)])
def test_a_validation_set_that_cannot_tell_trials_apart_is_named(count, lead):
    found = {"base": model(1, 1, count), "default": model(0, 2, count), "best": model(-lead, 3, count)}
    assert f"of {count} prompts, is too small to tell trials apart" in advice(validation=found)


def test_a_model_that_training_made_worse_is_not_passed_over():
    assert "worse than the base model" in advice(
        test={"base": model(-1), "default": model(0), "best": model(0)}
    )


def test_a_study_of_tune_gets_its_values_and_no_claim():
    result = tuned()
    outcome, sentence = verdict_of(result)
    assert outcome == "untested" and sentence.startswith(f"Trial {result.best.trial} is the best of")
    assert f"{result.best.value:.3f} against {result.default.value:.3f} for the default" in sentence
