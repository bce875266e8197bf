"""Whole studies with several trials in a pass, and with one trial on several processes."""

import logging
import os
import signal
import threading
import time

import psutil
import pytest
from studies import small_study

import tunestream
from tunestream.cli import main
from tunestream.store import checkpoint
from tunestream.train.shared_pass import SharedPass

TRIED = [{"learning_rate": 3e-3}, {"learning_rate": 1e-3, "lora_rank": 4}, {"batch_size": 4}]


def study_of(model_folder, folder, **keys):
    search = {"lora_rank": [4, 8, 16, 32, 64], "batch_size": [2, 4], "length": {"low": "1500 tokens"}}
    keys["train"] = {"length": None}
    return small_study(model_folder, folder, **{"try": TRIED, "search": search, "budget": "5x"} | keys)


def assert_same_curves(ours, theirs):
    """Of the default and the given configurations, at the steps where both studies scored them."""
    own, others = (
        {(str(trial.params), step): value for trial in result.trials[:4] for step, value in trial.curve}
        for result in (ours, theirs)
    )
    assert len(common := own.keys() & others.keys()) >= 5
    assert {key: own[key] for key in common} == pytest.approx({key: others[key] for key in common}, rel=1e-4)


@pytest.fixture(scope="module")
def alone(model_folder, tmp_path_factory):
    return tunestream.run(study_of(model_folder, tmp_path_factory.mktemp("alone")), progress=False)


def test_trials_share_passes_also_after_an_interrupt_and_while_one_is_saved(
    alone, model_folder, tmp_path, monkeypatch
):
    sizes, one, save, during_saves = [], SharedPass._pass, checkpoint.save, []

    def interrupted_once(self, shares, stack):
        sizes.append(len(shares))
        if len(sizes) == 6:
            raise KeyboardInterrupt
        one(self, shares, stack)

    def slow_once(*arguments, **options):
        if threading.current_thread() is not threading.main_thread() and not any(during_saves):
            before = len(sizes)
            time.sleep(0.4)
            during_saves.append(len(sizes) - before)
        return save(*arguments, **options)

    monkeypatch.setattr(SharedPass, "_pass", interrupted_once)
    monkeypatch.setattr(checkpoint, "save", slow_once)
    study = study_of(model_folder, tmp_path, trials_per_pass=4)
    with pytest.raises(KeyboardInterrupt):
        tunestream.run(study, progress=False)
    result = tunestream.run(study, progress=False)
    assert max(sizes) == 4 and any(during_saves) and result.tokens <= 5 * 1500
    assert_same_curves(result, alone)


def test_trials_that_cannot_share_a_pass_run_alone_and_say_why(model_folder, tmp_path, caplog):
    study = small_study(model_folder, tmp_path, trials_per_pass=4, budget="1x", train={"method": "full"})
    assert tunestream.run(study, progress=False).best
    assert "can't share a pass with method=full" in caplog.text


def test_a_rank_that_dies_costs_one_segment_and_one_process_goes_on_from_its_checkpoints(
    alone, model_folder, tmp_path, caplog
):
    study, done = (
        study_of(model_folder, tmp_path, gpus_per_trial=2, shard=True, budget="2x"),
        threading.Event(),
    )

    def kill_a_workers_rank():
        while not done.wait(0.02) and not any((tmp_path / "out" / "checkpoints").glob("trial-*")):
            pass
        for worker in psutil.Process().children():
            for rank in worker.children():
                if "ranks.follower" in " ".join(rank.cmdline()):
                    os.kill(rank.pid, signal.SIGKILL)

    threading.Thread(target=kill_a_workers_rank, daemon=True).start()
    with caplog.at_level(logging.WARNING):
        try:
            first = tunestream.run(study, progress=False)
        finally:
            done.set()
    assert caplog.text.count("runs its segment again") == 1 and "died or hung" in caplog.text
    assert first.base.test == pytest.approx(alone.base.test) and "failed" not in {
        t.state for t in first.trials
    }
    result = tunestream.run(study | {"gpus_per_trial": 1, "shard": None, "budget": "5x"}, progress=False)
    assert any(result.trials[trial.number].step > trial.step for trial in first.trials)
    assert_same_curves(result, alone)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("--gpus-per-trial 64 device=auto", "it is 64, and PyTorch finds"),
        ("gpus_per_trial=2 trials_per_pass=2", "Keep one of the two"),
        ("shard=true", "Set gpus_per_trial"),
        ("gpus_per_trial=2 shard=true train.method=full", "can't be sharded with train.method=full"),
        ("trials_per_pass=0", "trials_per_pass"),
        ("trials_per_pass=many", "a number, or auto"),
    ],
)
def test_what_cannot_work_is_refused(model_folder, tmp_path, capsys, settings, message):
    study = small_study(model_folder, tmp_path)
    flags = ["--model", study["model"], "--data", study["data"], "--out", study["out"], "device=cpu"]
    assert main(["run", *flags, *settings.split()]) == 2
    assert message in " ".join(capsys.readouterr().err.split())
