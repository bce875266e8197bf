"""The interval of a gain, held against simulations in which the truth is known."""

import numpy as np
import pytest
from report_studies import scores

from tunestream.migrations.tasks import FORMULAS
from tunestream.search.ranking import Ranking
from tunestream.train.scores import Formula, Scores
from tunestream.verdict import bootstrap
from tunestream.verdict.bootstrap import paired_gain, with_seed_noise


def losses(rng, prompts, answers=1, gain=0.05, noise=0.2):
    """Prompts differ far more than models do, and the answers to one prompt share their luck."""
    groups = np.repeat(np.arange(prompts), answers)
    default = rng.gamma(4, 0.5, prompts)[groups]
    best = default - gain + noise * (rng.normal(size=prompts)[groups] + 0.3 * rng.normal(size=len(groups)))
    return best, default, np.ceil(rng.lognormal(3.5, 0.6, len(groups))), groups


def one_source(rng, prompts, answers=1, grouped=True):
    best, default, tokens, groups = losses(rng, prompts, answers)
    layout = {"tokens": {"data": tokens}, "groups": {"data": groups} if grouped else None}
    return scores(best, **layout), scores(default, **layout), 0.05


def two_sources(rng):
    large, small = losses(rng, 150, gain=0.1), losses(rng, 8, gain=-0.02)
    layout = {"tokens": {"large": large[2], "small": small[2]}}
    return *(scores({"large": large[i], "small": small[i]}, **layout) for i in (0, 1)), 0.04


def accuracies(rng):
    hardness = rng.random(200)
    best, default = (np.where(rng.random(200) < 0.2, rng.random(200), hardness) < p for p in (0.75, 0.7))
    return scores(best, metric="accuracy"), scores(default, metric="accuracy"), 0.05


def coverage(simulate, studies=400):
    rng, covered = np.random.default_rng(0), 0
    for seed in range(studies):
        best, default, truth = simulate(rng)
        gain = paired_gain([(best, default)], Ranking(best.formula.direction), seed=seed)
        covered += gain.low <= truth <= gain.high
    return covered / studies


SIMULATIONS = {
    "loss, 200 prompts": lambda rng: one_source(rng, 200),
    "loss, 10 prompts": lambda rng: one_source(rng, 10),
    "loss, 40 prompts of 8 answers": lambda rng: one_source(rng, 40, 8),
    "loss, sources of 150 and 8 prompts": two_sources,
    "accuracy, 200 prompts": accuracies,
}


@pytest.mark.parametrize("name", SIMULATIONS)
def test_the_interval_covers_the_truth_about_95_times_in_100(name):
    print(f"{name}: {(covered := coverage(SIMULATIONS[name], 1000)):.1%}")
    assert 0.925 <= covered <= 0.975


def test_resampling_answers_rather_than_prompts_would_cover_far_less():
    assert coverage(lambda rng: one_source(rng, 40, 8, grouped=False), 100) < 0.75


def test_the_interval_over_seeds_covers_the_recipes_true_gain(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 500)
    rng, covered = np.random.default_rng(0), 0
    for seed in range(300):
        best, default, *_ = losses(rng, 60)
        first, *others = [(scores(best + rng.normal(0, 0.1)), scores(default)) for _ in range(4)]
        gains = [theirs.value - ours.value for ours, theirs in (first, *others)]
        gain = with_seed_noise(paired_gain(others, Ranking(), seed=seed), gains, len(others))
        covered += gain.low <= 0.05 <= gain.high
    assert 0.91 <= covered / 300 <= 0.99


@pytest.mark.parametrize("maximize", [False, True])
def test_a_positive_gain_is_better_in_either_direction(maximize):
    low = np.random.default_rng(0).random(50)
    higher, lower = scores(low + 0.1), scores(low)
    gain = paired_gain(
        [(higher, lower) if maximize else (lower, higher)],
        Ranking("maximize" if maximize else "minimize"),
        seed=0,
    )
    assert (gain.low, gain.value, gain.high) == pytest.approx((0.1, 0.1, 0.1))


def test_a_prompt_that_two_sources_share_counts_once():
    best, default, *_ = losses(np.random.default_rng(0), 100)
    groups = {"a": range(100), "b": range(100)}
    twice = [scores({"a": values, "b": values}, groups=groups) for values in (best, default)]
    double = paired_gain([twice], Ranking(), seed=0)
    single = paired_gain([(scores(best), scores(default))], Ranking(), seed=0)
    assert double.high - double.low == pytest.approx(single.high - single.low, rel=0.02)


def test_a_handful_of_wins_is_no_proof():
    gain = paired_gain([(scores([1] * 5), scores([0] * 5))], Ranking("maximize"), seed=0)
    assert gain.value == 1 and not gain.is_real


def test_one_prompt_gives_no_interval():
    gain = paired_gain([(scores([1.0]), scores([2.0]))], Ranking(), seed=0)
    assert (gain.value, gain.low, gain.high) == (1, None, None)


def test_macro_f1_is_computed_anew_in_each_resample():
    from sklearn.metrics import f1_score

    rng = np.random.default_rng(0)
    truth = rng.integers(5, size=150)
    said = [np.where(rng.random(150) < right, truth, rng.integers(5, size=150)) for right in (0.8, 0.4)]

    def f1(labels):
        ours, true = np.eye(5)[labels], np.eye(5)[truth]
        counts = {"data": np.hstack([2 * ours * true, ours + true])}
        return Scores(Formula("maximize"), counts, {"data": np.arange(150, dtype=np.uint64)}, {"data": 1})

    gain = paired_gain([tuple(map(f1, said))], Ranking("maximize"), seed=0)
    best, default = (f1_score(truth, labels, average="macro") for labels in said)
    assert gain.value == pytest.approx(best - default)
    assert 0.05 < gain.value - gain.low < 0.15 and 0.05 < gain.high - gain.value < 0.15


def test_macro_f1_takes_three_numbers_an_example_however_many_classes_there_are():
    from sklearn.metrics import f1_score

    rng, classes = np.random.default_rng(0), 300
    true = rng.integers(classes, size=400)
    guesses = [
        np.where(rng.random(400) < share, true, rng.integers(classes, size=400)) for share in (0.8, 0.5)
    ]
    one_hot = np.eye(classes)
    short = [np.column_stack([said, true, np.full(400, classes)]) for said in guesses]
    whole = [
        np.hstack([2 * one_hot[said] * one_hot[true], one_hot[said] + one_hot[true]]) for said in guesses
    ]

    def gain(*counts):
        pair = tuple(
            Scores(FORMULAS["macro_f1"], {"a": rows}, {"a": np.arange(400) // 2}, {}) for rows in counts
        )
        found = paired_gain([pair], Ranking("maximize"), 0)
        return pytest.approx([found.value, found.low, found.high])

    ours, theirs = (f1_score(true, said, average="macro") for said in guesses)
    assert gain(*short).expected[0] == pytest.approx(ours - theirs)
    # Format 1 stored a column for each class.
    assert gain(*short).expected == gain(*whole) and gain(short[0], whole[1]).expected == gain(*whole)
