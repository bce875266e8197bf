"""`chat` with a language model."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import StoppingCriteria

from tunestream.config.scoring import Metric
from tunestream.store.records import Description
from tunestream.tasks.language.decoding import decode
from tunestream.tasks.language.model import LanguageModel
from tunestream.tasks.language.special_tokens import ending_tokens
from tunestream.tasks.task import Session
from tunestream.tasks.text_task import encode_one
from tunestream.text.shapes.items import Chat, Turn, Unusable
from tunestream.text.tokenising import Encoder
from tunestream.text.tokenising.rendering import with_plain_template
from tunestream.train.served_template import Prompts

Write = Callable[[str], None]

_WITHOUT_HISTORY = "Each message stands alone (see --history)"


class Conversation(Session):
    """Greedy, as the study's scores are. A model of plain text continues each message instead."""

    def __init__(
        self,
        model: LanguageModel,
        encoder: Encoder,
        described: Description,
        prompts: Prompts,
        history: bool | None,
    ) -> None:
        self._model, self._prompts, self._turns = model, prompts, list[Turn]()
        max_length, metric = described.setup.max_length, Metric.parse(described.study.get("metric") or "loss")
        self._positions = model.positions or 8 * max_length
        self._most_tokens = metric.max_new_tokens or max_length
        tokenizer, has_encoder = encoder.tokenizer, model.model.config.is_encoder_decoder
        room = self._positions - (0 if has_encoder else min(self._most_tokens, self._positions // 4))
        self._encoder = type(encoder)(tokenizer, max_length=room)
        uses = [use for use in described.sources if use.role == "data"]
        self._continues = all(use.is_plain_text for use in uses)
        if history is None:
            is_plain = str(tokenizer.chat_template).endswith(
                with_plain_template(tokenizer, False).chat_template
            )
            history = not (is_plain or has_encoder) or any("messages in" in use.shape for use in uses)
        self.remembers = history and not self._continues
        start = "An empty line starts a new conversation" if history else _WITHOUT_HISTORY
        start = "Type the start of a text" if self._continues else start
        self._endings = [] if self._continues or has_encoder else self._encoder.template.endings
        ends = ending_tokens(self._encoder) if self._endings else []
        self.usage = f"{start}. Ctrl-C stops an answer, and Ctrl-D leaves."
        self._stops = sorted({*model.stops, *ends, tokenizer.eos_token_id} - {None})

    def reply(self, message: str, write: Write) -> dict[str, Any]:
        # A special token that the study's own templates spell is meant as one, and one in the message is not.
        asked = Turn("user", self._prompts.filled(self._encoder.escape(message, [])))
        ids = np.array(self._opening(message) if self._continues else self._prompt(asked), np.int32)
        lead = self._model.lead(ids).tolist()
        stream = _Stream(self._encoder.tokenizer, lead, self._stops, self._endings, write)
        most_tokens = min(self._most_tokens, self._positions - len(lead))
        if self._continues:
            write(message)
        self._model.generate([ids], most_tokens, self._stops, stream)
        stream.flush()
        if self.remembers:
            self._turns += [asked, Turn("assistant", self._encoder.escape(stream.text.strip(), []))]
        if not stream.has_ended and not self._continues:
            write(f" [cut at {most_tokens:,} tokens]")
        return {"answer": stream.text, "cut": not stream.has_ended}

    def clear(self) -> None:
        self._turns.clear()

    def _opening(self, text: str) -> list[int]:
        vocabulary = self._encoder.vocabulary
        return (vocabulary.before + vocabulary.encode([self._encoder.escape(text, [])])[0].ids)[
            -self._encoder.max_length :
        ]

    def _prompt(self, asked: Turn) -> list[int]:
        """The very tokens that come before an answer in training. The oldest turns make room."""
        system = [Turn("system", self._prompts.system)] if self._prompts.system else []
        chat = Chat([*system, *self._turns, asked, Turn("assistant", "A", trained=True)])
        examples, _ = encode_one(self._encoder.verbatim(), chat)
        if not examples or examples[-1].runs[-1][0] >= self._encoder.max_length:
            raise Unusable(
                f"it is longer than the {self._encoder.max_length:,} tokens that there is room for"
            )
        return examples[-1].ids[: examples[-1].runs[-1][0]]


class _Stream(StoppingCriteria):
    """Writes the answer as it grows, but for what may yet become a whole character, or an ending."""

    def __init__(
        self, tokenizer: Any, prompt: list[int], stops: list[int], endings: list[str], write: Write
    ) -> None:
        self._tokenizer, self._stops, self._endings, self._write = tokenizer, stops, endings, write
        # SentencePiece drops the space before a text's first word, so some of the prompt is decoded too.
        self._start = max(0, len(prompt) - 8)
        self._skipped = len(self._decode(prompt[self._start :]))
        self.text, self._written, self.has_ended = "", 0, False

    def _decode(self, ids: list[int]) -> str:
        return decode(self._tokenizer, ids, skip_special_tokens=True)

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        ids = input_ids[0, self._start :].tolist()
        self.has_ended = ids[-1] in self._stops
        self.text = self._decode(ids[:-1] if self.has_ended else ids)[self._skipped :]
        for ending in self._endings:
            self.text, found, _rest = self.text.partition(ending)
            self.has_ended |= bool(found)
        begun = [size for end in self._endings for size in range(len(end)) if self.text.endswith(end[:size])]
        self._write_up_to(min(len(self.text.rstrip("\ufffd")), len(self.text) - max(begun, default=0)))
        return torch.tensor([self.has_ended], device=input_ids.device)

    def flush(self) -> None:
        self._write_up_to(len(self.text))

    def _write_up_to(self, end: int) -> None:
        if end > self._written:
            self._write(self.text[self._written : end])
            self._written = end
