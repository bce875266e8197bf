"""Which device and number type to train with, and how to get the most from a CPU."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from tunestream.errors import InputError


def choose_device(name: str) -> torch.device:
    gpus, has_mps = torch.cuda.device_count(), torch.backends.mps.is_available()
    if name == "auto":
        return torch.device("cuda" if gpus else "mps" if has_mps else "cpu")
    device = torch.device(name)
    if (device.type == "cuda" and (device.index or 0) >= gpus) or (device.type == "mps" and not has_mps):
        raise InputError(f'device: PyTorch finds no "{name}" on this machine. Use device=auto or device=cpu.')
    return device


def device_count() -> int:
    return max(1, torch.cuda.device_count())


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]
    # Where bfloat16 is emulated, as on most CPUs, it is several times slower than float32.
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32


def to_device(array: NDArray[np.generic], device: torch.device) -> torch.Tensor:
    """On CUDA the copy is pinned and queued, so the next micro-batch is laid out while this one runs."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(torch.cuda.mem_get_info(device)[0] + cached)
    if device.type == "mps":
        return int(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    free = int(psutil.virtual_memory().available)
    # In a container the machine's figure is not ours to use.
    with suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return free


def is_out_of_memory(error: BaseException) -> bool:
    said = str(error).lower() if isinstance(error, RuntimeError) else ""
    typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return typed or "out of memory" in said or "can't allocate memory" in said


@contextmanager
def tuned_cpu() -> Iterator[None]:
    """Flush denormal numbers while training, and keep freed memory for the next step."""
    _keep_freed_memory()
    was_flushing = torch.tensor(1e-40).item() == 0
    _flush_denormals(True)
    try:
        yield
    finally:
        _flush_denormals(was_flushing)


def _flush_denormals(on: bool) -> None:
    torch.set_flush_denormal(on)
    # The flag belongs to a thread, and a new thread inherits it: have OpenMP start its threads again.
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).omp_pause_resource_all(1)


def _keep_freed_memory() -> None:
    """glibc returns large blocks to the system, so every step would fault all its activations in again."""
    trim_threshold, mmap_threshold = -1, -3
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(mmap_threshold, 32 << 20)
            mallopt(trim_threshold, 2**31 - 1)
