"""A model's chat template: which features it supports, and how to render any chat with it."""

from collections.abc import Iterator
from typing import Any

from tunestream.errors import InputError
from tunestream.text import remarks
from tunestream.text.shapes.items import Tools, Turn, Unusable
from tunestream.text.tokenising import rewrites
from tunestream.text.tokenising.answers import AnswerFinder
from tunestream.text.tokenising.frames import Frames
from tunestream.text.tokenising.markup import Markup
from tunestream.text.tokenising.rendering import ANSWERED, ASKED, CALLED, RESULT, TOOL, Rendered, Renderer
from tunestream.text.tokenising.thinking import Thinking
from tunestream.text.tokenising.vocabulary import Vocabulary


class ChatTemplate:
    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, render: Renderer) -> None:
        if not tokenizer.chat_template:
            raise InputError(
                "The tokenizer has neither a chat template nor an end-of-text token, so its model can't "
                "learn to write answers.\nFor an encoder such as BERT, use --task classify."
            )
        source = tokenizer.chat_template
        source = "".join(source.values()) if isinstance(source, dict) else source
        try:
            self._finder = AnswerFinder(render, vocabulary.special_tokens, tokenizer.eos_token)
            thinking = Thinking(render, self._finder, source)
            self._find = thinking.find
            self._find([ASKED, ANSWERED], (), [])
        except Unusable as error:
            raise InputError(
                f"A plain question and answer can't be trained, for {error}.\nSet chat_template to another."
            ) from None
        self._frames = Frames(self._find, source, self._finder.prompt_markup | {thinking.closing})
        self.markup = Markup(render, self._finder.endings, tokenizer.bos_token, tokenizer.eos_token)
        self.endings = list(filter(None, (self._finder.endings.of_answers, self._finder.endings.of_calls)))
        self._takes_system = "Rules" in render.attempt([Turn("system", "Rules"), ASKED, ANSWERED])
        self._lists_tools = "Lookup" in render.attempt([ASKED, ANSWERED], [TOOL])
        self._takes_calls = "Sought" in render.attempt([ASKED, CALLED])
        # Some templates take every role that they don't know for the assistant's.
        result = render.attempt([ASKED, ANSWERED, RESULT, ANSWERED])
        misread = render.attempt([ASKED, ANSWERED, RESULT._replace(role="assistant"), ANSWERED])
        self._takes_results = "Result" in result and result != misread

    def render(self, turns: list[Turn], tools: Tools, noted: list[str]) -> Rendered:
        """The chat's text and trained spans. Remarks are added to `noted`."""
        if (
            not tools
            and (self._takes_results or len(turns) == 2)
            and (rendered := self._frames.render(turns, noted))
        ):
            return _without_masked(rendered, turns)
        refusals = []
        for variant, listed, changes in self._variants(turns, tools):
            try:
                framed = None if listed else self._frames.render(variant, changes)
                rendered = framed or self._find(variant, listed, changes)
            except Unusable as refusal:
                refusals.append(refusal)
                continue
            noted += changes
            return _without_masked(rendered, variant)
        raise refusals[0]

    def _variants(self, turns: list[Turn], tools: Tools) -> Iterator[tuple[list[Turn], Tools, list[str]]]:
        """The chat as it is, as far as the template supports it, and then in ever simpler forms."""
        has_calls = any(turn.calls for turn in turns)
        has_results = any(turn.role == "tool" for turn in turns)
        if self._takes_calls or not (has_calls or has_results):
            yield self._fitted(turns, tools, self._lists_tools, [])
        written = [remarks.TOOLS_WRITTEN_OUT] if has_calls else []
        turns = rewrites.with_calls_written(turns)
        if self._takes_results and (has_calls or has_results):
            yield self._fitted(turns, tools, self._lists_tools, written)
        if has_results:
            turns, written = rewrites.with_results_from_user(turns), [remarks.TOOLS_WRITTEN_OUT]
        yield self._fitted(turns, tools, False, written)
        yield self._fitted(rewrites.alternating(turns), tools, False, [*written, remarks.TURNS_JOINED])

    def _fitted(
        self, turns: list[Turn], tools: Tools, lists_tools: bool, changes: list[str]
    ) -> tuple[list[Turn], Tools, list[str]]:
        moves_system = not self._takes_system and any(turn.role == "system" for turn in turns)
        if tools and not lists_tools:
            turns, tools = rewrites.with_tools_listed(turns, tools), ()
            changes = [*changes, remarks.TOOLS_WRITTEN_OUT]
        if not self._takes_system and any(turn.role == "system" for turn in turns):
            turns = rewrites.with_system_from_user(turns)
        return turns, tools, [*changes, remarks.SYSTEM_MOVED] if moves_system else changes


def _without_masked(rendered: Rendered, turns: list[Turn]) -> Rendered:
    """The spans without the parts of answers that are masked."""
    for turn in turns:
        if turn.parts:
            break
    else:
        return rendered
    text, spans = rendered.text, []
    for turn, (start, stop) in zip((turn for turn in turns if turn.trained), rendered.spans, strict=True):
        # The template may have stripped the content, or dropped a part of it.
        whole = "".join(words for words, _ in turn.parts).strip()
        position = max(start, text.rfind(whole, start, stop))
        for words, trained in turn.parts:
            if not words.strip() or (at := text.find(words.strip(), position, stop)) < 0:
                continue
            position = at + len(words.strip())
            if not trained:
                # A word's token holds the space before it.
                spans.append((start, start + len(text[start:at].rstrip())))
                start = position
        spans.append((start, stop))
    return rendered._replace(spans=[(start, stop) for start, stop in spans if start < stop])
