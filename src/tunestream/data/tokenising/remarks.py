"""Warnings about rows that are not bad. The token cache stores these kinds by name."""

CUT = "cut"
DROPPED = "dropped"
SPLIT = "split"
SPECIAL_TOKENS = "special tokens"
TOOLS_WRITTEN_OUT = "tools written out"
TOOLS_LEFT_OUT = "tools left out"
SYSTEM_MOVED = "system moved"
TURNS_JOINED = "turns joined"
REASONING_DROPPED = "reasoning dropped"

_RAISE = "Raise train.max_length to keep more."
_WORDS = {
    CUT: ("example", "cut short by max_length", _RAISE),
    DROPPED: ("example", "dropped, since max_length left nothing to train", _RAISE),
    SPLIT: ("chat", "longer than max_length, split at the turns", "Later parts don't see the earlier turns."),
    SPECIAL_TOKENS: (
        "row",
        "with special tokens inside the data",
        "The model reads them as control tokens, not as text. Remove them unless you mean that.",
    ),
    TOOLS_WRITTEN_OUT: (
        "chat",
        "with tools or tool calls that the chat template would drop, written out as text",
        "Write them the same way at inference; `tunestream inspect` shows how.",
    ),
    TOOLS_LEFT_OUT: ("example", "with uncalled tools left off the list to fit max_length", _RAISE),
    SYSTEM_MOVED: (
        "chat",
        "with the system prompt moved into the user's turn, since the chat template takes none",
        "Do the same at inference.",
    ),
    TURNS_JOINED: (
        "chat",
        "with turns joined so that user and assistant alternate, as the chat template demands",
        "Do the same at inference.",
    ),
    REASONING_DROPPED: (
        "chat",
        "whose last answer has reasoning that the chat template drops",
        "To train on it, set a chat_template that keeps it.",
    ),
}


def count_remark(kind: str, count: int) -> str:
    noun, what, _ = _WORDS[kind]
    return f"{count:,} {noun}{'' if count == 1 else 's'} {what}"


def describe_remark(kind: str, count: int, where: str) -> str:
    """One warning for `count` remarks of a kind. `where` is the first of them, as "file:line"."""
    return f"{count_remark(kind, count)} ({'at' if count == 1 else 'first at'} {where}). {_WORDS[kind][2]}"
