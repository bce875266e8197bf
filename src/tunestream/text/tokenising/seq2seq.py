"""Rows to examples for an encoder-decoder. An example's untrained prefix is the encoder's input."""

import json
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

from tunestream.config.source import Source
from tunestream.data.rows import Row
from tunestream.errors import InputError
from tunestream.text import remarks
from tunestream.text.shapes.items import Chat, Item, Turn, Unusable
from tunestream.text.tokenising import rewrites
from tunestream.text.tokenising.chats import shortenings
from tunestream.text.tokenising.encoder import Encoder, SourceEncoder
from tunestream.text.tokenising.escaping import Escaper
from tunestream.text.tokenising.pieces import Draft, DraftExample
from tunestream.text.tokenising.rendering import Renderer
from tunestream.text.tokenising.vocabulary import Tokenised, most_characters

# A lone prompt is the bare text, as these models are used. Only a conversation names its speakers.
_TEMPLATE = (
    "{% set is_chat = 'assistant' in messages | map(attribute='role') | list %}"
    "{% for message in messages %}{{ '' if loop.first else '\\n\\n' }}"
    "{{ message['role'] | capitalize + ': ' if is_chat else '' }}{{ message['content'] }}{% endfor %}"
)


class Seq2SeqEncoder(Encoder):
    """Each answer of a chat is one example. Either side has up to `max_length` tokens."""

    def __init__(self, tokenizer: Any, *arguments: Any, **named: Any) -> None:
        if hasattr(tokenizer, "_switch_to_target_mode") or not tokenizer.eos_token:
            raise InputError(
                "model: its tokenizer has no end-of-text token, or reads answers by other rules than "
                "prompts, as those of NLLB, mBART and Marian do.\nChoose a T5 or a BART model."
            )
        super().__init__(tokenizer, *arguments, **named)
        vocabulary, self._is_writable = self.vocabulary, cache(self._survives)
        self._end = vocabulary.after or [tokenizer.eos_token_id]
        if self.max_length <= len(vocabulary.before + self._end):
            raise InputError(f"A max_length of {self.max_length} leaves no room for text. Raise it.")
        if self.has_plain_template:
            ends = ("".join(tokenizer.convert_ids_to_tokens(s)) for s in (vocabulary.before, self._end))
            self.tokenizer.chat_template = _TEMPLATE.join(f"{{{{ {json.dumps(end)} }}}}" for end in ends)

    @cached_property
    def identity(self) -> str:
        return f"{super().identity} seq2seq"

    @cached_property
    def escape(self) -> Escaper:
        return Escaper(self.vocabulary.spellings, self.vocabulary.special_tokens)

    @cached_property
    def _render(self) -> Renderer:
        return Renderer(self.tokenizer, self.today)

    def for_source(self, source: Source, sample: Sequence[Row]) -> SourceEncoder:
        if (found := super().for_source(source, sample)).shape.startswith("plain text"):
            raise InputError(
                f"{source.name} is read as {found.shape}, but an encoder-decoder needs prompts with answers."
                '\nName them, as in --prompt "{COLUMN}" --completion "{COLUMN}", or choose a decoder model.'
            )
        return found

    def draft(self, item: Item, noted: list[str]) -> Draft:
        if not isinstance(item, Chat) or len(item.turns) < 2:
            raise Unusable("it has no prompt, which an encoder-decoder needs")
        if any(not trained for turn in item.turns if turn.trained for _, trained in turn.parts):
            raise Unusable("a part of its answer is masked, and an encoder-decoder learns whole answers")
        noted += [remarks.TOOLS_WRITTEN_OUT] * bool(item.tools or any(turn.calls for turn in item.turns))
        noted += [remarks.REASONING_DROPPED] * any(
            "reasoning_content" in (t.details or ()) for t in item.turns
        )
        turns, most = rewrites.with_calls_written(item.turns), most_characters(self.max_length)
        turns = rewrites.with_tools_listed(turns, item.tools) if item.tools else turns
        turns = [Turn(turn.role, self.escape(turn.content[:most], noted), turn.trained) for turn in turns]
        answered = [at for at, turn in enumerate(turns) if at and turn.trained]
        written = self.vocabulary.spellings.unescaped("".join(turns[at].content for at in answered))
        if lost := sorted(each for each in set(written) if not self._is_writable(each)):
            noted += [remarks.UNWRITABLE, *(remarks.LOST_CHARACTER + repr(each)[1:-1] for each in lost)]

        def finish(tokenised: Sequence[Tokenised]) -> list[DraftExample]:
            sides = zip(answered, tokenised[::2], tokenised[1::2], strict=True)
            return [self._example(turns[:at], prompt.ids, answer.ids, noted) for at, prompt, answer in sides]

        return [
            t for at in answered for t in (self._render(turns[:at], prompting=True), turns[at].content)
        ], finish

    def _example(
        self, asked: list[Turn], prompt: list[int], answer: list[int], noted: list[str]
    ) -> DraftExample:
        """The oldest turns make room. Then a side is cut as transformers cuts it, keeping its last token."""
        before, end, most = self.vocabulary.before, self._end, self.max_length
        if prompt == before + end or not answer:
            raise Unusable("the tokenizer finds nothing in its prompt or its answer")
        answer = before + answer + end
        noted += [remarks.CUT] * (max(len(prompt), len(answer)) > most)
        for shorter, *_ in shortenings(asked, [], ()):
            if len(prompt) <= most:
                break
            prompt = self.vocabulary.encode([self._render(shorter, prompting=True)])[0].ids
        prompt, answer = (s[: most - len(end)] + end if len(s) > most else s for s in (prompt, answer))
        return DraftExample(prompt + answer, [(len(prompt), len(prompt) + len(answer))])

    def _survives(self, character: str) -> bool:
        """T5 reads a brace as <unk> and a line break as a space."""
        ids = self.vocabulary.encode([text := f"a{character}a"])[0].ids
        return text in self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
