"""How much longer training takes beside a busy process, and what a short spin costs on an idle machine.

usage: contention.py MODEL DATA [EXAMPLES [SPINS ...]]      the spins are values of GOMP_SPINCOUNT
"""

import os
import subprocess
import sys
from types import SimpleNamespace

from training import in_fresh_process


def speed(options):
    from training import ours

    return ours(options)[0]


def main(model, data, examples="64", *spins):
    options = SimpleNamespace(model=model, data=data, task="sft", examples=int(examples), batch_size=8)
    for spin in spins or ("300000", "ours"):  # The first is OpenMP's default.
        os.environ.pop("GOMP_SPINCOUNT", None)
        os.environ.update({} if spin == "ours" else {"GOMP_SPINCOUNT": spin})
        idle = in_fresh_process(speed, options)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                beside = in_fresh_process(speed, options)
            finally:
                busy.kill()
        print(
            f"spin {spin}: {idle:,.0f} tokens/s idle, and {idle / beside:.2f} times as long beside one",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
