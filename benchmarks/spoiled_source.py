"""Does the search drop a source that hurts?

usage: spoiled_source.py GSM8K_FOLDER [SEED ...]

1,200 rows are cut into three sources, and the words of the answers in one are shuffled. pythia-14m,
runs of 50k tokens, a budget of 10x, and 64 clean rows each for validation and test.
"""

import random
import sys
import tempfile
from pathlib import Path

from commands import read_rows, study, write_rows


def spoil(row, rng):
    words = row["answer"].split()
    return row | {"answer": " ".join(rng.sample(words, len(words)))}


def spoiled_share(folder, seed, scratch):
    rows, clean, rng = (
        read_rows(folder / "train.jsonl"),
        read_rows(folder / "test.jsonl"),
        random.Random(seed),
    )
    parts = {name: rows[400 * i : 400 * (i + 1)] for i, name in enumerate("abc")}
    spoiled = "abc"[seed % 3]
    parts[spoiled] = [spoil(row, rng) for row in parts[spoiled]]
    flags = [("--data", name, part) for name, part in parts.items()]
    flags += [("--validation", "validation", clean[:64]), ("--test", "test", clean[64:128])]
    data = [
        word for flag, name, part in flags for word in (flag, write_rows(scratch / f"{name}.jsonl", part))
    ]
    result, _ = study(*data, "train.length=50k tokens", f"seed={seed}", "--budget", "10x")
    share = result.best.params["mixture"][spoiled]
    print(
        f"seed {seed}: share {share:.3f}, test loss {result.default.test:.3f} to {result.best.test:.3f}, "
        f"{len(result.trials)} trials, {spoiled}: {result.get('mixture')}",
        flush=True,
    )
    return share


def main(folder, *seeds):
    with tempfile.TemporaryDirectory() as scratch:
        shares = [spoiled_share(Path(folder), int(seed), Path(scratch)) for seed in seeds or range(5)]
    print(f"at most 0.1 on {sum(share <= 0.1 for share in shares)} of {len(shares)} seeds")


if __name__ == "__main__":
    main(*sys.argv[1:])
