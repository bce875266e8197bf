"""Warnings about labels that are likely not the classes that the user has in mind."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Set

_MOST_NAMED = 10
_FEWEST_SCORES = 20


def doubts(counts: Counter[str]) -> Iterator[str]:
    """`counts` has the examples of each label."""
    spellings: dict[object, list[str]] = {}
    for label in sorted(counts):
        number = as_number(label)
        spellings.setdefault(plain_label(label) if number is None else number, []).append(label)
    if twins := [label for alike in spellings.values() if len(alike) > 1 for label in alike]:
        yield (
            f"The labels {listed(twins)} differ only in case or spelling, but each is a class of its own. "
            "Spell each class one way, in the file or with `transform`."
        )
    numbers = [key for key in spellings if isinstance(key, float)]
    if len(numbers) == len(spellings) and (
        not all(map(float.is_integer, numbers)) or len(numbers) > max(_FEWEST_SCORES, counts.total() / 2)
    ):
        yield (
            f"The labels look like scores, from {min(numbers):g} to {max(numbers):g}, and each of the "
            f"{len(counts):,} values is a class of its own. To predict the number, use --task regress."
        )
    if lists := [label for label in sorted(counts) if _is_list(label, counts)]:
        yield (
            f"The labels {listed(lists)} look like lists, and each list is a class of its own: a text can "
            "have only one. For several labels, use --task multilabel."
        )
    unlabelled = [label for label in counts if as_number(label) in (-1, -100)]
    if unlabelled and set(spellings) != {-1, 1}:
        yield (
            f"The label {listed(unlabelled)} is trained as a class. If it stands for unlabelled, leave those "
            "rows out with `filter`."
        )


def unscored(counts: Counter[str], scored: Mapping[str, Set[str]]) -> Iterator[str]:
    """`scored` has the labels of each held-out split."""
    lacking: dict[str, list[str]] = {}
    for label in sorted(counts):
        if splits := " and ".join(split for split, found in scored.items() if found and label not in found):
            lacking.setdefault(splits, []).append(label)
    for splits, labels in lacking.items():
        yield (
            f"The {splits} data has no example of the class{'es' * (len(labels) > 1)} {listed(labels)}, so "
            "the scores there, macro F1 too, say nothing of how well that is learned. A class with fewer "
            "than 4 different examples is too rare to hold out: add rows, or merge it into another."
        )


def as_number(label: str) -> float | None:
    return float(label) if re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", label) else None


def plain_label(label: str) -> str:
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)|\.$", "", label).casefold()


def _is_list(label: str, labels: Counter[str]) -> bool:
    parts = re.split(r"\s*[,;|]\s*", label)
    is_bracketed = label.startswith(("[", "('", "{")) and label.endswith(("]", ")", "}"))
    return is_bracketed or (len(parts) > 1 and any(part in labels for part in parts))


def listed(labels: Iterable[str]) -> str:
    named = [f'"{label[:40]}"' for label in labels]
    more = f" and {len(named) - _MOST_NAMED:,} more" if len(named) > _MOST_NAMED else ""
    return ", ".join(named[:_MOST_NAMED]) + more
