"""CoNLL files: a word and its tag on each line, and a blank line after each sentence."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import groupby

import orjson

from tunestream.data.reading.files import File
from tunestream.data.reading.records import Kind, Part, by_line, generated
from tunestream.data.reading.text import reading
from tunestream.errors import InputError

_TAGGED = re.compile(r"\S.*\s(?:O|([BI])-\S+)\s*$")
_NO_WORD = re.compile(r"\ufeff?-DOCSTART-|# (?!(?:.*\s)?(?:O|[BI]-\S+)\s*$)")
"""The start of a document, or a comment."""
_STARTS_WITH_NO_WORD = re.compile(r"(\d+|O|[BI]-\S+)\s")


def looks_like_conll(head: str) -> bool:
    """Such files are often called train.txt or train.tsv."""
    lines, words = _first_lines(head)
    tags = [match[1] for line in words if (match := _TAGGED.match(line))]
    return len(words) < len(lines) and any(tags) and len(tags) > 0.9 * len(words)


def _first_lines(head: str) -> tuple[list[str], list[str]]:
    """All, and those with a word."""
    lines = head.splitlines()[:500]
    return lines, [line for line in lines if line.strip() and not _NO_WORD.match(line)]


def open_conll(file: File, head: str, encoding: str) -> Part:
    """The word is in the first column, and the tag in the last."""
    words = _first_lines(head)[1]
    if sum(bool(_STARTS_WITH_NO_WORD.match(line)) for line in words) > 0.9 * len(words):
        raise InputError(
            f"{file.name} has numbers or tags in its first column, as in {words[0][:40]!r}. Save it with "
            "the word in the first column, and the tag in the last."
        )

    def records() -> Iterator[tuple[int, Kind, bytes]]:
        with reading(file, encoding, None) as text:
            lines = (
                (n, line.strip(" \t\n\ufeff")) for n, line in enumerate(text, 1) if not _NO_WORD.match(line)
            )
            for is_sentence, sentence in groupby(lines, lambda line: bool(line[1])):
                if is_sentence:
                    yield _record(
                        {n: re.split(r"\s*\t\s*" if "\t" in line else " +", line) for n, line in sentence}
                    )

    return Part("CoNLL", file.size, partial(generated, records), by_line(file.name))


def _record(lines: dict[int, list[str]]) -> tuple[int, Kind, bytes]:
    for number, cells in lines.items():
        if len(cells) < 2:
            return number, Kind.BAD, f'"{cells[0][:40]}" has no tag, or no word'.encode()
    row = {
        "tokens": [cells[0] for cells in lines.values()],
        "ner_tags": [cells[-1] for cells in lines.values()],
    }
    return min(lines), Kind.JSON, orjson.dumps(row)
