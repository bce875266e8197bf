"""What is scored: the same rows, as the examples that each study makes of them."""

import logging
import math
from collections.abc import Container, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from tunestream.config.source import Source
from tunestream.data.encoded_source import EncodedSource
from tunestream.data.examples import Example
from tunestream.errors import InputError
from tunestream.inference.reading import Rows, StudyReader, examples_of, read_rows
from tunestream.train.scores import HeldOut

logger = logging.getLogger("tunestream")

_STREAMED_BYTES, _GENERATED_BYTES = 64 << 20, 8 << 20
"""A stream's holdout lies within its first few megabytes. A generator may be slow, and may never end."""
_MOST_HELD_OUT = 2000
"""Of each source. A study scores only a part of a large group, and so does `compare`."""


class Case(NamedTuple):
    """A row, or where the studies cut it at the same places, each of its passages."""

    source: str
    row: int
    examples: list[list[Example]]
    """For each study."""


def count_examples(cases: Sequence[Case]) -> int:
    """Two studies may cut a case into different numbers of examples, so there it counts once."""
    return sum(len(case.examples[0]) if len(case.examples) == 1 else 1 for case in cases)


def cases_of(source: str, rows: Sequence[Rows]) -> Iterator[Case]:
    """Those that all studies have."""
    for place, (number, _) in rows[0].items():
        sides = [each[place][1] if place in each else [] for each in rows]
        groups = [dict.fromkeys(example.group for example in side) for side in sides]
        if all(each == groups[0] for each in groups):
            for group in groups[0]:
                yield Case(source, number, [[e for e in side if e.group == group] for side in sides])
        elif all(sides):
            yield Case(source, number, sides)


def held_out_of(cases: Sequence[Case], side: int) -> HeldOut:
    """As one of the studies reads them. The sources weigh alike."""
    held_out = HeldOut({}, {case.source: 1.0 for case in cases})
    for case in cases:
        held_out.examples.setdefault(case.source, []).extend(case.examples[side])
    return held_out


def common_test_set(readers: Sequence[StudyReader], role: str = "test") -> list[Case]:
    """From the last study's files, which as a rule are the newest, or failing that from another's.

    Rows go by their group's hash, so they are still found in a file that has been edited or has grown.
    """
    tests, cases = [_test_groups(reader, role) for reader in readers], list[Case]()

    def is_held_out(case: Case) -> bool:
        return all(e.group in groups for groups, side in zip(tests, case.examples, strict=True) for e in side)

    for owner in reversed(readers):
        given = owner.study.sources(role)
        for stored in given or owner.study.sources("data"):
            rows = [_search(r, stored, groups, r is owner) for r, groups in zip(readers, tests, strict=True)]
            found = list(filter(is_held_out, cases_of(stored["name"], rows)))
            cases += found if given else found[:: len(found) // _MOST_HELD_OUT + 1]
        if cases:
            break
    return cases


def _test_groups(reader: StudyReader, role: str) -> set[int]:
    def groups_of(role: str) -> set[int]:
        sources = reader.study.sources(role)
        return {example.group for stored in sources for example in examples_of(_search(reader, stored))}

    if reader.study.sources(role):
        return groups_of(role) - (groups_of("validation") if role == "test" else set())
    return set(reader.study.held_out.get(role, ()))


def _search(
    reader: StudyReader, stored: dict[str, Any], groups: Container[int] | None = None, is_own: bool = True
) -> Rows:
    """One of the study's own sources is read with all of its keys, and another study's as new data."""
    origin = {key: stored[key] for key in ("path", "generator", "name", "load") if key in stored}
    try:
        given = Source.parse(stored | {"strict": False} if is_own else origin)
        with closing(EncodedSource(given, reader.encoder) if is_own else reader.open(given)) as source:
            limit = _GENERATED_BYTES if given.generator else _STREAMED_BYTES
            return read_rows(source, groups, math.inf if source.window(0).last else limit)
    except InputError as error:
        cause = str(error).splitlines()[0]
        logger.warning(f"{stored['name']} can't be read for {reader.study.name}. {cause}")
        return {}
