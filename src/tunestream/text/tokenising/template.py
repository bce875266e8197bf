"""A model's chat template: which features it supports, and how to render any chat with it."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from tunestream.errors import InputError
from tunestream.text import remarks
from tunestream.text.shapes.items import Tools, Turn, Unusable
from tunestream.text.tokenising import rewrites
from tunestream.text.tokenising.answers import AnswerFinder
from tunestream.text.tokenising.markup import Markup
from tunestream.text.tokenising.rendering import ANSWERED, ASKED, Rendered, Renderer
from tunestream.text.tokenising.thinking import Thinking


class ChatTemplate:
    def __init__(self, tokenizer: Any, special_tokens: set[str], today: datetime) -> None:
        if not tokenizer.chat_template:
            raise InputError(
                "The tokenizer has neither a chat template nor an end-of-text token, so its model can't "
                "learn to write answers.\nFor an encoder such as BERT, use --task classify."
            )
        render = Renderer(tokenizer, today)
        try:
            finder = AnswerFinder(render, special_tokens, tokenizer.eos_token or "")
            self._find = Thinking(render, finder, str(tokenizer.chat_template)).find
            self._find([ASKED, ANSWERED], (), [])
        except Unusable as error:
            raise InputError(
                f"A plain question and answer can't be trained, for {error}.\nSet chat_template to another."
            ) from None
        self.markup = Markup(render, finder, tokenizer.bos_token, tokenizer.eos_token)
        self.endings = list(filter(None, (finder.ending, finder.calls_ending)))
        self._takes = render.takes()

    def render(self, turns: list[Turn], tools: Tools, noted: list[str]) -> Rendered:
        """The chat's text and trained spans. Remarks are added to `noted`."""
        refusals = []
        moves_system = not self._takes["system"] and any(turn.role == "system" for turn in turns)
        for variant, lists_tools, changes in self._variants(turns):
            if tools and not lists_tools:
                variant = rewrites.with_tools_listed(variant, tools)
                changes = [*changes, remarks.TOOLS_WRITTEN_OUT]
            if not self._takes["system"] and any(turn.role == "system" for turn in variant):
                variant = rewrites.with_system_from_user(variant)
            found: list[str] = []
            try:
                rendered = self._find(variant, tools if lists_tools else (), found)
            except Unusable as refusal:
                refusals.append(refusal)
                continue
            noted += changes + [remarks.SYSTEM_MOVED] * moves_system + found
            return _without_masked(rendered, variant) if any(turn.parts for turn in variant) else rendered
        raise refusals[0]

    def _variants(self, turns: list[Turn]) -> Iterator[tuple[list[Turn], bool, list[str]]]:
        """The chat in ever simpler forms, each with whether the template gets the tools, and its remarks."""
        has_calls, has_results = any(t.calls for t in turns), any(t.role == "tool" for t in turns)
        if self._takes["calls"] or not (has_calls or has_results):
            yield turns, self._takes["tools"], []
        turns, written = rewrites.with_calls_written(turns), [remarks.TOOLS_WRITTEN_OUT] * has_calls
        if self._takes["results"] and (has_calls or has_results):
            yield turns, self._takes["tools"], written
        if has_results:
            turns, written = rewrites.with_results_from_user(turns), [remarks.TOOLS_WRITTEN_OUT]
        yield turns, False, written
        yield rewrites.alternating(turns), False, [*written, remarks.TURNS_JOINED]


def _without_masked(rendered: Rendered, turns: list[Turn]) -> Rendered:
    """The spans without the parts of answers that are masked."""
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
