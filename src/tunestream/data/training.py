"""The endless stream of examples that one trial trains on."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import islice
from typing import Any, Generic, Self

from tunestream.data.examples import E, identity
from tunestream.data.mix import STATE_FORMAT, Mix, MixState
from tunestream.data.shuffle import Draw, Shuffle


class ExampleStream(Generic[E]):
    """Loading starts with `load_state_dict` or the first example."""

    def __init__(self, shuffles: list[Shuffle], shares: list[float]) -> None:
        self._shuffles, self._shares = shuffles, shares
        self.left_out: Collection[object] = ()
        """The `identity` of each example to pass over."""
        self._mix: Mix | None = None
        self._draws: Iterator[Draw] = iter(())
        self._peeked: tuple[E, MixState] | None = None

    @property
    def waited(self) -> float:
        """Seconds that the consumer was blocked on data."""
        return self._mix.waited if self._mix else 0.0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> E:
        example = self.peek()
        self._peeked = None
        return example

    def peek(self) -> E:
        if self._peeked is None:
            before = (self._mix or self._start(None)).state()
            self._peeked = self._draw(), before
        return self._peeked[0]

    def _draw(self) -> E:
        for _, encoded, index, source in islice(self._draws, 100_000 + 10 * len(self.left_out)):
            example: E = encoded.example(index, source)
            if not self.left_out or identity(example) not in self.left_out:
                return example
        raise ValueError("Every training row is left out.")

    def state_dict(self) -> dict[str, Any]:
        position = self._peeked[1] if self._peeked else self._mix and self._mix.state()
        return {"position": position, "format": STATE_FORMAT}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._start(state["position"])

    def close(self) -> None:
        if self._mix:
            self._mix.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit the threads have ended, and modules, this one too, may have lost their globals.
        if not is_finalizing():
            self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, state: MixState | None) -> Mix:
        self._mix = Mix(self._shuffles, self._shares, state=state)
        self._draws, self._peeked = iter(self._mix), None
        return self._mix
