"""Each local worker's share of the machine, as environment variables."""

import os
import re
import shutil
import subprocess
from itertools import cycle, islice

from tunestream.errors import InputError

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")


def thread_limits(threads: int) -> dict[str, str]:
    """The user's OMP_NUM_THREADS is kept if it is lower."""
    if (requested := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        threads = min(threads, int(requested))
    return dict.fromkeys(_THREAD_VARIABLES, str(max(1, threads)))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def visible_gpus() -> list[str]:
    """Found without torch, which would take seconds to import."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu.strip() for gpu in listed.split(",") if gpu.strip() not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    # A GPU that is divided by MIG can be used only through its parts, which have no numbers.
    gpus = enumerate(re.split(r"(?m)^GPU ", listing)[1:])
    return [name for number, lines in gpus for name in re.findall(r"MIG-[\w/-]+", lines) or [str(number)]]


def environments(workers: int, cores: int, gpus: list[str], each: int | None = None) -> list[dict[str, str]]:
    """Equal threads for all, so that a trial's result doesn't depend on which worker ran it."""
    if each and workers * each > len(gpus):
        raise InputError(
            f"--gpus-per-trial {each} with --workers {workers} takes {workers * each} GPUs, "
            f"and {len(gpus)} can be seen. Lower either, or list more in CUDA_VISIBLE_DEVICES."
        )
    devices = cycle(gpus)
    shares = [",".join(islice(devices, each or 1)) for _ in range(workers)]
    limits = thread_limits(cores // workers)
    return [limits | ({"CUDA_VISIBLE_DEVICES": share} if share else {}) for share in shares]
