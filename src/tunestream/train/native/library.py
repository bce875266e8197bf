"""Compile the kernels once for each machine, and load them."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

logger = logging.getLogger("tunestream")

_HERE = Path(__file__).parent
# Not -march=native: machines that share a home folder need not share a processor.
_TARGETS = {"AVX2": ("-march=haswell", "-DLANES=8L"), "AVX512": ("-march=skylake-avx512", "-DLANES=16L")}
_FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC")


def serves(tensor: Tensor) -> bool:
    """Whether the kernels can work on it."""
    return tensor.is_cpu and tensor.dtype == torch.float32 and tensor.numel() > 0 and load() is not None


def multiplies(tensor: Tensor) -> bool:
    """Whether to use the matrix product too. On Intel's processors, MKL's is faster."""
    return serves(tensor) and not _is_intel()


@cache
def _is_intel() -> bool:
    return torch.backends.mkl.is_available() and "GenuineIntel" in Path("/proc/cpuinfo").read_text()


@cache
def load() -> ctypes.CDLL | None:
    target = _TARGETS.get(torch.backends.cpu.get_cpu_capability())
    if not target or sys.platform != "linux" or os.environ.get("TUNESTREAM_KERNELS") == "0":
        return None
    try:
        return build(target)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        errors = [line for line in (getattr(error, "stderr", None) or "").splitlines() if "error" in line]
        logger.warning(
            "Training is slower than it could be, since its CPU kernels can't be compiled: %s\n"
            "Install g++, or name a C++ compiler in CXX. TUNESTREAM_KERNELS=0 does without them quietly.",
            errors[0] if errors else error,
        )
        return None


def build(target: tuple[str, ...]) -> ctypes.CDLL:
    command = [*shlex.split(os.environ.get("CXX") or "g++"), *_FLAGS, *target]
    source = "".join(file.read_text() for file in sorted(_HERE.glob("*.cpp")))
    identity = repr((command, platform.libc_ver(), source, (_HERE / "tile.h").read_text()))
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tunestream-kernels")
    kept = folder.absolute() / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.so"

    def compile_in(parent: Path | None) -> ctypes.CDLL:
        with tempfile.TemporaryDirectory(dir=parent) as scratch:
            made = Path(scratch, kept.name)
            arguments = [*command, f"-I{_HERE}", "-x", "c++", "-", "-o", str(made)]
            subprocess.run(arguments, input=source, text=True, capture_output=True, check=True)
            if parent:
                with made.open("rb") as file:
                    os.fsync(file.fileno())  # Loading half a library would end the process.
                made = made.replace(kept)
            return ctypes.CDLL(str(made))

    with suppress(OSError):
        return ctypes.CDLL(str(kept))
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        return compile_in(kept.parent)
    return compile_in(None)  # The cache is read-only, or mounted noexec.
