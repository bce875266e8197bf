"""Does a small budget find the sources that help? pythia-14m at 4x, with eight sources of 60 rows.

usage: mixtures.py DATA mixed|alike [SEED ...]

Validation and test are GSM8K rows. In `mixed`, three sources are GSM8K, two are GSM8K with the words of each
answer shuffled, and three are other data sets. In `alike`, all eight are GSM8K.
"""

import random
import sys
import tempfile
from pathlib import Path

from commands import write_rows
from jobs import MODELS, SETS

import tunestream

ROWS = 60


def spoil(row, rng):
    words = row["completion"].split()
    return row | {"completion": " ".join(rng.sample(words, len(words)))}


def sources(data, kind, rng):
    train = rng.sample(SETS["gsm8k"](data)[0], 8 * ROWS)
    parts = [train[start : start + ROWS] for start in range(0, len(train), ROWS)]
    if kind == "alike":
        return {f"good{index}": part for index, part in enumerate(parts)}
    found = {f"good{index}": parts[index] for index in range(3)}
    found |= {f"shuffled{index}": [spoil(row, rng) for row in parts[index]] for index in (3, 4)}
    found |= {name: rng.sample(SETS[name](data)[0], ROWS) for name in ("e2e", "instructions", "mbpp")}
    return dict(rng.sample(sorted(found.items()), len(found)))


def main(data, kind, *seeds):
    _, validation, test = SETS["gsm8k"](Path(data))
    for seed in map(int, seeds or range(5)):
        with tempfile.TemporaryDirectory() as scratch:
            files = sources(Path(data), kind, random.Random(seed)) | {"validation": validation, "test": test}
            paths = {
                name: str(write_rows(Path(scratch, f"{name}.jsonl"), rows)) for name, rows in files.items()
            }
            study = {
                "validation": paths.pop("validation"),
                "test": paths.pop("test"),
                "data": [*paths.values()],
            }
            study |= {"model": MODELS["pythia-14m"], "budget": "4x", "seed": seed, "out": f"{scratch}/out"}
            result = tunestream.run(study, progress=False)
            shares = result.best.params["mixture"]
            good = sum(share for name, share in shares.items() if name.startswith("good"))
            losses = f"test loss {result.default.test:.3f} by default, {result.best.test:.3f} tuned"
            print(
                f"seed {seed}: {good:.0%} to the good sources; {losses}; {result.seconds:.0f} s", flush=True
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
