"""What a row means, whatever its shape. Nothing here knows of tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Unusable(Exception):
    """The row gives no example. The message says why."""


class NotToLearn(Exception):
    """The data says not to train on the row, which is no fault. The message is a kind of remark."""


Parts = tuple[tuple[str, bool], ...]
"""Stretches of a text, and whether each is trained. Empty where all of it is."""


class Call(NamedTuple):
    name: str
    arguments: str
    """JSON text."""
    id: str | None = None


class Turn(NamedTuple):
    role: str
    """system, user, assistant or tool."""
    content: str
    trained: bool = False
    calls: tuple[Call, ...] = ()
    details: dict[str, str] | None = None
    """Other keys that chat templates read: name, tool_call_id and reasoning_content."""
    parts: Parts = ()

    @property
    def is_empty(self) -> bool:
        return not self.calls and (not self.content or self.content.isspace())


Tools = Sequence[dict[str, Any]]


class Chat(NamedTuple):
    turns: list[Turn]
    """The last one is trained."""
    tools: Tools = ()


class Preference(NamedTuple):
    prompt: list[Turn]
    """None of these is trained."""
    chosen: list[Turn]
    rejected: list[Turn]
    tools: Tools = ()


class Text(NamedTuple):
    text: str
    parts: Parts = ()


class Labelled(NamedTuple):
    text: str
    label: str
    text_pair: str = ""


Item = Chat | Preference | Text | Labelled


def untrained(turns: Sequence[Turn]) -> list[Turn]:
    return [turn._replace(trained=False, parts=()) for turn in turns]


def as_question(item: Item) -> Item:
    """A chat up to what it last asks, with a stand-in as its only trained answer."""
    if not isinstance(item, Chat | Preference):
        return item
    turns = untrained(item.turns if isinstance(item, Chat) else item.prompt)
    while turns and turns[-1].role == "assistant":
        turns.pop()
    return Chat([*turns, Turn("assistant", "A", trained=True)], item.tools)
