"""Faults that last a while, and failures that are the trial's own."""

import asyncio
import ctypes
import errno
import json
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import psutil
import pytest
from objectives import SPACE, STEPS, history, tune, unbroken_value, wait_until, walk

import tunestream
from tunestream import TunestreamError


def failed(result):
    return [trial.number for trial in result.trials if trial.state == "failed"]


def needing(path, where, gone_at):
    """An objective that reads a file, which goes away when that trial begins."""

    def objective(trial):
        if trial.number == gone_at:
            path.unlink(missing_ok=True)
        if where == "before":
            path.read_text()
        value = walk(trial, lambda trial, step: where == "inside" and step == 1 and path.read_text())
        if where == "after":
            path.read_text()
        return value

    return objective


@pytest.mark.parametrize("where", ["before", "inside", "after"])
@pytest.mark.parametrize("gone_at", [1, 5])
def test_an_outage_stops_the_study_and_costs_it_nothing(where, gone_at, tmp_path):
    data, out = tmp_path / "data", tmp_path / "study"
    data.touch()
    for _ in range(2):
        with pytest.raises(TunestreamError, match=r"(?s)worked before.*FileNotFoundError.*same command"):
            tune(needing(data, where, gone_at), out=out)
        assert tunestream.load(out).status == "interrupted" and not failed(tunestream.load(out))
    data.touch()
    assert history(tune(needing(data, where, None), out=out)) == history(tune())


def test_an_outage_stops_several_workers_too(tmp_path):
    data, out = tmp_path / "data", tmp_path / "study"
    data.touch()
    with pytest.raises(TunestreamError, match="worked before"):
        tune(needing(data, "before", 4), out=out, workers=2)
    assert not failed(tunestream.load(out))


@pytest.mark.parametrize("where", ["before", "after"])
def test_an_outage_of_one_choice_stops_the_study_too(where, tmp_path):
    space, seen = SPACE | {"data": {"choices": ["a", "b"], "prior": "a"}}, set()

    def objective(trial, is_gone=True):
        value = walk(trial) if where == "after" else None
        if trial.params["data"] == "b":
            if is_gone and len(seen) >= 2:
                raise FileNotFoundError("b")
            seen.add(trial.number)
        return (value or walk(trial)) - (trial.params["data"] == "b")

    with pytest.raises(TunestreamError, match="worked before"):
        tune(objective, space, out=tmp_path)
    assert not failed(tunestream.load(tmp_path))
    mended = partial(objective, is_gone=False)
    assert history(tune(mended, space, out=tmp_path)) == history(tune(mended, space))


def test_a_passing_fault_leaves_no_trace():
    calls = []

    def objective(trial):
        calls.append(trial.number)
        if len(calls) in (3, 7, 8):
            raise ConnectionResetError
        return walk(trial)

    assert history(tune(objective)) == history(tune())


@pytest.mark.parametrize("at_step", [0, 1, 12])
def test_a_region_that_fails_takes_only_its_own_trials(at_step):
    def objective(trial):
        return walk(trial, lambda trial, step: trial.params["x"] < 0.5 and step == at_step and 1 / 0)

    result = tune(objective, budget="15x")
    assert failed(result) and all(result.trials[n].params["x"] < 0.5 for n in failed(result))
    assert result.best.value == unbroken_value(result.best.params) and result.steps_spent > 13 * STEPS


def test_a_kind_of_failure_is_checked_once_and_then_only_where_it_comes_in_a_row():
    calls = []

    def objective(trial):
        calls.append(trial.number)
        return 1 / (trial.number % 2 == 0) * trial.params["x"]

    result = tune(objective, steps=1, budget="20x")
    assert len(failed(result)) == 10 and len(calls) == 20 + 3


def test_an_outage_that_looks_like_a_region_is_still_noticed(tmp_path):
    calls = []

    def objective(trial):
        calls.append(trial.number)
        return 1 / (trial.number != 2 and len(calls) < 10) * trial.params["x"]

    with pytest.raises(TunestreamError, match="worked before"):
        tune(objective, steps=1, budget="100x", out=tmp_path)
    assert len(failed(tunestream.load(tmp_path))) <= 4


def test_a_check_leaves_the_winners_own_files_as_they_were(tmp_path):
    def objective(trial):
        value = walk(trial) / (trial.number == 0)
        (tmp_path / str(trial.number)).write_text(str(trial.stop))
        return value

    assert tune(objective, budget="2x").best.trial == 0
    assert (tmp_path / "0").read_text() == str(STEPS)


@pytest.mark.parametrize(
    "error",
    [
        SystemExit(0),
        asyncio.CancelledError(),
        RuntimeError("unable to write to file </torch_1_2>: No space left on device (28)"),
        OSError(errno.ENOSPC, "No space left on device"),
        OSError(errno.ENOSPC, "No space left on device", "/dev/shm/torch_1"),
        BrokenPipeError(errno.EPIPE, "Broken pipe"),
    ],
    ids=repr,
)
def test_what_only_looks_like_the_end_of_the_study_fails_one_trial(error):
    def objective(trial):
        if trial.number == 2:
            raise error
        return walk(trial)

    result = tune(objective)
    assert failed(result) == [2] and type(error).__name__ in result.trials[2].cause


