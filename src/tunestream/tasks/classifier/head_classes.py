"""Which of the data's labels are the classes of a head that the model brings along."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tunestream.data.labels import as_number, plain_label
from tunestream.errors import InputError, suggest


def head_classes(config: Any, of: str = "Sequence") -> list[str]:
    """Empty unless it classifies a sequence, or whatever else `of` names as transformers does."""
    if not any(name.endswith(f"For{of}Classification") for name in config.architectures or ()):
        return []
    return [str(config.id2label[index]) for index in range(config.num_labels)]


def check_labels(name: str, labels: Iterable[str], classes: Sequence[str]) -> None:
    if unknown := sorted(set(labels) - set(classes)):
        unlabelled = "-1 as a rule stands for unlabelled." if "-1" in unknown else ""
        raise InputError(
            f"{name} has labels that the training data lacks: {', '.join(unknown[:5])}. "
            f"{unlabelled or suggest(unknown[0], classes)}\n"
            "Check their spelling, add training rows for them, or leave them out with `filter`."
        )


def in_head_order(classes: Sequence[str], labels: Sequence[str]) -> list[str] | None:
    """The classes, spelled as the data's labels where it has them. None if some label is none of them."""
    ways: list[tuple[Sequence[object], Callable[[str], object]]] = [
        (classes, str),
        ([_loosely(name) for name in classes], _loosely),
        (range(len(classes)), as_number),
    ]
    for known, key in ways:
        numbers = {name: number for number, name in reversed(list(enumerate(known)))}
        places = {numbers[key(label)]: label for label in labels if key(label) in numbers}
        if len(places) == len(labels):
            return [places.get(index, name) for index, name in enumerate(classes)]
    return None


def _loosely(label: str) -> object:
    number = as_number(label)
    return plain_label(label) if number is None else number
