"""The share of a study's time that isn't training.

usage: overhead.py GSM8K_FOLDER

pythia-14m, runs of 100k tokens, a budget of 10x, 64 validation rows, and the default test holdout.
"""

import sys
import tempfile
from pathlib import Path

from commands import read_rows, study, write_rows


def main(folder):
    with tempfile.TemporaryDirectory() as scratch:
        validation = write_rows(Path(scratch, "validation.jsonl"), read_rows(Path(folder, "test.jsonl"))[:64])
        data = ["--data", Path(folder, "train.jsonl"), "--validation", validation]
        result, seconds = study(*data, "train.length=100k tokens", "--budget", "10x")
    parts = {
        "start-up": result.startup_seconds,
        "evaluation": result.eval_seconds,
        "verdict": result.verdict_seconds,
    }
    parts["checkpoints, decisions, report and exit"] = seconds - result.train_seconds - sum(parts.values())
    print(f"{len(result.trials)} trials, {len(result.segments)} segments, {seconds:.0f} s")
    print(f"training: {result.tokens / result.train_seconds:,.0f} tokens/s")
    print(f"waiting for data: {result.data_wait_share:.2%} of that")
    print(f"not training: {1 - result.train_seconds / seconds:.1%}")
    for name, part in parts.items():
        print(f"  {name}: {part / seconds:.1%}")
    print(f"test loss: default {result.default.test:.3f}, best {result.best.test:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
