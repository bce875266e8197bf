"""How much longer training takes beside a busy process, and what a short spin costs on an idle machine.

usage: contention.py MODEL DATA [EXAMPLES [SPINS ...]]      the spins are values of GOMP_SPINCOUNT
"""

import itertools
import os
import subprocess
import sys
from statistics import median
from types import SimpleNamespace

from training import in_fresh_process

ROUNDS = 3


def speed(options):
    from training import ours

    return ours(options)[0]


def main(model, data, examples="64", *spins):
    options = SimpleNamespace(model=model, data=data, task="sft", examples=int(examples), batch_size=8)
    spins = spins or ("300000", "ours")  # The first is OpenMP's default.
    idle, beside = {spin: [] for spin in spins}, {spin: [] for spin in spins}
    for _, spin in itertools.product(range(ROUNDS), spins):
        os.environ.pop("GOMP_SPINCOUNT", None)
        os.environ.update({} if spin == "ours" else {"GOMP_SPINCOUNT": spin})
        idle[spin].append(in_fresh_process(speed, options))
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                beside[spin].append(in_fresh_process(speed, options))
            finally:
                busy.kill()
    for spin in spins:
        alone, shared = median(idle[spin]), median(beside[spin])
        print(
            f"spin {spin}: {alone:,.0f} tokens/s idle ({min(idle[spin]):,.0f} to {max(idle[spin]):,.0f}), "
            f"and {alone / shared:.2f} times as long beside one"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
