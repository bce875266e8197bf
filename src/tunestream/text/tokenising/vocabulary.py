"""The tokenizer, reduced to what encoding needs and made safe for threads."""

import json
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from xxhash import xxh3_128_hexdigest

from tunestream.text.tokenising.escaping import Spellings

_MODEL_OPTIONS = (
    *("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "fuse_unk"),
    *("byte_fallback", "ignore_merges", "max_input_chars_per_word"),
)


class Tokenised(Protocol):
    """The part of `tokenizers.Encoding` that is used here."""

    @property
    def ids(self) -> list[int]: ...

    def char_to_token(self, position: int, /) -> int | None: ...

    def token_to_chars(self, index: int, /) -> tuple[int, int]: ...

    def __len__(self) -> int: ...


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self._serialised = _serialise(tokenizer)
        self._python_tokenizer = None if self._serialised else tokenizer
        self._splits_special_tokens = tokenizer.split_special_tokens
        self.identity = _identity(tokenizer, self._serialised)
        added = tokenizer.added_tokens_decoder
        self.added: dict[int, str] = {index: token.content for index, token in added.items()}
        special = {token.content for token in added.values() if token.special}
        self.special_tokens: set[str] = special | set(tokenizer.all_special_tokens)
        # Some tokenizers don't flag the tokens of their chat template as special.
        tags = {token for token in self.added.values() if re.fullmatch(r"<\S+>|\[\S+\]", token)}
        self.spellings = Spellings(set() if tokenizer.split_special_tokens else special | tags)
        self.eos_id: int | None = tokenizer.eos_token_id
        self.before, self.after = _wrapping(tokenizer)
        self.between = _between(tokenizer, self.before, self.after)
        # The text on either side of such a token is tokenised on its own.
        self._dividers = {
            index
            for index, token in added.items()
            if token.special and not token.normalized and not token.single_word and self._serialised
        }
        self.encode_prefix = lru_cache(maxsize=64)(self._encode_prefix)

    @cached_property
    def _backend(self) -> Any:
        """A copy of our own: calling the user's tokenizer switches its truncation on and off."""
        return self._load(self._serialised or "")

    @cached_property
    def _swapped(self) -> tuple[Any, dict[int, int]]:
        """The copy for texts with escapes, and the true ids of its added tokens."""
        rules = json.loads(self._serialised or "")
        self.spellings.swap_in(rules)
        backend = self._load(json.dumps(rules))
        return backend, {backend.token_to_id(each["content"]): each["id"] for each in rules["added_tokens"]}

    def _load(self, serialised: str) -> Any:
        from tokenizers import Tokenizer

        backend = Tokenizer.from_str(serialised)
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = self._splits_special_tokens
        backend.post_processor = None  # It trims spaces off the offsets.
        return backend

    def encode(self, texts: Sequence[str]) -> Sequence[Tokenised]:
        """With no special tokens added. An escaped token gives the tokens of its text."""
        if self._serialised is None:
            return [_PythonTokenised(self._python_tokenizer, text, self.spellings) for text in texts]
        encodings: list[Tokenised] = self._backend.encode_batch(texts, add_special_tokens=False)
        for index, text in enumerate(texts):
            if not text.isascii() and self.spellings.escapes.search(text):
                backend, true_ids = self._swapped
                encoding = backend.encode(self.spellings.swapped(text), add_special_tokens=False)
                encodings[index] = _Renumbered(encoding, true_ids)
        return encodings

    def _encode_prefix(self, prefix: str) -> tuple[int, list[int]]:
        """How many characters of a chat's prefix can be tokenised once for all chats, and their tokens."""
        prefix.encode()  # Half a surrogate pair is then a fault of its row, not a TypeError.
        tokenised = self.encode([prefix])[0]
        ids = tokenised.ids
        # The divider itself stays with the rest, or SentencePiece would put a space in front of that.
        last = next((i for i in reversed(range(len(ids))) if ids[i] in self._dividers), 0)
        return (tokenised.token_to_chars(last)[0], ids[:last]) if last else (0, [])


_seen: WeakKeyDictionary[Any, tuple[list[Any], Vocabulary]] = WeakKeyDictionary()


def vocabulary_of(tokenizer: Any) -> Vocabulary:
    """Hashing and copying a tokenizer takes 0.1 s and more, so it is done again only after a change."""
    try:
        settings = _settings(tokenizer)
    except Exception:  # As in `_serialise`.
        return Vocabulary(tokenizer)
    seen = _seen.get(tokenizer)
    if seen is None or seen[0] != settings:
        seen = _seen[tokenizer] = settings, Vocabulary(tokenizer)
    return seen[1]


def _settings(tokenizer: Any) -> list[Any]:
    """All of a tokenizer that can change in place. A model's tables can only be replaced whole."""
    backend = tokenizer.backend_tokenizer
    stages = (backend.normalizer, backend.pre_tokenizer, backend.post_processor)
    model, size = backend.model, backend.get_vocab_size(with_added_tokens=False)
    return [
        [stage.__getstate__() for stage in stages if stage is not None],
        [getattr(model, name, None) for name in _MODEL_OPTIONS],
        [size, *map(model.id_to_token, range(0, size, size // 512 + 1))],
        repr(backend.get_added_tokens_decoder()),
        [tokenizer.special_tokens_map, tokenizer.all_special_tokens, tokenizer.split_special_tokens],
    ]


def _identity(tokenizer: Any, serialised: str | None) -> str:
    if serialised is None:
        rules = repr([type(tokenizer).__name__, sorted(tokenizer.get_vocab().items()), tokenizer.init_kwargs])
    else:
        # Truncation and padding come first, and change with the user's last call.
        rules = serialised[serialised.index('"added_tokens"') :]
    settings = [tokenizer.special_tokens_map, tokenizer.split_special_tokens]
    return xxh3_128_hexdigest(f"{rules}{settings}".encode())


def _wrapping(tokenizer: Any) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after a text, such as BOS, or [CLS] and [SEP]."""
    bare, wrapped = (tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
    start = next((i for i in range(len(wrapped)) if wrapped[i : i + len(bare)] == bare), 0)
    return wrapped[:start], wrapped[start + len(bare) :]


def _between(tokenizer: Any, before: list[int], after: list[int]) -> list[int]:
    """What the tokenizer puts between the texts of a pair, such as [SEP]."""
    size = len(tokenizer.encode("a", add_special_tokens=False))
    pair: list[int] = tokenizer.encode("a", "a")
    return pair[len(before) + size : len(pair) - len(after) - size]


def _serialise(tokenizer: Any) -> str | None:
    try:
        return str(tokenizer.backend_tokenizer.to_str())
    except Exception:  # It has no Rust backend, or one with parts in Python, which raises a bare Exception.
        return None


def most_characters(max_length: int) -> int:
    """More than any example holds. The tokenizer takes over 100 bytes a character, so it gets no more."""
    return 64 * max(max_length, 1024)


def token_at(tokenised: Tokenised, position: int, length: int) -> int:
    """The first token with a character at or after `position`, in a text of `length` characters."""
    for at in range(position, length):  # A normaliser may have dropped some.
        if (index := tokenised.char_to_token(at)) is not None:
            return index
    return len(tokenised)


class _Renumbered:
    def __init__(self, encoding: Any, true_ids: dict[int, int]) -> None:
        self.ids = [true_ids.get(token, token) for token in encoding.ids]
        self.char_to_token, self.token_to_chars = encoding.char_to_token, encoding.token_to_chars
        self._length = len(encoding)

    def __len__(self) -> int:
        return self._length


class _PythonTokenised:
    """For a tokenizer that gives no offsets, they are worked out from prefixes."""

    def __init__(self, tokenizer: Any, text: str, spellings: Spellings) -> None:
        self._tokenizer, self._text = tokenizer, spellings.unescaped(text)
        self._cuts = [match.start() + 1 for match in spellings.escapes.finditer(text)]
        """The text is tokenised in pieces, none of which holds the whole of an escaped token."""
        self._ids = self._encode(self._text)

    @property
    def ids(self) -> list[int]:
        return list(self._ids)

    def _encode(self, text: str) -> list[int]:
        pieces = (text[start:stop] for start, stop in pairwise([0, *self._cuts, len(text)]))
        encode = partial(self._tokenizer.encode, add_special_tokens=False, verbose=False)
        return [token for piece in pieces if piece for token in encode(piece)]

    def char_to_token(self, position: int) -> int:
        prefix = self._encode(self._text[:position])
        differing = (i for i, (a, b) in enumerate(zip(prefix, self._ids, strict=False)) if a != b)
        return min(next(differing, len(prefix)), len(self) - 1)

    def token_to_chars(self, index: int) -> tuple[int, int]:
        start, stop = (len(self._tokenizer.decode(self._ids[:end])) for end in (index, index + 1))
        return start, stop

    def __len__(self) -> int:
        return len(self._ids)
