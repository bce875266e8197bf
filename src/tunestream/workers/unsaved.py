"""Notices state that an objective trains and does not save: after a pause, it starts over.

Each segment takes a sample of such state as its loop starts and as it ends, and the checkpoint carries them
on. State that changed in one segment, and starts the next just as it started that one, was not restored.
So an objective that saves in a way of its own is never refused.
"""

import dis
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, pairwise
from types import CodeType, FrameType
from typing import Any

import numpy as np

from tunestream import wording

Samples = dict[str, tuple[Any, Any]]
"""Of each watched thing: as the loop started, and as it ended."""

_WATCHED_STEPS = 4
"""Of a segment's steps that update. The later ones run with no hook."""
_PARTS, _VALUES, _MOST_OBJECTS = 8, 16, 10_000


@dataclass
class _Watched:
    name: str
    """For where no variable of the objective has it."""
    holder: Callable[[], Any]
    """The object, or None once it is gone."""
    sampler: Callable[[Any], Any]
    builds_up: bool = True
    """False until it is known not to be reset in each step."""

    def __post_init__(self) -> None:
        self.first = self.sample()

    def sample(self) -> Any:
        return None if (value := self.holder()) is None else self.sampler(value)


class UnsavedState:
    """For one segment. `frame` is the objective's, which has just called `trial.steps(**passed)`."""

    def __init__(self, passed: Mapping[str, Any], frame: FrameType) -> None:
        self._passed, self._frame = passed, frame
        self.fault: str | None = None
        """Once the loop has ended, what started over and how to mend it."""
        self._variables = dict(frame.f_locals)
        self._watched: dict[str, _Watched] = {}
        self._optimisers: list[tuple[weakref.ref[Any], int]] = []
        self._before: Samples = {}
        self._ended: Samples | None = None
        self._hook: Any = None
        self._updating_steps: set[int] = set()
        self._steps, self._thread = 0, threading.get_ident()

    def begin(self, before: Samples) -> None:
        """`before` has the `samples()` of the trial's last segment."""
        self._before = before
        for name, value in self._variables.items():
            if hasattr(type(value), "partial_fit") and name in _partially_fitted(self._frame.f_code):
                self._watch_variable(name, value, lambda fitted: len(getattr(fitted, "__dict__", ())))
            elif any(value is item for item in self._passed.values()) and _sample(value):
                self._watch_variable(name, value, _sample)
        if "torch" in sys.modules:
            from torch.optim.optimizer import register_optimizer_step_pre_hook

            self._hook = register_optimizer_step_pre_hook(self._before_update)

    def stepped(self) -> None:
        self._steps += 1
        if self._steps == 1 and not self._passed and not self._optimisers:
            # From here, and not from the start: a buffer that each step overwrites starts alike too.
            for name, value in self._variables.items():
                if name not in self._watched and not np.isscalar(value) and _sample(value):
                    self._watch_variable(name, value, _sample)
        if len(self._updating_steps) == _WATCHED_STEPS and self._hook:
            self._hook.remove()

    def samples(self) -> Samples:
        if self._ended is not None:
            return self._ended
        return {key: (watched.first, watched.sample()) for key, watched in self._watched.items()}

    def end(self) -> None:
        if self._hook:
            self._hook.remove()
        self._ended, restarted = self.samples(), []
        for key, watched in self._watched.items():
            (first, last), now = self._before.get(key, (None, None)), self._ended[key][1]
            if watched.builds_up and None not in (last, now) and last != first == watched.first != now:
                restarted.append(watched)
        # To reset what was passed is the objective's own wish.
        saved = set(_reachable(self._passed)) if restarted else set()
        if missing := [self._name(w.holder(), w.name) for w in restarted if id(w.holder()) not in saved]:
            passed = {key: self._name(value, key) for key, value in self._passed.items()}
            self.fault = _describe(list(dict.fromkeys(missing)), passed)
        self._watched, self._variables = {}, {}
        del self._frame

    def _name(self, value: Any, otherwise: str) -> str:
        """That of the variable that is it, or else of the largest module that has it as a weight."""
        sizes: dict[str, int] = {}
        for name, variable in self._variables.items():
            if variable is value:
                return name
            if "torch" in sys.modules and isinstance(variable, sys.modules["torch"].nn.Module):
                weights = set(map(id, variable.parameters()))
                sizes |= {name: len(weights)} if id(value) in weights else {}
        return max(sizes, key=sizes.__getitem__, default=otherwise)

    def _watch_variable(self, name: str, value: Any, sampler: Callable[[Any], Any]) -> None:
        first = sampler(value)

        def current() -> Any:
            """`w = w - step` leaves the object that was passed as it was."""
            return self._frame.f_locals.get(name) if sampler is _sample and _sample(value) == first else value

        self._watched[name] = _Watched(name, current, sampler)

    def _before_update(self, optimiser: Any, *_: Any) -> None:
        torch = sys.modules["torch"]
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return
        self._updating_steps.add(self._steps)
        for number, (known, step) in enumerate(self._optimisers):
            if known() is optimiser:
                if step < self._steps:  # It outlasts a step, unlike the optimiser of an inner loop.
                    self._optimisers[number] = known, self._steps
                    for key, watched in self._watched.items():
                        if key.startswith(f"{number} ") and not watched.builds_up:
                            watched.builds_up = (
                                watched.name == "scheduler" or watched.sample() != watched.first
                            )
                return
        if len(self._optimisers) < _PARTS:
            self._watch_optimiser(optimiser)

    def _watch_optimiser(self, optimiser: Any) -> None:
        from torch.optim.lr_scheduler import LRScheduler

        weights = [w for group in optimiser.param_groups for w in group["params"] if w.requires_grad]
        parts: list[tuple[str, Any, Callable[[Any], Any]]] = [
            *(("model", weight, _sample) for weight in weights[:1] + _spread(weights)),
            ("optimizer", optimiser, lambda live: any(live.state.values())),
            *[
                ("scheduler", value, _sample_schedule)
                for value in self._variables.values()
                if isinstance(value, LRScheduler) and getattr(value, "optimizer", None) is optimiser
            ][-1:],  # One that chains others is made after them.
        ]
        for index, (name, value, sampler) in enumerate(parts):
            key = f"{len(self._optimisers)} {type(optimiser).__name__} {name} {index}"
            self._watched[key] = _Watched(name, weakref.ref(value), sampler, builds_up=False)
        self._optimisers.append((weakref.ref(optimiser), self._steps))


