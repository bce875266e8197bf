"""The hash that decides an example's split. It depends on the words alone: not on source, shape or model."""

from collections.abc import Sequence

from xxhash import xxh3_64_intdigest

from tunestream.data.shapes.items import Turn


def group_of(text: str) -> int:
    if "\r" in text:
        text = text.replace("\r\n", "\n")
    return xxh3_64_intdigest(text.strip().encode())


def prompt_of(turns: Sequence[Turn]) -> str:
    """What the user says before the first trained answer.

    System turns are left out, since two sources may put the same question under different ones.
    """
    asked: list[str] = []
    for turn in turns:
        if turn.role == "user":
            asked.append(turn.content)
        elif turn.trained and asked:
            break
    return "\n\n".join(asked or (turn.content for turn in turns))
