"""Whole examples, concatenated into packs of at most `max_length` tokens."""

from collections import deque
from collections.abc import Iterator
from typing import TypedDict

from tunestream.data.mix import Mix, MixState
from tunestream.data.shuffle import Draw

_LOOK_AHEAD = 64
"""Examples to choose from, beyond those that would fill the pack."""
_DRAWS_BETWEEN_SNAPSHOTS = 32


class PackState(TypedDict):
    """Examples that wait for a pack are drawn again on resuming, from `mark`: an earlier state of the mix."""

    mark: MixState
    drawn: int
    waiting: list[int]


class Packer:
    def __init__(self, mix: Mix, max_length: int, state: PackState | None = None) -> None:
        """`mix` stands at the start, or at `state["mark"]`."""
        self._mix, self._draws, self._max_length = mix, iter(mix), max_length
        self._drawn = 0
        self._waiting: list[tuple[int, Draw]] = []
        self._snapshots = deque([(0, mix.state())])
        if state:
            for _ in range(state["drawn"]):
                self._draw()
            self._waiting = [self._waiting[serial] for serial in state["waiting"]]

    def state(self) -> PackState:
        start, mark = self._snapshots[0]
        return {"mark": mark, "drawn": self._drawn - start, "waiting": [s - start for s, _ in self._waiting]}

    def __iter__(self) -> Iterator[list[Draw]]:
        waiting = self._waiting
        while waiting or self._draw():
            pack = [waiting.pop(place)[1] for place in self._choose()]
            oldest = waiting[0][0] if waiting else self._drawn
            while len(self._snapshots) > 1 and self._snapshots[1][0] <= oldest:
                self._snapshots.popleft()
            yield pack[::-1]

    def _choose(self) -> list[int]:
        """Places in the queue, last first: the oldest example, and the earliest that best fill the rest.

        It is the subset-sum problem. Bit n of `sums[i]` says that some of the i examples after the
        oldest add up to n tokens. An exact fit tends to turn up within a few examples more than it takes.
        """
        waiting = self._waiting
        room = max(0, self._max_length - waiting[0][1][0])
        fits = (2 << room) - 1
        sums, reachable, offered, spare = [1], 1, 0, _LOOK_AHEAD
        while not reachable >> room and spare and (len(sums) < len(waiting) or self._draw()):
            length = waiting[len(sums)][1][0]
            reachable = (reachable | reachable << length) & fits
            sums.append(reachable)
            offered += length
            spare -= offered > room
        chosen, left = [], reachable.bit_length() - 1
        for place in range(len(sums) - 1, 0, -1):
            if not sums[place - 1] >> left & 1:
                chosen.append(place)
                left -= waiting[place][1][0]
        return [*chosen, 0]

    def _draw(self) -> bool:
        draw = next(self._draws, None)
        if draw is None:
            return False
        self._waiting.append((self._drawn, draw))
        self._drawn += 1
        if self._drawn % _DRAWS_BETWEEN_SNAPSHOTS == 0:
            self._snapshots.append((self._drawn, self._mix.state()))
        return True
