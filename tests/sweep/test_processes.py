"""No process of a trial outlives it."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import tunestream

STUBBORN = """
import signal
signal.signal(signal.SIGTERM, signal.SIG_IGN)
ready, done = os.pipe()
if not os.fork():
    os.setsid()
    if not os.fork():  # An orphan in a session of its own.
        note(os.getpid())
        os.write(done, b".")
        time.sleep(600)
    os._exit(0)
os.read(ready, 1)
note(os.getpid())
print("loss: 2")
while os.path.exists("hang") or x:
    time.sleep(0.1)
print("loss: 1")
"""


def survivors():
    found = []
    for pid in map(int, Path("notes").read_text().split()):
        with suppress(psutil.NoSuchProcess):
            found += [pid] * (psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return found


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(("number", "workers"), [(signal.SIGINT, 2), (signal.SIGKILL, 1)])
def test_a_driver_that_is_stopped_leaves_nothing_and_resumes(script, number, workers):
    command = [
        sys.executable,
        "-m",
        "tunestream",
        "sweep",
        "x=0",
        "--metric=loss",
        "--steps=2",
        "--out=study",
    ]
    command += [f"--workers={workers}", "--", *script(STUBBORN), "--x", "{x}"]
    Path("hang").touch()
    driver = subprocess.Popen(
        command, start_new_session=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    wait_until(lambda: Path("notes").exists() and len(survivors()) == 2)
    os.killpg(driver.pid, number)
    assert driver.wait() == (130 if number == signal.SIGINT else -number)
    if number == signal.SIGKILL:
        wait_until(lambda: not survivors())
    assert not survivors()
    Path("hang").unlink()
    script("print('loss: 2\\nloss: 1')")
    assert tunestream.cli.main([word for word in command[3:] if not word.startswith("--workers")]) == 0
    result = tunestream.load("study")
    assert (result.best.value, result.steps_spent) == (1, 2)


def test_neither_a_stopped_nor_a_finished_trial_leaves_a_process(script, sweep):
    body = STUBBORN.replace('print("loss: 2")', 'print(f"loss: {2 + x}\\n" * 2)') + 'print("loss: 1\\n" * 7)'
    result = sweep("--steps 10 --budget 1.5x", [*script(body), "--x", "{x}"], ["x=[0, 1]"])
    assert sorted(trial.step for trial in result.trials) == [2, 10] and not survivors()


def test_a_timeout_ends_the_tree(script, sweep, capsys):
    sweep("--budget 1x --timeout 1", [*script(STUBBORN), "--x", "{x}"], ["x=1"], status=1)
    assert "timeout" in capsys.readouterr().err and not survivors()
