"""Warnings about rows that are not bad. The token cache stores these kinds by name.

A kind with a colon is followed by a detail. It is not counted, so a shard notes it only once.
"""

CUT = "cut"
DROPPED = "dropped"
SPLIT = "split"
SPECIAL_TOKENS = "special tokens"
TOOLS_WRITTEN_OUT = "tools written out"
TOOLS_LEFT_OUT = "tools left out"
SYSTEM_MOVED = "system moved"
TURNS_JOINED = "turns joined"
REASONING_DROPPED = "reasoning dropped"
BY_ANSWER = "by answer"
RATED_BAD = "rated bad"
ALL_MASKED = "all masked"
MEDIA = "media"
UNLABELLED = "unlabelled"

UNUSED_COLUMN, UNUSED_FIELD = "unused column:", "unused field:"
TEXT_PAIRS = "text pairs:"
"""No warning: it tells the study that its classifier takes two texts."""

_RAISE = "Raise train.max_length to keep more."
_SAVED = "The chat template that a study saves does the same."
_WORDS = {
    CUT: ("example", "cut short by max_length", _RAISE),
    DROPPED: ("example", "dropped, since max_length left nothing to train", _RAISE),
    SPLIT: ("chat", "longer than max_length, split at the turns", "Later parts don't see the earlier turns."),
    SPECIAL_TOKENS: (
        "row",
        "with text that spells a special token, which is trained as text",
        "Where you mean the token itself, write it in a template, such as --text or --prompt.",
    ),
    TOOLS_WRITTEN_OUT: (
        "chat",
        "with tools or tool calls that the chat template would drop, written out as text",
        _SAVED,
    ),
    TOOLS_LEFT_OUT: ("example", "with uncalled tools left off the list to fit max_length", _RAISE),
    SYSTEM_MOVED: (
        "chat",
        "with the system prompt moved into the user's turn, since the chat template takes none",
        _SAVED,
    ),
    TURNS_JOINED: (
        "chat",
        "with turns joined so that user and assistant alternate, as the chat template demands",
        "Do the same at inference.",
    ),
    REASONING_DROPPED: (
        "chat",
        "with reasoning, for which the chat template has no place, so only the answers are trained",
        "To train on it, choose a thinking model, or join it to the answer with `transform`.",
    ),
    BY_ANSWER: (
        "chat",
        "made into an example for each answer, since the chat template drops earlier reasoning or its tags",
        "Each answer is trained on the prompt that it is served with, which takes more tokens.",
    ),
    RATED_BAD: (
        "row",
        "left out, since the data rates the answer as bad",
        "If the column is no rating, give it another name.",
    ),
    ALL_MASKED: (
        "row",
        "left out, since the data masks all that could be trained",
        "To train on such a row, take off its mask or its weight of 0.",
    ),
    MEDIA: (
        "row",
        "left out, since the answer may rest on images, audio or video, which the model never sees",
        'If the text is enough, name it with --prompt, as in --prompt "{messages}".',
    ),
    UNLABELLED: (
        "row",
        "left out, with no label that was accepted, or that most annotators agree on",
        "To use them, finish labelling them.",
    ),
}


def count_remark(kind: str, count: int) -> str:
    noun, what, _ = _WORDS[kind]
    return f"{count:,} {noun}{'' if count == 1 else 's'} {what}"


def describe_remark(kind: str, count: int, where: str) -> str:
    """One warning for `count` remarks of a kind. `where` is the first of them, as "file:line"."""
    return f"{count_remark(kind, count)} ({'at' if count == 1 else 'first at'} {where}). {_WORDS[kind][2]}"
