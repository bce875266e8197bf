"""Notices a model, optimiser or scheduler that was not passed to `trial.steps()`, and so starts over.

A checkpoint notes how each of the objective's variables that training changed had begun. One that begins the
next segment alike was not restored. So an objective that restores its state by hand is not refused.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from types import FrameType
from typing import Any

import numpy as np

from tunestream import wording


class UnsavedState:
    """Watches one segment's loop. `frame` is the objective's, which called `trial.steps(**passed)`."""

    def __init__(self, passed: Mapping[str, Any], frame: FrameType) -> None:
        self._passed, self._frame = set(map(id, passed.values())), frame
        self._first: dict[str, str] = {}
        # `w = w - step` leaves a passed array behind.
        self._watch(lambda value: _is_trained(value) or id(value) in self._passed)

    def after_first_step(self) -> None:
        """Where nothing was passed, arrays count too. Before a step, a buffer would look like a restart."""
        if not self._passed:
            self._watch(lambda value: hasattr(type(value), "flatten") and not np.isscalar(value))

    def changed(self) -> dict[str, str]:
        """The first sample of each variable that has changed since, and won't be saved."""
        unsaved = {name: value for name, value in self._variables() if id(value) not in self._passed}
        return {
            name: first
            for name, first in self._first.items()
            if name in unsaved and _sample(unsaved[name]) != first
        }

    def _watch(self, is_wanted: Callable[[Any], bool]) -> None:
        for name, value in self._variables():
            if is_wanted(value) and (sample := _sample(value)):
                self._first.setdefault(name, sample)

    def _variables(self) -> Iterator[tuple[str, Any]]:
        """Also the models and optimisers that lie one level inside a variable, as `self.model` does."""
        variables = dict(self._frame.f_locals)
        yield from variables.items()
        named = set(map(id, variables.values()))
        for name, value in variables.items():
            if not _is_trained(value) and id(value) not in self._passed:
                inside = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", {})
                parts = islice(inside.items() if isinstance(inside, Mapping) else enumerate(inside), 100)
                yield from ((f"{name}.{key}", v) for key, v in parts if _is_trained(v) and id(v) not in named)


def describe_restarts(before: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    """The refusal, given what `changed` found in two segments in a row."""
    if not (names := [f"`{name}`" for name, first in now.items() if before.get(name) == first]):
        return None
    return (
        f"The objective starts {wording.listed(names)} over after each pause, so its scores would be wrong.\n"
        "Pass all that changes in training to trial.steps(). Keep what the loop replaces, as "
        "`w = w - step` does, in a dict that you pass.\nThen start a new study."
    )


def _is_trained(value: Any) -> bool:
    kind = type(value)
    return hasattr(kind, "state_dict") or (hasattr(kind, "partial_fit") and hasattr(kind, "predict"))


def _sample(value: Any, depth: int = 3) -> str:
    """A few of its numbers, as text."""
    kind = type(value)
    if hasattr(kind, "named_parameters"):
        return _sample([weight for weight in value.parameters() if weight.requires_grad])
    if hasattr(kind, "add_param_group"):
        return str(any(value.state.values()))
    if hasattr(kind, "get_last_lr"):  # One that is offset by `trial.start` counts from 0, at another rate.
        return _sample([getattr(value, name, None) for name in ("last_epoch", "_last_lr")])
    if hasattr(kind, "partial_fit"):  # Fitting adds attributes.
        return str(len(getattr(value, "__dict__", ())))
    if isinstance(value, dict | list | tuple) and depth:
        items = list(value.values()) if isinstance(value, dict) else value
        return " ".join(_sample(item, depth - 1) for item in items[:: -(len(items) // 8 + 1)])
    with suppress(AttributeError, RuntimeError, TypeError, ValueError):  # No array, or one without data.
        flat = value.reshape(-1)
        return repr(flat[:: len(flat) // 16 + 1].tolist())
    return repr(value) if isinstance(value, float | int) else ""
