import threading

import pytest
from studies import small_study

import tunestream
from tunestream.finetune.objective import _Segment
from tunestream.store.folder import StudyFolder


def test_a_time_budget_ends_a_hang_and_the_winner_is_still_saved(model_folder, tmp_path, monkeypatch):
    seconds, train_until = StudyFolder.seconds, _Segment.train_until

    def hanging(segment, mark):
        if segment._trial.number == 1:
            monkeypatch.setattr(StudyFolder, "seconds", property(lambda folder: seconds.fget(folder) + 3600))
            threading.Event().wait()
        return train_until(segment, mark)

    once = tunestream.run(
        small_study(model_folder, tmp_path, budget="1x", out=str(tmp_path / "once")), progress=False
    )
    monkeypatch.setattr(_Segment, "train_until", hanging)
    result = tunestream.run(small_study(model_folder, tmp_path, budget="1h"), progress=False)
    assert len(result.trials) == 2 and (result.path / "best" / "adapter_config.json").exists()
    assert (result.base.test, result.best.test) == pytest.approx((once.base.test, once.best.test), rel=1e-4)
