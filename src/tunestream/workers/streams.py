"""A `datasets.IterableDataset` passed to `trial.steps()`. Its own `state_dict()` is exact only in part."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from tunestream.errors import InputError

_FIX = "Give its rows to tune(data=...) or tunestream.stream(), which shuffle and resume exactly."


class _Once(dict[str, Any]):
    """`datasets` would begin every later pass at a loaded position too."""

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        if key == "examples_iterable":
            self.clear()
        return value


class DatasetStreams:
    """Watches the loop of a trial that pauses. A stream may also lie in a loader."""

    def __init__(self, passed: Mapping[str, Any]) -> None:
        kind = getattr(sys.modules.get("datasets"), "IterableDataset", ())
        inside = {
            name: getattr(value, "__dict__", {}).get("dataset", value) for name, value in passed.items()
        }
        self._streams = {name: value for name, value in inside.items() if isinstance(value, kind)}
        self._passes: dict[str, list[Any]] = {name: [] for name in self._streams}
        """Each pass has a state of its own."""
        for stream in self._streams.values():
            if stream._starting_state_dict:
                stream.load_state_dict(_Once(stream._starting_state_dict))

    def after_step(self, step: int, start: int, stop: int) -> None:
        for name, stream in self._streams.items():
            passes = self._passes[name]
            if not passes or passes[-1] is not stream._state_dict:
                passes.append(stream._state_dict)
            if stream.epoch >= step:  # With an epoch of its own for each step, no position is needed.
                continue
            if stream.epoch:
                fault = "a resumed trial would count the epochs of its set_epoch() from the start"
            elif any("BufferShuffled" in type(part).__name__ for part in _parts(stream._ex_iterable)):
                fault = "its shuffle() loses the rows in its buffer at each pause"
            elif len(passes) == stop - start > 2:
                fault = "each step begins a new pass over it, which a saved position would cut short"
            else:
                continue
            raise InputError(f'The `datasets` stream "{name}" cannot resume exactly: {fault}.\n{_FIX}')


def _parts(iterable: Any) -> Iterator[Any]:
    yield iterable
    for inner in filter(
        None, [getattr(iterable, "ex_iterable", None), *getattr(iterable, "ex_iterables", ())]
    ):
        yield from _parts(inner)
