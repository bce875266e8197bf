"""Several sources as one stream, in which each has its share of the cost."""

import heapq
import math
from collections.abc import Iterator, Sequence

from tunestream.data.shuffle import Draw, Position, Shuffle

STATE_FORMAT = 2
MixState = list[int]
"""The epoch, then for each source its cost so far and its position."""


class Mix:
    """The next example comes from the source that is furthest behind its share. Nothing is random,
    so shares hold to within one example over any window.

    With `in_step`, a source that has ended its epoch waits for the others to end theirs.
    """

    def __init__(
        self,
        shuffles: Sequence[Shuffle],
        shares: Sequence[float],
        *,
        in_step: bool = False,
        epochs: int | None = None,
        state: MixState | None = None,
    ) -> None:
        self.shuffles, self._shares = shuffles, shares
        self._in_step, self._epochs = in_step, epochs
        stride = 1 + len(Position._fields)
        self._epoch, *rest = state or [0] * (1 + stride * len(shuffles))
        self._spent = rest[::stride]
        for number, shuffle in enumerate(shuffles):
            shuffle.start(Position(*rest[number * stride + 1 : (number + 1) * stride]))

    @property
    def waited(self) -> float:
        return sum(shuffle.loader.waited for shuffle in self.shuffles)

    def state(self) -> MixState:
        state = [self._epoch]
        for spent, shuffle in zip(self._spent, self.shuffles, strict=True):
            state += (spent, *shuffle.position())
        return state

    def __iter__(self) -> Iterator[Draw]:
        while self._epoch != self._epochs:
            yield from self._until(self._epoch + 1 if self._in_step else math.inf)
            self._epoch, self._spent = self._epoch + 1, [0] * len(self._spent)
            for shuffle in self.shuffles:
                shuffle.source.bad_rows.report()

    def close(self) -> None:
        for shuffle in self.shuffles:
            shuffle.loader.cancel()
        for shuffle in self.shuffles:
            shuffle.loader.close()

    def _until(self, epoch: float) -> Iterator[Draw]:
        shuffles, shares, spent = self.shuffles, self._shares, self._spent
        # An example is due when its middle is, so long examples come neither early nor late.
        queue = [
            ((spent[number] + draw[0] / 2) / shares[number], number, draw)
            for number, shuffle in enumerate(shuffles)
            if (draw := shuffle.peek(epoch))
        ]
        heapq.heapify(queue)
        while queue:
            _, number, due = queue[0]
            shuffle = shuffles[number]
            shuffle.taken += 1
            spent[number] += due[0]
            yield due
            if draw := shuffle.peek(epoch):
                heapq.heapreplace(queue, ((spent[number] + draw[0] / 2) / shares[number], number, draw))
            else:
                heapq.heappop(queue)
