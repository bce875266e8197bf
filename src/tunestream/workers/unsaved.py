"""Detects training state that was not passed to `trial.steps()`, and so starts over after each pause.

A segment samples the state at its first use and after the loop, and the checkpoint keeps the samples. State
starts over if it changed in one segment, and yet begins the next with the same values as it began that one.
An objective that restores its state by hand is therefore never refused.
"""

import dis
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice, pairwise
from types import CodeType, FrameType
from typing import Any

import numpy as np

from tunestream import wording

Samples = dict[str, tuple[Any, Any]]
"""For each watched object, its first sample and its last."""

_WATCHED_STEPS = 4
"""The hook on optimisers is removed after so many steps with an update."""
_PARTS, _VALUES, _MOST_OBJECTS = 8, 16, 10_000


class _Watched:
    """`get` returns the object, or None once it is gone."""

    def __init__(self, name: str, get: Callable[[], Any], sampler: Callable[[Any], Any]) -> None:
        self.name, self.get, self._sampler = name, get, sampler
        self.first = self.sample()
        self.accumulates = True
        """False for an object that may be reset in each step, such as the model of an inner loop."""

    def sample(self) -> Any:
        return None if (value := self.get()) is None else self._sampler(value)


class UnsavedState:
    """Watches one segment. `frame` is the objective's, which has just called `trial.steps(**passed)`."""

    def __init__(self, passed: Mapping[str, Any], frame: FrameType) -> None:
        self._passed, self._frame, self._variables = passed, frame, dict(frame.f_locals)
        self._watched: dict[str, _Watched] = {}
        self._optimisers: list[tuple[weakref.ref[Any], int, list[_Watched]]] = []
        self._hook: Any = None
        self._updating_steps: set[int] = set()
        self._step, self._thread = 0, threading.get_ident()

    def begin(self) -> None:
        for name, value in self._variables.items():
            if hasattr(type(value), "partial_fit") and name in _partially_fitted(self._frame.f_code):
                self._watch_variable(name, lambda fitted: len(getattr(fitted, "__dict__", ())))
            elif any(value is item for item in self._passed.values()) and _sample(value):
                self._watch_variable(name, _sample)  # `w = w - step` leaves the passed object behind.
        if "torch" in sys.modules:
            from torch.optim.optimizer import register_optimizer_step_pre_hook

            self._hook = register_optimizer_step_pre_hook(self._before_update)

    def stepped(self) -> None:
        self._step += 1
        if self._step == 1 and not self._passed and not self._optimisers:
            # Only after a step: before it, a buffer that each step overwrites looks like a restart.
            for name, value in self._variables.items():
                if name not in self._watched and not np.isscalar(value) and _sample(value):
                    self._watch_variable(name, _sample)
        if len(self._updating_steps) == _WATCHED_STEPS:
            self._hook.remove()

    def samples(self) -> Samples:
        return {key: (watched.first, watched.sample()) for key, watched in self._watched.items()}

    def end(self, before: Samples) -> str | None:
        """What starts over, and how to mend it. `before` has the samples of the trial's last segment."""
        if self._hook:
            self._hook.remove()
        restarted = []
        for key, watched in self._watched.items():
            (first, last), now = before.get(key, (None, None)), watched.sample()
            if watched.accumulates and None not in (last, now) and last != first == watched.first != now:
                restarted.append(watched)
        saved = set(_reachable(self._passed)) if restarted else set()  # The objective reset these on purpose.
        missing = [self._name(w.get(), w.name) for w in restarted if id(w.get()) not in saved]
        return self._describe(list(dict.fromkeys(missing))) if missing else None

    def _watch_variable(self, name: str, sampler: Callable[[Any], Any]) -> None:
        frame = self._frame
        self._watched[name] = _Watched(name, lambda: frame.f_locals.get(name), sampler)

    def _before_update(self, optimiser: Any, *_: Any) -> None:
        torch = sys.modules["torch"]
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return
        self._updating_steps.add(self._step)
        for known, first_step, parts in self._optimisers:
            if known() is optimiser:
                for part in parts if first_step < self._step else ():
                    part.accumulates = (
                        part.accumulates or part.name == "scheduler" or part.sample() != part.first
                    )
                return
        if len(self._optimisers) < _PARTS:
            self._watch_optimiser(optimiser)

    def _watch_optimiser(self, optimiser: Any) -> None:
        from torch.optim.lr_scheduler import LRScheduler

        weights = [w for group in optimiser.param_groups for w in group["params"] if w.requires_grad]
        parts = [_Watched("model", weakref.ref(weight), _sample) for weight in weights[:1] + _spread(weights)]
        parts.append(_Watched("optimizer", weakref.ref(optimiser), lambda live: any(live.state.values())))
        for value in self._variables.values():
            if isinstance(value, LRScheduler) and getattr(value, "optimizer", None) is optimiser:
                parts.append(_Watched("scheduler", weakref.ref(value), _sample_schedule))
        for index, part in enumerate(parts):
            self._watched[f"{len(self._optimisers)} {type(optimiser).__name__} {part.name} {index}"] = part
            part.accumulates = False
        self._optimisers.append((weakref.ref(optimiser), self._step, parts))

    def _name(self, value: Any, otherwise: str) -> str:
        """The variable that holds `value`, or else the largest module that has it as a weight."""
        sizes: dict[str, int] = {}
        for name, variable in self._variables.items():
            if variable is value:
                return name
            if "torch" in sys.modules and isinstance(variable, sys.modules["torch"].nn.Module):
                weights = set(map(id, variable.parameters()))
                sizes |= {name: len(weights)} if id(value) in weights else {}
        return max(sizes, key=sizes.__getitem__, default=otherwise)

    def _describe(self, missing: list[str]) -> str:
        passed = {key: self._name(value, key) for key, value in self._passed.items()}
        call = ", ".join(f"{key}={name}" for key, name in [*passed.items(), *((n, n) for n in missing)])
        fix = f"Pass all that changes in training: trial.steps({call})."
        if replaced := next((name for name in missing if name in passed.values()), None):
            fix = (
                "trial.steps() saves the object that it was given, and the loop puts another in its place. "
                f'Change {replaced} in place, or keep it in a dict that you pass: state["{replaced}"] = ...'
            )
        names = wording.listed([f"`{name}`" for name in missing])
        fault = f"The objective starts {names} over after each pause, so its scores would be wrong."
        return f"{fault}\n{fix}\nThen start a new study."


