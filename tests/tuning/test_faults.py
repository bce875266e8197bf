import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
from objectives import STEPS, history, interrupt_at, is_alive, tune, unbroken_value, wait_until, walk

import tunestream
from tunestream import InputError, TunestreamError

TESTS = Path(__file__).parents[1]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(TESTS)}


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_damaged_checkpoint_is_noticed_and_its_trial_trained_again(damage, tmp_path, caplog):
    whole = tune()
    with pytest.raises(KeyboardInterrupt):
        tune(interrupt_at(len(whole.segments)), out=tmp_path)
    for path in (tmp_path / "checkpoints").iterdir():
        damage(path)
    result, state = tune(out=tmp_path), {}
    assert history(result) == history(whole)
    assert "is damaged, so it is trained again" in caplog.text
    result.restore(state=state)
    assert state["steps"] == list(range(STEPS))


def test_checkpoints_stay_under_the_limit_and_the_best_is_kept(tmp_path):
    sizes = []

    def objective(trial):
        sizes.append(sum(path.stat().st_size for path in (tmp_path / "checkpoints").iterdir()))
        return walk(trial, ballast=100_000)

    result = tune(objective, budget="10x", out=tmp_path, checkpoint_limit="700kB")
    assert len(result.trials) > 10 and 400_000 < max(sizes) <= 600_000
    assert result.steps_spent <= 10 * STEPS
    assert result.best.value == unbroken_value(result.best.params)
    kept = {int(path.name.split("-")[1]) for path in (tmp_path / "checkpoints").iterdir()}
    assert {0, result.best.trial} <= kept


def test_a_limit_below_what_must_be_kept_is_reported(tmp_path, caplog):
    tune(out=tmp_path, checkpoint_limit=1).restore(state={})
    assert "checkpoint_limit is too low" in caplog.text


def test_a_save_inside_a_segment_is_where_a_resumed_study_goes_on(tmp_path):
    done = []

    def objective(trial, stop_at=None):
        def each_step(trial, step):
            if step == stop_at:
                raise KeyboardInterrupt
            done.append(step)
            trial.record(tokens=step + 1 - trial.start)

        trial.autosave(0)
        return walk(trial, each_step)

    for step in (7, 12):
        with pytest.raises(KeyboardInterrupt):
            tune(partial(objective, stop_at=step), budget="1x", out=tmp_path)
    result = tune(objective, budget="1x", out=tmp_path)
    assert done == list(range(STEPS))
    assert result.tokens == STEPS
    assert history(result) == history(tune(budget="1x"))


def test_a_full_disk_met_by_the_objective_stops_the_study_and_fails_no_trial(tmp_path):
    def objective(trial):
        if trial.number == 3:
            raise OSError(errno.ENOSPC, "No space left on device", "cache/tokens")
        return walk(trial)

    with pytest.raises(TunestreamError, match="The disk is full at cache/tokens"):
        tune(objective, out=tmp_path)
    assert history(tune(out=tmp_path)) == history(tune())


FILLING = """
import subprocess, sys, tunestream
from objectives import history, tune
disk, whole, stops = sys.argv[1], history(tune()), 0
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "tmpfs", disk], check=True)
for kilobytes in [*range(4, 160, 4), 2000, 50_000]:  # The report at the end takes megabytes.
    subprocess.run(["mount", "-o", f"remount,size={kilobytes}k", disk], check=True)
    try:
        result = tune(out=disk + "/study")
        break
    except tunestream.TunestreamError as error:
        assert "disk is full" in str(error) or "disk may be full" in str(error), error
        stops += 1
assert stops > 10 and history(result) == whole
"""


def test_a_disk_that_fills_up_at_any_write_stops_the_study_until_there_is_room(tmp_path):
    alone = ["unshare", "--map-root-user", "--mount"]
    probe = [*alone, "mount", "-t", "tmpfs", "tmpfs", tmp_path]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("cannot mount a small disk here")
    subprocess.run([*alone, sys.executable, "-c", FILLING, tmp_path], env=ENVIRONMENT, check=True)


STUCK = """
import os, subprocess, sys, time
from pathlib import Path
from objectives import tune, walk
out, workers = Path(sys.argv[1]), int(sys.argv[2])
def objective(trial):
    if trial.number >= 3:
        if workers > 1:
            subprocess.Popen(["sleep", "600"])
        elif os.fork() == 0:  # As a DataLoader does. It outlives its parent, with copies of its open files.
            os.setsid()
            (out.parent / "forked").write_text(str(os.getpid()))
            time.sleep(600)
        try:
            (out.parent / "stuck").touch()
            time.sleep(600)
        except KeyboardInterrupt:  # As scikit-learn does.
            pass
    return walk(trial)
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
try:
    tune(objective, out=out, workers=workers, budget="10x")
except KeyboardInterrupt:
    sys.exit(130)
"""


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_a_signal_stops_the_study_leaves_no_worker_and_no_lock(stop, workers, tmp_path):
    out = tmp_path / "study"
    study = psutil.Popen([sys.executable, "-c", STUCK, out, str(workers)], env=ENVIRONMENT)
    children = []
    try:
        wait_until((tmp_path / "stuck").exists)
        if workers == 1:
            wait_until((tmp_path / "forked").exists)
        children = study.children(recursive=True)
        assert tunestream.load(out).status == "running"
        if stop == signal.SIGKILL:
            with pytest.raises(InputError, match=f"in use by process {study.pid}"):
                tune(out=out)
        study.send_signal(stop)
        assert study.wait(120) == (-stop if stop == signal.SIGKILL else 130)
        if workers > 1:
            wait_until(lambda: not any(map(is_alive, children)))
        stopped = tunestream.load(out)
        assert stopped.status == "interrupted"
        assert all(segment.trial < 3 for segment in stopped.segments)
        result = tune(out=out, budget="10x")
        assert result.segments[: len(stopped.segments)] == stopped.segments
        assert all(trial.curve for trial in result.trials)
    finally:
        for process in [study, *children]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def test_a_study_killed_at_random_moments_equals_an_unbroken_one():
    command = [sys.executable, TESTS.parent / "benchmarks" / "soak.py", "--kills", "8", "--seed", "0"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert report["kills"] >= 8 and report["equal"] == report["studies"] >= 1


def test_so_does_one_that_also_meets_outages_hangs_and_sick_workers():
    command = [sys.executable, TESTS.parent / "benchmarks" / "soak.py", "--kills", "4", "--faults"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert report["kills"] >= 4 and report["equal"] == report["studies"] >= 1
