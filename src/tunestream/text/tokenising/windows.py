"""Which turns of a long chat go together."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, pairwise, takewhile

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


def shortenings(
    prompt: list[Turn], answers: list[Turn], tools: Tools
) -> Iterator[tuple[list[Turn], Tools, str]]:
    """Ever shorter forms of the prompt and the tools, each with its remark."""
    system = list(takewhile(lambda turn: turn.role == "system", prompt))
    pairs = enumerate(pairwise(turn.role for turn in prompt), 1)
    requests = [
        index for index, (before, role) in pairs if role == "user" and before not in ("user", "system")
    ]
    kept = prompt
    while requests:
        # One at a time near the end, and in larger strides before, so that a long history stays cheap.
        requests = requests[len(requests) // 8 :]
        kept = system + prompt[requests.pop(0) :]
        yield kept, tools, remarks.CUT
    called = {call.name for turn in kept + answers for call in turn.calls}
    needed = [index for index, tool in enumerate(tools) if tool["function"]["name"] in called]
    spare = [index for index in range(len(tools)) if index not in needed]
    while spare:
        del spare[-max(1, len(spare) // 4) :]
        yield kept, [tools[index] for index in sorted(needed + spare)], remarks.TOOLS_LEFT_OUT
