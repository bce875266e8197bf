"""Which device and number type to train with, and how to get the most from a CPU."""

import ctypes
import gc
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch.nn.attention import SDPBackend, sdpa_kernel

from tunestream.errors import InputError

logger = logging.getLogger("tunestream")
_tuned = threading.local()


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def choose_device(name: str) -> torch.device:
    has_mps, found = torch.backends.mps.is_available(), torch.cuda.device_count()
    gpus = found if found and torch.cuda.is_available() else 0
    if found and not gpus and name.startswith(("auto", "cuda")):
        fault = (
            f"This build of PyTorch is for CUDA {torch.version.cuda}, and can't use the GPU: as a rule, the "
            "driver is too old for it. Update the driver, or install a build for an older CUDA:\n"
            "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu126"
        )
        if name != "auto":
            raise InputError(f"device: {fault}")
        _warn_once(f"Training on the CPU. {fault}")
    if name == "auto":
        return torch.device("cuda" if gpus else "mps" if has_mps else "cpu")
    device = torch.device(name)
    if (device.type == "cuda" and (device.index or 0) >= gpus) or (device.type == "mps" and not has_mps):
        raise InputError(f'device: PyTorch finds no "{name}" on this machine. Use device=auto or device=cpu.')
    return device


def device_count() -> int:
    return max(1, torch.cuda.device_count())


def kind_of(device: torch.device) -> str:
    """Devices of one kind can take the same micro-batches."""
    if device.type != "cuda":
        return device.type
    card = torch.cuda.get_device_properties(device)
    return f"{card.name}, {card.total_memory >> 30} GB"


def half_dtype(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that is fast on it. Where one is emulated, as on most CPUs, float32 is faster."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if device.type == "mps" and torch.backends.mps.is_macos_or_newer(14, 0) else None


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


def without_cudnn() -> AbstractContextManager[Any]:
    """Its attention builds a plan for each new shape, and nearly every batch has one."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def same_draws_on_mps() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """A checkpoint's `context_fn`. PyTorch rewinds no MPS generator, so dropout would draw other masks."""
    first = torch.mps.get_rng_state()

    @contextmanager
    def rewound() -> Iterator[None]:
        latest = torch.mps.get_rng_state()
        torch.mps.set_rng_state(first)
        try:
            yield
        finally:
            torch.mps.set_rng_state(latest)

    return nullcontext(), rewound()


def release_memory() -> None:
    """Hand what is no longer used back to the device."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()


def trim_heap() -> None:
    """glibc keeps the gaps between its blocks, which grow where tensors come in ever new shapes."""
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def trim_memory() -> None:
    """MPS keeps buffers for each shape that it has seen, and packs come in ever new shapes."""
    if torch.backends.mps.is_available():
        idle = torch.mps.driver_allocated_memory() - torch.mps.current_allocated_memory()
        if idle > torch.mps.recommended_max_memory() / 4:
            torch.mps.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    said = str(error).lower() if isinstance(error, RuntimeError) else ""
    typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return typed or "out of memory" in said or "can't allocate memory" in said


@contextmanager
def tuned_cpu() -> Iterator[None]:
    """Flush denormal numbers while training, and keep freed memory for the next step."""
    own = _tuned.__dict__
    if not own.get("users"):  # Trials that take turns leave in any order.
        _keep_freed_memory()
        own.update(users=0, was_flushing=torch.tensor(1e-40).item() == 0)
        _flush_denormals(True)
    own["users"] += 1
    try:
        yield
    finally:
        own["users"] -= 1
        if not own["users"]:
            _flush_denormals(own["was_flushing"])


def _flush_denormals(on: bool) -> None:
    torch.set_flush_denormal(on)
    # The flag belongs to a thread, and a new thread inherits it: have OpenMP start its threads again.
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).omp_pause_resource_all(1)


def _keep_freed_memory() -> None:
    """glibc returns large blocks to the system, so every step would fault all its activations in again."""
    trim_threshold, top_pad, mmap_threshold = -1, -2, -3
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(mmap_threshold, 32 << 20)
            mallopt(trim_threshold, 2**31 - 1)
            mallopt(top_pad, 64 << 20)  # Or a thread other than the main one still drops its heaps.