def test_an_objective_that_always_exits_is_told_to_return():
    with pytest.raises(TunestreamError, match="must return its score"):
        tune(lambda trial: sys.exit(0))


def test_the_programs_own_signal_handler_may_still_exit():
    before = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
    try:
        with pytest.raises(SystemExit, match="7"):
            tune(lambda trial: signal.raise_signal(signal.SIGUSR1))
    finally:
        signal.signal(signal.SIGUSR1, before)


PRINTING = """
import sys
from objectives import tune, walk
def objective(trial):
    if trial.number == 3:
        print("ready", flush=True)
        sys.stdin.read()
    return walk(trial, lambda trial, step: print("x" * 1000))
tune(objective, out=sys.argv[1])
"""


def test_a_closed_pipe_costs_no_trial(tmp_path):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-c", PRINTING, tmp_path], cwd=Path(__file__).parents[1], **pipes
    ) as study:
        assert b"ready\n" in iter(study.stdout.readline, b"")
        study.stdout.close()
        study.stdin.close()
        assert b"pipe or terminal that was closed" in study.stderr.read()
    assert history(tune(out=tmp_path)) == history(tune())


@pytest.mark.parametrize("fault", ["raises", "dies"])
def test_a_slot_whose_workers_always_fail_is_retired(fault, monkeypatch, caplog):
    def objective(trial):
        if os.environ["CUDA_VISIBLE_DEVICES"] == "0":
            if fault == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            raise RuntimeError("CUDA error: uncorrectable ECC error")
        return walk(trial, lambda trial, step: time.sleep(0.01))

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    result = tune(objective, workers=2)
    assert not failed(result) and result.trials[0].state == "finished"
    assert caplog.text.count("Worker 0 fails what worked before") == 1


def test_a_trial_that_spoils_its_worker_fails_alone(monkeypatch):
    def objective(trial):
        if trial.number == 2 or os.environ.get("SPOILT"):
            os.environ["SPOILT"] = "1"
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return walk(trial)

    assert failed(tune(objective, timeout=60)) == [2]
    monkeypatch.setenv("SPOILT", "")
    with pytest.raises(TunestreamError, match=r"spoiled this process.*set a timeout"):
        tune(objective)


def test_a_hang_in_native_code_fails_its_trial_at_the_timeout():
    def objective(trial):
        while trial.number == 2:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            ctypes.PyDLL(None).sleep(3600)
        return walk(trial)

    before = psutil.Process().children()
    result = tune(objective, timeout="1s")
    assert failed(result) == [2] and "longer than the timeout of 1 s" in result.trials[2].cause
    assert psutil.Process().children() == before


def test_an_objective_that_cannot_be_pickled_is_interrupted_in_place():
    lock, hangs = threading.Lock(), [4]

    def objective(trial):
        if trial.number in hangs:
            hangs.remove(trial.number)
            with lock:
                lock.acquire()
        return walk(trial)

    assert history(tune(objective, timeout=1)) == history(tune()) and not hangs


def test_a_time_budget_ends_a_hang_with_one_worker(tmp_path, caplog):
    def objective(trial):
        if trial.number == 1:
            time.sleep(3600)
        return walk(trial)

    result = tune(objective, budget="2s", out=tmp_path)
    assert result.best.trial == 0 and not failed(result)
    assert "trial 1 seems to hang" in caplog.text


def test_under_a_time_budget_the_objective_keeps_the_callers_connections_and_event_loop():
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    with closing(sqlite3.connect(":memory:")) as database, closing(loop):

        def objective(trial):
            asyncio.get_event_loop().run_until_complete(asyncio.sleep(0))
            return database.execute("SELECT ?", [trial.params["x"]]).fetchone()[0]

        result = tune(objective, {"x": [1, 2]}, steps=1, budget="1h")
    asyncio.set_event_loop(None)
    assert result.best.value == 1 and not failed(result)


DEADLOCKING = """
import ctypes, sys
from objectives import tune, walk
def deadlock():  # No signal ends it.
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)
tune(lambda trial: deadlock() if trial.number == 2 else walk(trial), budget="2s", out=sys.argv[1])
"""


def test_a_hang_in_native_code_ends_the_process_shows_where_and_leaves_the_result(tmp_path):
    command = [sys.executable, "-c", DEADLOCKING, tmp_path]
    ended = subprocess.run(
        command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=300
    )
    assert ended.returncode == 1 and "in deadlock" in ended.stderr and "give a timeout" in ended.stderr
    written = json.loads((tmp_path / "result.json").read_text())
    assert written["best"]["value"] == unbroken_value(written["best"]["params"])
    assert tune(budget="2s", out=tmp_path).status == "finished"


def test_ctrl_c_stops_an_objective_under_a_time_budget():
    cleaned = threading.Event()

    def objective(trial):
        try:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            wait_until(lambda: False)
        finally:
            cleaned.set()

    with pytest.raises(KeyboardInterrupt):
        tune(objective, budget="1h")
    assert cleaned.wait(60)
