"""The tokenizer, reduced to what encoding needs and made safe for threads."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

from xxhash import xxh3_128_hexdigest

from tunestream.text.shapes.cells import common_length
from tunestream.text.tokenising.escaping import Spellings


class Tokenised(NamedTuple):
    """The two functions are those of `tokenizers.Encoding`."""

    text: str
    ids: list[int]
    char_to_token: Callable[[int], int | None]
    token_to_chars: Callable[[int], tuple[int, ...]]

    def token_at(self, position: int) -> int:
        """The first token with a character at or after `position`. A normaliser may have dropped some."""
        for at in range(position, len(self.text)):
            if (index := self.char_to_token(at)) is not None:
                return index
        return len(self.ids)


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._serialised = tokenizer, ""
        with suppress(Exception):  # It has no Rust backend, or one with parts in Python.
            self._serialised = tokenizer.backend_tokenizer.to_str()
        self.identity = _identity(tokenizer, self._serialised)
        added = tokenizer.added_tokens_decoder
        self.added: dict[int, str] = {index: token.content for index, token in added.items()}
        special = {token.content for token in added.values() if token.special}
        self.special_tokens: set[str] = special | set(tokenizer.all_special_tokens)
        # Some tokenizers don't flag the tokens of their chat template as special.
        tags = {token for token in self.added.values() if re.fullmatch(r"<\S+>|\[\S+\]", token)}
        self.spellings = Spellings(set() if tokenizer.split_special_tokens else special | tags)
        self.eos_id: int | None = tokenizer.eos_token_id
        self.before, self.between, self.after = _wrapping(tokenizer)

    def encode(self, texts: Sequence[str]) -> list[Tokenised]:
        """With no special tokens added. An escaped token gives the tokens of its text."""
        if not self._serialised:
            return list(map(self._encode_in_python, texts))
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        return [
            self._encode_escaped(text)
            if self.spellings.is_escaped(text)
            else Tokenised(text, each.ids, each.char_to_token, each.token_to_chars)
            for text, each in zip(texts, encodings, strict=True)
        ]

    def _encode_escaped(self, text: str) -> Tokenised:
        backend, true_ids = self._swapped
        encoding = backend.encode(self.spellings.swapped(text), add_special_tokens=False)
        ids = [true_ids.get(token, token) for token in encoding.ids]
        return Tokenised(text, ids, encoding.char_to_token, encoding.token_to_chars)

    def _encode_in_python(self, text: str) -> Tokenised:
        """Such a tokenizer gives no offsets, so they are worked out from prefixes."""
        encode = partial(self._tokenizer.encode, add_special_tokens=False, verbose=False)
        cuts = [match.start() + 1 for match in self.spellings.escapes.finditer(text)]
        plain = self.spellings.unescaped(text)

        def up_to(end: int) -> list[int]:
            """In pieces, none of which holds the whole of an escaped token."""
            pieces = (plain[start : min(stop, end)] for start, stop in pairwise([0, *cuts, end]))
            return [token for piece in pieces if piece for token in encode(piece)]

        return Tokenised(
            text,
            ids := up_to(len(text)),
            lambda at: min(common_length(up_to(at), ids), len(ids) - 1),
            lambda index: tuple(len(self._tokenizer.decode(ids[:end])) for end in (index, index + 1)),
        )

    @cached_property
    def _backend(self) -> Any:
        """A copy of our own: calling the user's tokenizer switches its truncation on and off."""
        return self._load(self._serialised)

    @cached_property
    def _swapped(self) -> tuple[Any, dict[int, int]]:
        """The copy for texts with escapes, and the true ids of its added tokens."""
        rules = json.loads(self._serialised)
        self.spellings.swap_in(rules)
        backend = self._load(json.dumps(rules))
        return backend, {backend.token_to_id(each["content"]): each["id"] for each in rules["added_tokens"]}

    def _load(self, serialised: str) -> Any:
        from tokenizers import Tokenizer

        backend = Tokenizer.from_str(serialised)
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = self._tokenizer.split_special_tokens
        backend.post_processor = None  # It trims spaces off the offsets.
        return backend


def _identity(tokenizer: Any, serialised: str) -> str:
    if serialised:  # Truncation and padding come first, and change with the user's last call.
        rules = serialised[serialised.index('"added_tokens"') :]
    else:
        rules = repr([type(tokenizer).__name__, sorted(tokenizer.get_vocab().items()), tokenizer.init_kwargs])
    settings = [tokenizer.special_tokens_map, tokenizer.split_special_tokens]
    return xxh3_128_hexdigest(f"{rules}{settings}".encode())


def _wrapping(tokenizer: Any) -> tuple[list[int], list[int], list[int]]:
    """What the tokenizer puts before a text, between a pair's texts and after: BOS, or [CLS] and [SEP]."""
    bare, wrapped = (tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
    start = next((i for i in range(len(wrapped)) if wrapped[i : i + len(bare)] == bare), 0)
    pair, stop = tokenizer.encode("a", "a"), start + len(bare)
    return wrapped[:start], pair[stop : len(pair) - len(wrapped) + start], wrapped[stop:]


def most_characters(max_length: int) -> int:
    """More than any example holds. The tokenizer takes over 100 bytes a character, so it gets no more."""
    return 64 * max(max_length, 1024)
