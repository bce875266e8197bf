"""Warnings about rows that are not bad. The token cache stores these kinds by name.

A kind with a colon is followed by a detail. It is not counted, so a shard notes it only once.
"""

import json
import shlex
from collections.abc import Callable, Iterator, Mapping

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
HALF_A_PAIR = "half a pair"

UNUSED_COLUMN, UNUSED_FIELD = "unused column:", "unused field:"
UNUSED_RATING, NO_FLAG = "unused rating:", "unused, with no flag:"
UNUSED_MEDIA = "unused media:"
CHANGED = "changed:"
"""No warning: release 0.1.0 gave the row other tokens, so its studies can't go on with it."""
CHANGED_IN_2 = "changed in 2:"
"""No warning: likewise for studies whose store has format 1, and those before them."""
TEXT_PAIRS = CHANGED + "both texts of a pair are read"

_MOST_DETAILS = 40
_RAISE = "Raise train.max_length to keep more."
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
    HALF_A_PAIR: ("row", "with a rejected answer, which is unused", "To train on pairs, add --task dpo."),
}


def count_remark(kind: str, count: int) -> str:
    noun, what, _ = _WORDS[kind]
    return f"{count:,} {noun}{'' if count == 1 else 's'} {what}"


def describe_remark(kind: str, count: int, where: str) -> str:
    """One warning for `count` remarks of a kind. `where` is the first of them, as "file:line"."""
    return f"{count_remark(kind, count)} ({'at' if count == 1 else 'first at'} {where}). {_WORDS[kind][2]}"


def unused_column(path: str, key: str, templates: Mapping[str, str]) -> str:
    """`templates` read the row as it is read now, and the column belongs in the one under `key`."""
    return UNUSED_COLUMN + json.dumps([path, key, templates])


def describe_unused(places: Mapping[str, int], locate: Callable[[int], str]) -> Iterator[str]:
    """Warnings for those of these remarks that name something unused, given where each was first made."""
    advice: dict[str, tuple[list[str], dict[str, str], str]] = {}
    for remark in [remark for remark in places if remark.startswith("unused")][:_MOST_DETAILS]:
        where = locate(places[remark])
        if remark.startswith(UNUSED_FIELD):
            yield (
                f'Messages have the field "{remark.removeprefix(UNUSED_FIELD)}", which is unused (first at '
                f"{where}). To train on it, join it to their content with `transform`."
            )
        elif remark.startswith(UNUSED_RATING):
            yield (
                f'The column "{remark.removeprefix(UNUSED_RATING)}" is unused (first at {where}). If it '
                "rates the answers, leave the bad ones out with `filter`."
            )
        elif remark.startswith(UNUSED_MEDIA):
            yield f'The column "{remark.removeprefix(UNUSED_MEDIA)}" is unused: only text is trained.'
        elif remark.startswith(NO_FLAG):
            yield (
                f'The column "{remark.removeprefix(NO_FLAG)}" is unused (first at {where}). To use it, join '
                "it to the prompt or the answer with `transform`."
            )
        elif remark.startswith(UNUSED_COLUMN):
            path, key, templates = json.loads(remark.removeprefix(UNUSED_COLUMN))
            paths, wider, _ = advice.setdefault(repr(templates), ([], templates, where))
            paths.append(f'"{path}"')
            parts = [wider.get(key, ""), f"{{{path}}}"]
            wider[key] = " ".join(reversed(parts) if key == "completion" else parts).strip()
    for paths, templates, where in advice.values():
        named, them = ("column {} is", "it") if len(paths) == 1 else ("columns {} are", "them")
        yield (
            f"The {named.format(', '.join(paths))} unused (first at {where}). To use {them}, add: "
            f"{as_flags(templates)}"
        )


def as_flags(templates: Mapping[str, str]) -> str:
    """Quoted for a shell, since the names of columns are the user's text."""
    return " ".join(f"--{key.replace('_', '-')} {_quoted(text)}" for key, text in templates.items())


def _quoted(text: str) -> str:
    return shlex.quote(text) if set(text) & set('$`"\\!') else f'"{text}"'
