"""What a time budget pays for, at a given pace: no clock is read here."""

import pytest
from studies import small_study

import tunestream
from tunestream.config.load import load_study
from tunestream.finetune.cost import Throughput
from tunestream.finetune.preparation import open_context, prepare
from tunestream.store.folder import StudyFolder


def prepared(study, monkeypatch, pace):
    monkeypatch.setattr(Throughput, "measure", lambda *_: pace)
    with StudyFolder(None) as folder:
        setup = prepare(open_context(load_study(study), folder), folder, timed=True)
        monkeypatch.setattr(Throughput, "measure", lambda *_: Throughput(1e-9, 1e-9))
        assert (
            prepare(open_context(load_study(study), folder), folder, timed=True).plan.length
            == setup.plan.length
        )
        return setup


@pytest.fixture
def study(model_folder, tmp_path):
    return small_study(model_folder, tmp_path, budget="10h", train={"length": None})


def test_the_default_length_is_one_epoch_where_that_fits(study, monkeypatch):
    setup = prepared(study, monkeypatch, Throughput(0.01, 0.01))
    assert setup.plan.length.full == sum(setup.context.corpus.epoch_tokens().values())


def test_the_default_length_is_shortened_to_fit_and_a_resumed_study_keeps_it(study, monkeypatch, caplog):
    with caplog.at_level("INFO", "tunestream"):
        setup = prepared(study | {"search": {"lora_rank": [4, 8]}}, monkeypatch, Throughput(3.0, 0.01))
    assert 0.5 * 36000 < 5 * setup.plan.length.full * 3.0 + setup.cost.verdict < 1.01 * 36000
    assert "shortened to 0." in caplog.text


def test_a_given_length_is_never_shortened(study, monkeypatch):
    with pytest.raises(tunestream.InputError, match="too small for one full run"):
        prepared(study | {"train": {"length": "10 epochs"}}, monkeypatch, Throughput(3.0, 0.01))


def test_where_only_the_rate_is_searched_the_time_goes_to_longer_runs(study, monkeypatch):
    setup = prepared(study, monkeypatch, Throughput(3.0, 0.01))
    assert setup.plan.length.full == setup.context.sizes.epoch_tokens and setup.plan.length.is_searched
