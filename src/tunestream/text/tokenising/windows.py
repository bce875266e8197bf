"""Which turns of a long chat go together."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, takewhile

from tunestream.text import remarks
from tunestream.text.shapes.items import Tools, Turn, untrained

# A turn's header and ending, in characters' worth of tokens. It only guides the first guess.
_TURN_OVERHEAD = 20


class Exchanges:
    """A chat as its system turns, and then exchanges that each end with a trained answer."""

    def __init__(self, turns: list[Turn]) -> None:
        self._turns = turns
        self._system = list(takewhile(lambda turn: turn.role == "system", turns))
        self._bounds = [len(self._system), *(index + 1 for index, turn in enumerate(turns) if turn.trained)]
        sizes = [0, *accumulate(len(turn.content) + _TURN_OVERHEAD for turn in turns)]
        self._sizes = [sizes[bound] for bound in self._bounds]

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def window_end(self, start: int, share: float) -> int:
        """Where a window from exchange `start` stops if it holds about that share of the chat."""
        room = share * self._sizes[-1] - self._sizes[0]
        return max(start + 1, bisect_right(self._sizes, self._sizes[start] + room) - 1)

    def window(self, start: int, stop: int) -> list[Turn]:
        first = self._bounds[start]
        return [*self._system, *self._context(first), *self._turns[first : self._bounds[stop]]]

    def _context(self, first: int) -> list[Turn]:
        """A tool's result makes no sense without the call, nor that without the request."""
        turns = self._turns
        if turns[first].role == "user" or first == len(self._system):
            return []
        request = next((turns[i] for i in reversed(range(first)) if turns[i].role == "user"), None)
        call = [turns[first - 1]] if turns[first].role == "tool" else []
        return untrained([request, *call] if request else call)


def shortenings(turns: list[Turn], tools: Tools, answers: int = 1) -> Iterator[tuple[list[Turn], Tools, str]]:
    """Ever shorter forms of a chat that end in the same `answers` turns, each with its remark."""
    system = list(takewhile(lambda turn: turn.role == "system", turns))
    requests = [
        index
        for index in range(1, len(turns) - answers)
        if turns[index].role == "user" and turns[index - 1].role not in ("user", "system")
    ]
    kept = turns
    while requests:
        # One at a time near the end, and in larger strides before, so that a long history stays cheap.
        requests = requests[len(requests) // 8 :]
        kept = system + turns[requests.pop(0) :]
        yield kept, tools, remarks.CUT
    called = {call.name for turn in kept for call in turn.calls}
    spare = [index for index, tool in enumerate(tools) if tool["function"]["name"] not in called]
    left_out: set[int] = set()
    while spare:
        count = max(1, len(spare) // 4)
        left_out.update(spare[-count:])
        del spare[-count:]
        yield (
            kept,
            [tool for index, tool in enumerate(tools) if index not in left_out],
            remarks.TOOLS_LEFT_OUT,
        )
