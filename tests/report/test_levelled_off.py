import tunestream
from tunestream.verdict.advice import advice_of


def says_more_is_no_use(objective, width, budget):
    space = {f"x{index}": {"low": -1.0, "high": 1.0} for index in range(width)}
    result = tunestream.tune(lambda trial: objective(trial.params.values()), space, steps=1, budget=budget)
    return any("More budget is unlikely" in line for line in advice_of(result))


def bowl(values):
    return 1 + sum((value - 0.2) ** 2 for value in values)


def test_it_is_said_once_the_best_has_long_been_in_hand():
    assert says_more_is_no_use(bowl, 1, "20x")


def test_it_is_not_said_while_trials_still_gain_or_after_only_a_few():
    assert not says_more_is_no_use(bowl, 8, "30x")
    assert not says_more_is_no_use(bowl, 1, "2x")


def test_a_lucky_first_trial_or_a_large_offset_does_not_pass_for_convergence():
    assert not says_more_is_no_use(bowl, 6, "5x")
    assert not says_more_is_no_use(lambda values: 100 + bowl(values), 6, "10x")
