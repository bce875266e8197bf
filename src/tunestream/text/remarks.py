"""Warnings about rows that are not bad. The token cache and studies store these kinds by name."""

from collections.abc import Callable, Iterator, Mapping

from tunestream import wording

CUT, DROPPED, SPLIT, TOOLS_LEFT_OUT = "cut", "dropped", "split", "tools left out"
TOOLS_WRITTEN_OUT, SYSTEM_MOVED, TURNS_JOINED = "tools written out", "system moved", "turns joined"
SPECIAL_TOKENS, REASONING_DROPPED, BY_ANSWER = "special tokens", "reasoning dropped", "by answer"
RATED_BAD, ALL_MASKED, MEDIA, UNLABELLED = "rated bad", "all masked", "media", "unlabelled"
UNWRITABLE = "unwritable"
# A kind with a colon is not counted. The first three are followed by a name.
UNUSED_COLUMN, UNUSED_FIELD, LOST_CHARACTER = "unused column:", "unused field:", "unwritable character:"
TEXT_PAIRS = "text pairs:"
"""No warning: it tells the study that its classifier takes two texts."""

_OF_EXAMPLES = (CUT, DROPPED, TOOLS_LEFT_OUT)
"""These count examples, of which a row may give several. The other kinds count rows."""
_RAISE, _SAVED = "Raise train.max_length to keep more.", "The chat template that a study saves does the same."
_WORDS = {
    CUT: ("cut short by max_length", _RAISE),
    DROPPED: ("dropped, since max_length left nothing to train", _RAISE),
    SPLIT: ("longer than max_length, split at the turns", "Later parts don't see the earlier turns."),
    TOOLS_LEFT_OUT: ("with uncalled tools left off the list to fit max_length", _RAISE),
    TOOLS_WRITTEN_OUT: ("with tools or calls that the chat template would drop, written out as text", _SAVED),
    SYSTEM_MOVED: ("with the system prompt in the user's turn, since the chat template takes none", _SAVED),
    TURNS_JOINED: ("with turns joined to alternate, as the chat template demands", "Do so at inference too."),
    SPECIAL_TOKENS: (
        "with text that spells a special token, which is trained as text",
        "Where you mean the token itself, write it in a template, such as --text or --prompt.",
    ),
    REASONING_DROPPED: (
        "with reasoning, for which the chat template has no place, so only the answers are trained",
        "To train on it, choose a thinking model, or join it to the answer with `transform`.",
    ),
    BY_ANSWER: (
        "made into an example for each answer, since the chat template drops earlier reasoning or its tags",
        "That takes more tokens.",
    ),
    RATED_BAD: ("left out, since the data rates the answer as bad", "If the column is no rating, rename it."),
    ALL_MASKED: ("left out, since the data masks every answer", "To train on one, take off its mask."),
    MEDIA: (
        "left out, since the answer may rest on images, audio or video, which the model never sees",
        'If the text is enough, name it with --prompt, as in --prompt "{messages}".',
    ),
    UNLABELLED: ("left out, with no label that was accepted or has a majority", "Finish labelling them."),
    UNWRITABLE: (
        "with characters in the answer that the model can never write, since its tokenizer lacks them",
        "They are trained and scored as the tokenizer reads them: as <unk>, a space or a look-alike.",
    ),
}
_USES = {
    UNUSED_COLUMN: "Only text that a shape or a template names is trained. To use a column, name it in "
    "--prompt, --completion, --system or --text. If it rates the answers, leave bad ones out with `filter`.",
    UNUSED_FIELD: "To use a field of a message, join it to the content with `transform`.",
    LOST_CHARACTER: "Replace them with `transform`, or choose a model of bytes, such as BART or ByT5.",
}
_MOST_NAMED = 40


def to_keep(noted: Mapping[int, list[str]]) -> list[tuple[int, str]]:
    """A shard's remarks as (row, kind), with each only as often as it counts."""
    kept: dict[object, tuple[int, str]] = {}
    for row, kinds in noted.items():
        for number, kind in enumerate(kinds):
            key = kind if ":" in kind else (row, number if kind in _OF_EXAMPLES else kind)
            kept.setdefault(key, (row, kind))
    return list(kept.values())


def count_remark(kind: str, count: int) -> str:
    return f"{wording.counted(count, 'example' if kind in _OF_EXAMPLES else 'row')} {_WORDS[kind][0]}"


def describe_remark(kind: str, count: int, where: str) -> str:
    """One warning for `count` remarks of a kind. `where` is the first of them, as "file:line"."""
    return f"{count_remark(kind, count)} ({'at' if count == 1 else 'first at'} {where}). {_WORDS[kind][1]}"


def describe_unused(places: Mapping[str, int], locate: Callable[[int], str]) -> Iterator[str]:
    """One warning each for columns, fields and characters, given where each remark was first made."""
    for kind, use in _USES.items():
        if found := [remark for remark in places if remark.startswith(kind)][:_MOST_NAMED]:
            names = ", ".join(f'"{remark.removeprefix(kind)}"' for remark in found)
            noun = kind.removesuffix(":") + "s" * (len(found) > 1)
            yield f"The rows have the {noun} {names} (first at {locate(places[found[0]])}). {use}"
