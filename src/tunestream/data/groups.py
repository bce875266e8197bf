"""The hash that decides an example's split."""

import re
import unicodedata
from collections.abc import Callable

from xxhash import xxh3_64_intdigest

_PUNCTUATION = re.compile(r"[.,:;!?¡¿。、،؛؟۔।॥።։](?!\d)|[\u200b\ufeff]")
_CLOSING = "\"'“”‘’«»」』-–—"

Grouping = Callable[[str], int]


def group_of(text: str) -> int:
    """Case, spacing and the punctuation that ends a clause don't count. A template may go on after it."""
    words = _PUNCTUATION.sub("", unicodedata.normalize("NFKC", text).casefold()).split()
    return xxh3_64_intdigest("".join(words).rstrip(_CLOSING).encode())
