"""The global random generators of Python, NumPy and torch. It never imports torch for a user who doesn't."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np


def capture() -> dict[str, Any]:
    state: dict[str, Any] = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state().numpy()
        if torch.cuda.is_initialized():
            state["cuda"] = [device.numpy() for device in torch.cuda.get_rng_state_all()]
        if torch.backends.mps.is_available():
            state["mps"] = torch.mps.get_rng_state().numpy()
    return state


def restore(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if "torch" in state:
        import torch

        torch.set_rng_state(torch.tensor(state["torch"]))
        # The study may have moved to a machine with other devices.
        if "cuda" in state and torch.cuda.is_available():
            for device, saved in enumerate(state["cuda"][: torch.cuda.device_count()]):
                torch.cuda.set_rng_state(torch.tensor(saved), device)
        if "mps" in state and torch.backends.mps.is_available():
            torch.mps.set_rng_state(torch.tensor(state["mps"]))


@contextmanager
def preserved() -> Iterator[None]:
    state = capture()
    try:
        yield
    finally:
        restore(state)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Set the generators from `seed`; torch's too if the code inside is the first to import it."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        _seed_torch(torch, seed)
        yield
        return
    hook = _SeedTorchOnImport(seed)
    sys.meta_path.insert(0, hook)
    try:
        yield
    finally:
        sys.meta_path.remove(hook)


def _seed_torch(torch: ModuleType, seed: int) -> None:
    # torch.manual_seed formats a stack trace for each kind of device, which takes about a millisecond.
    if torch.accelerator.current_accelerator() is None:
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)


class _SeedTorchOnImport:
    def __init__(self, seed: int) -> None:
        self.seed = seed

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _SeedTorchOnImport))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return None
        load = spec.loader.exec_module

        def load_and_seed(module: ModuleType) -> None:
            del spec.loader.exec_module
            load(module)
            _seed_torch(module, self.seed)

        spec.loader.exec_module = load_and_seed
        return spec  # type: ignore[no-any-return]
