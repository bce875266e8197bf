"""How a study scales with workers and with trials.

scaling.py busy [STEP_S] [BUDGET] 32 worker processes on a sleeping objective
scaling.py regret CURVES [SEEDS]  8 workers against 1 at 20x; CURVES is the folder that holds regret.py
scaling.py decisions [STEPS]      200 trials against 2,000
scaling.py tokens MODEL DATA      fine-tuning with 2 workers against 1, on all cores
"""

import heapq
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np

import tunestream
from tunestream.workers.execution import execute

SPACE = {name: {"low": 0.0, "high": 1.0} for name in "abcde"}
tune = partial(tunestream.tune, progress=False)


def bowl(trial, step_seconds=0.0):
    began = time.time()
    for _ in trial.steps(state={"weights": bytes(10_000)}):
        if step_seconds:
            time.sleep(step_seconds)
    trial.record(began=began, ended=time.time())
    return sum((value - 0.3) ** 2 for value in trial.params.values()) + 1 / trial.stop


def busy(folder, step_seconds="1", budget="100x", workers=32):
    """From when the last worker has started until the last segment is handed out."""
    result = tune(
        partial(bowl, step_seconds=float(step_seconds)),
        SPACE,
        steps=50,
        budget=budget,
        workers=workers,
        out=folder,
    )
    spans = np.array([[segment.records[key] for key in ("began", "ended")] for segment in result.segments])
    starts = np.sort(spans[:, 0])
    all_started = max(trial.segments[0].records["began"] for trial in result.trials[:workers])
    for name, start, end in (("budget remains", all_started, starts[-1]), ("whole", starts[0], spans.max())):
        share = np.diff(spans.clip(start, end)).sum() / (workers * (end - start))
        print(f"{name}: {share:.1%} busy over {end - start:.0f} s")
    print(f"{len(spans)} segments, median {np.median(np.diff(spans)):.2f} s")


class SimulatedWorkers:
    """Behind the real driver, on a clock where each step takes one tick."""

    def __init__(self, objective, capacity, *_, **__):
        self.objective, self.slots, self.starting = objective, [str(n) for n in range(capacity)], []
        self.now, self.order, self.running = 0, count(), []

    def submit(self, slot, job):
        end = self.now + job.stop - (job.checkpoint.step if job.checkpoint else 0)
        heapq.heappush(self.running, (end, next(self.order), slot, job))

    def wait(self, listener, seconds):
        self.now, _, slot, job = heapq.heappop(self.running)
        listener(slot, execute(self.objective, job, partial(listener, slot)))

    def close(self):
        pass


def regret(_, curves, seeds="16"):
    sys.path.append(curves)
    import regret as rules

    for suite, tasks in rules.suites().items():
        studies, regrets = list(enumerate(tasks * int(seeds))), {}
        for workers in (1, 8):
            with (
                patch("tunestream.tuning.driver.start_workers", SimulatedWorkers),
                patch.object(tunestream, "tune", partial(tune, workers=workers), create=True),
            ):
                regrets[workers] = np.array([t.regret(rules.product(t, 20, seed)) for seed, t in studies])
        gap = regrets[8] - regrets[1]
        print(
            f"{suite}: 1 worker {regrets[1].mean():.3f}, 8 workers {regrets[8].mean():.3f}, "
            f"difference {gap.mean():+.3f} ± {gap.std(ddof=1) / len(gap) ** 0.5:.3f}",
            flush=True,
        )


def decisions(folder, steps="50"):
    """The processor time between two calls of the objective: a decision, a checkpoint and two commits."""

    def objective(trial):
        calls.append(time.process_time())
        return bowl(trial)

    runs, found = 20, 0
    for trials in (200, 2000):
        while found < trials:
            # Trials grow more slowly than the budget.
            runs, calls = round(runs * (1.05 * trials / found) ** 1.3) if found else runs, []
            study = {"steps": int(steps), "budget": f"{runs}x", "out": folder / str(runs)}
            found = len(tune(objective, SPACE, **study).trials)
        gaps, began = 1000 * np.diff(calls), time.process_time()
        tune(bowl, SPACE, **study)
        print(f"{found} trials: mean {gaps.mean():.1f} ms, slowest {gaps.max():.0f} ms", end="; ")
        print(f"reopened, with a new report, in {time.process_time() - began:.2f} s", flush=True)


def tokens(folder, model, data, length="40k tokens", budget="6x"):
    for workers in (1, 2):
        out = folder / str(workers)
        study = ["--model", model, "--data", data, f"train.length={length}", "--budget", budget]
        command = [sys.executable, "-m", "tunestream", "run", *study, "--workers", str(workers), "--out", out]
        subprocess.run(command, check=True, capture_output=True)
        result = tunestream.load(out)
        search = result.segments[-1].ended - result.startup_seconds
        inside = sum(segment.seconds for segment in result.segments) / workers
        steps = result.train_seconds / workers
        print(
            f"{workers} workers: {result.tokens / search:.0f} tokens/s over the search's {search:.0f} s, "
            f"{result.tokens / inside:.0f} inside segments, {result.tokens / steps:.0f} inside steps",
            flush=True,
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (busy, regret, decisions, tokens)}
    if len(sys.argv) < 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        parts[sys.argv[1]](Path(scratch), *sys.argv[2:])
