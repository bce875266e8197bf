"""Search hyperparameters and the data mixture together, and get the trained model back."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tunestream.errors import InputError, TunestreamError

if TYPE_CHECKING:
    from tunestream.api import run, stream, tune
    from tunestream.store.result import Result, load
    from tunestream.workers.trial import Trial

__all__ = ["InputError", "Result", "Trial", "TunestreamError", "load", "run", "stream", "tune"]

# OpenMP's threads spin while they wait for each other, and beside a busy process they spin away the time of
# the one that they wait for. It reads this as torch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")

# Imported on first use: torch and transformers take seconds, and `tunestream --help` needs neither.
_HOMES = {
    "Result": "tunestream.store.result",
    "Trial": "tunestream.workers.trial",
    "load": "tunestream.store.result",
    "run": "tunestream.api",
    "stream": "tunestream.api",
    "tune": "tunestream.api",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("tunestream")
    if name not in _HOMES:
        raise AttributeError(f"module 'tunestream' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
