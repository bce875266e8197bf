"""Which of the data's labels are the classes of a head that the model brings along."""

from collections.abc import Callable, Sequence
from typing import Any

from tunestream.data.labels import as_number, plain_label


def head_classes(config: Any) -> list[str]:
    """Empty for a model that is no classifier."""
    if not any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
        return []
    return [str(config.id2label[index]) for index in range(config.num_labels)]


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
