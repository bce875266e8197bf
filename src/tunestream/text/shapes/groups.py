"""The words of a chat that decide its split."""

import re
from collections import Counter
from collections.abc import Container, Sequence

from tunestream.text.shapes.items import Turn

_GREETING = re.compile(
    r"(?:\W|\b(?:hi|hello|hey|there|good (?:morning|afternoon|evening)|start|hallo|hola|bonjour|你好)\b)*+",
    re.IGNORECASE,
)
_LONGEST_GREETING = 32
_MIN_CHATS, _STOCK_SHARE = 8, 0.8


def prompt_of(turns: Sequence[Turn], stock: Container[str] = ()) -> str:
    """What the user says before the first trained answer.

    System turns are left out, since two sources may put the same question under different ones. So are
    greetings and `stock` turns where the user goes on to say more, or all such chats would be one group.
    """
    if len(turns) > 2:
        informative = (
            i for i, turn in enumerate(turns) if turn.role == "user" and _is_informative(turn.content, stock)
        )
        turns = turns[next(informative, 0) :]
    asked: list[str] = []
    for turn in turns:
        if turn.role == "user":
            asked.append(turn.content)
        elif turn.trained and asked:
            break
    return "\n\n".join(asked or (turn.content for turn in turns))


def stock_turns(chats: Sequence[Sequence[Turn]]) -> frozenset[str]:
    """What the user says in nearly all longer chats, such as a scripted first turn or worked examples."""
    said = [[turn.content for turn in turns if turn.role == "user"] for turns in chats]
    longer = [set(texts) for texts in said if len(texts) > 1]
    counts = Counter(text for texts in longer for text in texts)
    least = max(_MIN_CHATS, _STOCK_SHARE * len(longer))
    return frozenset(text for text, count in counts.items() if count >= least)


def _is_informative(text: str, stock: Container[str]) -> bool:
    return text not in stock and not (len(text) <= _LONGEST_GREETING and _GREETING.fullmatch(text))