@lru_cache(maxsize=8)
def _partially_fitted(code: CodeType) -> set[str]:
    """The variables on which this code calls `partial_fit`. A scaler may have it and not use it."""
    loads = (one.argval for one, then in pairwise(dis.get_instructions(code)) if then.argval == "partial_fit")
    return {loaded[-1] if isinstance(loaded, tuple) else loaded for loaded in loads}


def _sample_schedule(scheduler: Any) -> Any:
    """Includes the rates: a scheduler that is offset by `trial.start` counts from 0, and is still right."""
    return getattr(scheduler, "last_epoch", None), _sample(getattr(scheduler, "_last_lr", ()))


def _spread(items: Sequence[Any]) -> list[Any]:
    return list(items[:: -(len(items) // _PARTS + 1)])


def _sample(value: Any, depth: int = 3) -> str:
    """A few of the numbers in an array, or in nested dicts and lists of them. Empty where it has none."""
    if isinstance(value, float | int):
        return repr(value)
    if isinstance(value, dict | list | tuple):
        items = list(islice(value.values(), _PARTS)) if isinstance(value, dict) else value
        spread = _spread(items) if depth else ()
        return " ".join(filter(None, (_sample(item, depth - 1) for item in spread)))
    if hasattr(type(value), "flatten") and hasattr(type(value), "tolist"):
        with suppress(RuntimeError, TypeError, ValueError):  # A sparse tensor, or one that holds no data.
            flat = value.flat if isinstance(value, np.ndarray) else value.flatten()
            return repr(flat[:: len(flat) // _VALUES + 1].tolist())
    return ""


def _reachable(passed: Mapping[str, Any]) -> Iterator[int]:
    """The ids of what is saved. An optimiser's state holds no weights, and a scheduler's no optimiser."""
    seen, waiting = set[int](), list(passed.values())
    while waiting and len(seen) < _MOST_OBJECTS:
        if id(value := waiting.pop()) not in seen:
            seen.add(id(value))
            yield id(value)
            if isinstance(value, dict | list | tuple):
                waiting += value.values() if isinstance(value, dict) else value
            elif not hasattr(value, "param_groups") and not hasattr(value, "last_epoch"):
                waiting += getattr(value, "__dict__", {}).values()
