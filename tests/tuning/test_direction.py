import pytest
from objectives import overfits, tune, walk

from tunestream import InputError


def accuracy(trial):
    return 1 / (1 + walk(trial))


@pytest.mark.parametrize("keep", ["last", "best"])
def test_a_score_that_rises_with_training_is_not_minimised_unasked(tmp_path, keep):
    for _ in range(2):
        with pytest.raises(InputError, match=r'rises with training.*\n.*direction="maximize"'):
            tune(accuracy, out=tmp_path, keep=keep)
    assert tune(accuracy, out=tmp_path, keep=keep, direction="minimize").best


def test_a_loss_that_falls_and_then_rises_is():
    assert tune(overfits, {"rate": {"low": 1.0, "high": 4.0}}, steps=60, budget="10x").best


def test_a_loss_that_rises_and_then_falls_is_too():
    def warms_up(trial):
        list(trial.steps())
        return trial.params["x"] - abs(trial.stop / trial.total_steps - 0.4)

    assert tune(warms_up, steps=50, budget="8x").best
