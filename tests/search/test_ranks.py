import numpy as np

from tunestream.search.ranks import duplicates, rank_correlation, scores

NAN = np.nan


def order(values, failed=()):
    return list(np.argsort(scores(np.array(values), np.isin(range(len(values)), failed)), kind="stable"))


def test_a_later_rung_reorders_the_trials_that_reached_it_and_no_others():
    assert order([[1, 9], [2, 8], [3, NAN], [4, NAN]]) == [1, 0, 2, 3]


def test_a_trial_that_diverged_late_is_the_worst_however_well_it_began():
    assert order([[1, NAN], [2, 1], [3, 2], [4, NAN]], failed=[0]) == [1, 2, 3, 0]


def test_a_trial_that_never_paused_is_placed_by_its_final_value():
    assert order([[NAN, 2], [5, 1], [6, 3], [7, NAN]]) == [1, 0, 2, 3]


def test_rank_correlation_is_exact_and_zero_for_equal_values():
    assert rank_correlation(np.arange(5.0), np.array([4.0, 1, 2, np.inf, 0])) == -0.3
    assert rank_correlation(np.arange(5.0), np.full(5, np.inf)) == 0


def test_ties_mean_the_same_behaviour_until_tied_trials_part():
    promoted = np.array([True, True, False, False])
    assert list(duplicates(np.array([[1, 5], [1, 5], [1, NAN], [2, NAN]]), 0, promoted)) == [0, 0, 1, 0]
    assert not duplicates(np.array([[1, 5], [1, 6], [1, NAN], [2, NAN]]), 0, promoted).any()
