"""Keeps text that spells a special token from becoming that token.

Such text is escaped before the chat template sees it: its first character becomes a private-use one, so
offsets stay as they are. A text with escapes goes to a copy of the tokenizer in which the two spellings
have changed places. transformers' `sanitize_control_tokens` takes only chats, and gives no offsets for masks.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from tunestream.text import remarks
from tunestream.text.shapes.items import Call

CONTENT_TAGS = re.compile(r"</?(?:\w+:)?(?:think|tool_call|tool_response|tools)>|\[/?THINK\]")
"""Data holds these on purpose, so they stay tokens even where a tokenizer calls them special."""
_FIRST_ESCAPE = 0x10F000


def any_of(words: Iterable[str]) -> re.Pattern[str]:
    escaped = [re.escape(word) for word in sorted(words, key=lambda word: (-len(word), word)) if word]
    return re.compile("|".join(escaped) or r"\A(?!)")


class Spellings:
    """The escaped spelling of each of a tokenizer's markup tokens."""

    def __init__(self, tokens: set[str]) -> None:
        firsts = sorted({token[0] for token in tokens})
        self.of = {token: chr(_FIRST_ESCAPE + firsts.index(token[0])) + token[1:] for token in tokens}
        self._other = self.of | {escape: token for token, escape in self.of.items()}
        self.escapes = any_of(self.of.values())

    def is_escaped(self, text: str) -> bool:
        return not text.isascii() and self.escapes.search(text) is not None

    def unescaped(self, text: str) -> str:
        return text if text.isascii() else self.escapes.sub(lambda match: self._other[match[0]], text)

    def swapped(self, text: str) -> str:
        pattern = any_of(spelling for spelling in self._other if spelling in text)
        return pattern.sub(lambda match: self._other[match[0]], text)

    def swap_in(self, rules: dict[str, Any]) -> None:
        """Respells the tokens in the content of a tokenizer.json."""
        for token in rules["added_tokens"]:
            if token["content"] in self.of:
                token.update(content=self.of[token["content"]], normalized=False, single_word=False)
        if rules["model"].get("type") == "Unigram":  # It would find them among its own pieces.
            for piece in rules["model"]["vocab"]:
                piece[0] = self.of.get(piece[0], piece[0])


class Escaper:
    def __init__(self, spellings: Spellings, tokens: Iterable[str]) -> None:
        self._of = spellings.of
        self.pattern = any_of(t for t in tokens if t in self._of and not CONTENT_TAGS.fullmatch(t))

    def __call__(self, value: Any, noted: list[str]) -> Any:
        """A text, or a row, turn or list with all the texts inside it escaped."""
        if isinstance(value, str):
            if not self.pattern.search(value):
                return value
            noted.append(remarks.SPECIAL_TOKENS)
            return type(value)(self.pattern.sub(lambda match: self._of[match[0]], value))
        if isinstance(value, Call):
            # JSON may spell "<" as an escape of its own, which is undone before the template sees it.
            arguments = re.sub(r"(?<!\\)\\u00(3[ceCE]|7[cC])", lambda m: chr(int(m[1], 16)), value.arguments)
            value = value._replace(arguments=arguments) if self.pattern.search(arguments) else value
        if isinstance(value, Mapping):
            return {self(key, noted): self(item, noted) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return getattr(value, "_make", type(value))([self(item, noted) for item in value])
        return value