@lru_cache(maxsize=8)
def _partially_fitted(code: CodeType) -> set[str]:
    """The variables on which this code calls `partial_fit`. A scaler may have it and not use it."""
    loads = (one.argval for one, then in pairwise(dis.get_instructions(code)) if then.argval == "partial_fit")
    return {loaded[-1] if isinstance(loaded, tuple) else loaded for loaded in loads}


def _sample_schedule(scheduler: Any) -> Any:
    """With its rates, since one that is built from `trial.start` counts from 0 and is right."""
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


def _describe(missing: list[str], passed: dict[str, str]) -> str:
    """`passed` has the variable of each name that `trial.steps()` got."""
    call = ", ".join([*(f"{key}={name}" for key, name in passed.items()), *(f"{n}={n}" for n in missing)])
    fix = f"Pass all that changes in training: trial.steps({call})."
    if replaced := next((name for name in missing if name in passed.values()), None):
        fix = (
            "trial.steps() saves the object that it was given, and the loop puts another in its place. "
            f'Change {replaced} in place, or keep it in a dict that you pass: state["{replaced}"] = ...'
        )
    return (
        f"The objective starts {wording.listed([f'`{name}`' for name in missing])} over after each pause, "
        f"so its scores would be wrong.\n{fix}\nThen start a new study."
    )
