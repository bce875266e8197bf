"""Take the state out of a user's object, and put it back into the one that the next segment built.

The objective holds its own references to what it passes to `trial.steps()`, so restoring is always in place.
"""

import random
import sys
from collections import deque
from collections.abc import Iterator, MutableMapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from tunestream.errors import InputError

_SEQUENCES = (list, deque, bytearray)
_FIXED = (int, float, complex, str, bytes, frozenset, range, np.generic, FunctionType, ModuleType, type)


def _is_torch(value: object, name: str) -> bool:
    return "torch" in sys.modules and isinstance(value, getattr(sys.modules["torch"], name))


def has_state_dict(value: Any) -> bool:
    return not isinstance(value, type) and hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def refuse_plain_loader(name: str, value: object) -> None:
    if "torch" not in sys.modules:
        return
    loaders = sys.modules["torch"].utils.data.dataloader
    if isinstance(value, loaders.DataLoader | loaders._BaseDataLoaderIter) and not has_state_dict(value):
        raise InputError(
            f'trial.steps() got a plain DataLoader in "{name}", which would replay its data at each pause.\n'
            "Use torchdata.stateful_dataloader.StatefulDataLoader (pip install torchdata): it takes the "
            "same arguments. Pass the loader itself, not an iterator over it."
        )


def check(name: str, value: Any) -> None:
    """Refuse, before any training, an object that could not be restored."""
    refuse_plain_loader(name, value)
    if value is None or has_state_dict(value):
        return
    if isinstance(value, Iterator) and not hasattr(value, "__setstate__") and not hasattr(value, "__dict__"):
        raise InputError(
            f'trial.steps() got a {type(value).__name__} as "{name}", and cannot save its position.\n'
            "Pass an object with state_dict(), such as tunestream.stream() or a StatefulDataLoader, "
            "or pick each batch by the step's number."
        )
    if isinstance(value, _FIXED) or (isinstance(value, tuple) and not all(map(has_state_dict, value))):
        raise InputError(
            f'trial.steps() got "{name}" of type {type(value).__name__}, which cannot be restored in place.\n'
            f'Keep it in a dict: state = {{"{name}": ...}}, then trial.steps(state=state).'
        )


def _is_stateful_loader(value: Any) -> bool:
    module = sys.modules.get("torchdata.stateful_dataloader")
    return module is not None and isinstance(value, module.StatefulDataLoader)


def _load_loader(loader: Any, state: dict[str, Any]) -> None:
    """A loader draws a seed when it makes an iterator, which an unbroken trial would not do at this point."""
    loader.load_state_dict(state["loader"])
    loader.state_dict()  # This makes the iterator now, before random state is restored, and iter() reuses it.
    if loader.generator:
        loader.generator.set_state(state["generator"])


def state_of(value: Any) -> Any:
    if _is_stateful_loader(value):
        return {"loader": value.state_dict(), "generator": value.generator and value.generator.get_state()}
    if has_state_dict(value):
        return value.state_dict()
    if _is_torch(value, "Tensor"):
        return value.detach()
    if _is_torch(value, "Generator"):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.ndarray):
        return value.view()
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, (*_SEQUENCES, set, tuple)):
        return list(value)
    if value is None:
        return None
    # The state that pickle would store, without the constructor call.
    reduced = value.__reduce_ex__(4)
    return reduced[2] if len(reduced) > 2 else None


def load_state(value: Any, state: Any) -> None:
    if _is_stateful_loader(value):
        _load_loader(value, state)
    elif has_state_dict(value):
        value.load_state_dict(state)
    elif _is_torch(value, "Tensor"):
        value.data = state.to(value.device)
    elif _is_torch(value, "Generator"):
        value.set_state(state)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = state
    elif isinstance(value, np.ndarray):
        value[...] = state
    elif isinstance(value, (dict, set, tuple, *_SEQUENCES)):
        _refill(value, state, set())
    elif state is not None:
        _load_attributes(value, state)


def _load_attributes(value: Any, state: Any) -> None:
    if hasattr(value, "__setstate__"):
        if isinstance(state, dict):
            live, seen = getattr(value, "__dict__", {}), set[int]()
            state = {key: _keep_alive(live.get(key), item, seen) for key, item in state.items()}
        value.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes is not None:
        _refill(value.__dict__, attributes, set())
    for name, item in slots.items():
        object.__setattr__(value, name, _keep_alive(getattr(value, name, None), item, set()))


def _refill(live: Any, saved: Any, seen: set[int]) -> None:
    if isinstance(live, MutableMapping):
        entries = {key: _keep_alive(live.get(key), item, seen) for key, item in saved.items()}
        live.clear()
        for key, item in entries.items():
            live[key] = item
    elif isinstance(live, set):
        live.clear()
        live.update(saved)
    else:
        old = list(live)
        items = [_keep_alive(old[i], item, seen) if i < len(old) else item for i, item in enumerate(saved)]
        if not isinstance(live, tuple):
            live.clear()
            live.extend(items)


def _keep_alive(live: Any, saved: Any, seen: set[int]) -> Any:
    """Load `saved` into `live` if others may refer to it, as an optimiser does to weights. Else `saved`."""
    # By name: a class defined inside the objective is another class in each call.
    if live is saved or id(live) in seen or type(live).__qualname__ != type(saved).__qualname__:
        return saved
    if type(live) in (dict, list):
        seen.add(id(live))
        _refill(live, saved, seen)
        return live
    if type(live) is tuple and len(live) == len(saved):
        return tuple(_keep_alive(old, new, seen) for old, new in zip(live, saved, strict=True))
    generators = random.Random | np.random.Generator | np.random.RandomState
    if (
        has_state_dict(live)
        or isinstance(live, generators)
        or (_is_torch(live, "Tensor") and live.requires_grad)
    ):
        seen.add(id(live))
        load_state(live, state_of(saved))
        return live
    return saved
