"""`chat`: a study's model, answering one message at a time."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, StoppingCriteria, StoppingCriteriaList

from tunestream import wording
from tunestream.export.prompts import prompts_of
from tunestream.inference.stored_study import StoredStudy
from tunestream.text import remarks
from tunestream.text.shapes.items import Chat, Item, Labelled, Turn, Unusable
from tunestream.text.tokenising import Encoder
from tunestream.text.tokenising.pieces import DraftExample
from tunestream.text.tokenising.plain import with_plain_template
from tunestream.train.device import without_cudnn

logger = logging.getLogger("tunestream")

Write = Callable[[str], None]

_CLASSES_SHOWN = 3


class Session(ABC):
    usage: str
    """For one who types."""
    remembers = False
    """Whether earlier messages count."""

    def __init__(self, study: StoredStudy) -> None:
        self._model, self._tokenizer = study.load_best(), study.tokenizer
        self._prompts, self._left = prompts_of(study.result, study.described)
        self._turns: list[Turn] = []

    @abstractmethod
    def reply(self, message: str, write: Write) -> dict[str, Any]:
        """Writes the answer as it comes, and returns it as JSON data. A message that can't be answered
        raises `Unusable`, and the session goes on."""

    def notes(self) -> list[str]:
        """What it adds to each message, and what it can't."""
        template = "{message}".join(self._prompts.pieces)
        notes = [f'Each message is put into the study\'s template, "{template}".'] * any(self._prompts.pieces)
        return notes + [
            f"The study's {key} is not added, since a message alone can't fill it: {wording.listed(texts)}"
            for key, texts in self._left.items()
        ]

    def clear(self) -> None:
        self._turns.clear()


def open_session(study: StoredStudy, system: str | None = None, history: bool | None = None) -> Session:
    """`history` says whether earlier turns count. By default they do, if the model has seen conversations."""
    return Classifying(study) if study.task.classifies() else Conversation(study, system, history)


class Classifying(Session):
    def __init__(self, study: StoredStudy) -> None:
        super().__init__(study)
        self._encoder = Encoder(self._tokenizer, study.task.reads, study.setup.max_length)
        self._takes_pairs = bool(study.splits.get("text_pairs"))
        text = "two texts with a tab between them" if self._takes_pairs else "a text"
        self.usage = f"Type {text} to see the likeliest classes. Ctrl-D leaves."

    @torch.no_grad()
    def reply(self, message: str, write: Write) -> dict[str, Any]:
        text, _, second = message.partition("\t") if self._takes_pairs else (message, "", "")
        if self._takes_pairs and not second:
            raise Unusable("this model classifies pairs, so put a tab between two texts")
        [example], is_cut = _encoded(self._encoder, Labelled(self._prompts.filled(text), "", second))
        if is_cut:
            logger.warning(f"Only the first {self._encoder.max_length:,} tokens are classified.")
        with self._model.running():
            shares_C = self._model.class_logits([np.array(example.ids, np.int32)])[0].softmax(0)
        ranked = sorted(zip(self._model.labels, shares_C.tolist(), strict=True), key=lambda pair: -pair[1])
        write("   ".join(f"{wording.printable(name)} {share:.1%}" for name, share in ranked[:_CLASSES_SHOWN]))
        return {"answer": ranked[0][0], "classes": dict(ranked)}


class Conversation(Session):
    """Greedy, as the study's scores are. A model of plain text continues each message instead."""

    def __init__(self, study: StoredStudy, system: str | None, history: bool | None) -> None:
        super().__init__(study)
        config = self._model.model.config.get_text_config()
        self._positions = getattr(config, "max_position_embeddings", None) or 8 * study.setup.max_length
        self._most_tokens = study.metric.max_new_tokens or study.setup.max_length
        room = self._positions - min(self._most_tokens, self._positions // 4)
        self._encoder = Encoder(self._tokenizer, max_length=room)
        self._continues = not study.has_chats
        if history is None:
            shapes = [use.shape for use in study.described.sources if use.role == "data"]
            template, plain = (
                self._encoder.tokenizer.chat_template,
                with_plain_template(self._tokenizer, False),
            )
            is_plain = str(template).endswith(plain.chat_template)
            history = not is_plain or any("messages in" in shape for shape in shapes)
        self.remembers = history and not self._continues
        start = (
            "An empty line starts a new conversation"
            if history
            else "Each message stands alone (see --history)"
        )
        start = "Type the start of a text" if self._continues else start
        self.usage = f"{start}. Ctrl-C stops an answer, and Ctrl-D leaves."
        self._system = self._prompts.system if system is None else system
        if system is not None:
            self._left.pop("system", None)
        own = self._model.model.generation_config.eos_token_id
        self._endings = [] if self._continues else self._encoder.template.endings
        stops = {*(own if isinstance(own, list) else [own]), self._tokenizer.eos_token_id}
        self._stops = sorted(stops.union(() if self._continues else ending_tokens(self._encoder)) - {None})

    def notes(self) -> list[str]:
        return super().notes() + ([f'The system prompt is "{self._system}".'] if self._system else [])

    def reply(self, message: str, write: Write) -> dict[str, Any]:
        asked = Turn("user", self._prompts.filled(message))
        ids = self._opening(message) if self._continues else self._prompt(asked)
        stream = _Stream(self._encoder.tokenizer, ids, self._stops, self._endings, write)
        settings = GenerationConfig(
            max_new_tokens=min(self._most_tokens, self._positions - len(ids)),
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            use_cache=True,
            eos_token_id=self._stops or None,
            pad_token_id=self._stops[0] if self._stops else 0,
        )
        ids_BL = self._model.tensor(np.array([ids]))
        if self._continues:
            write(message)
        with torch.no_grad(), without_cudnn():
            self._model.model.generate(
                ids_BL,
                attention_mask=torch.ones_like(ids_BL),
                generation_config=settings,
                stopping_criteria=StoppingCriteriaList([stream]),
            )
        stream.flush()
        if self.remembers:
            self._turns += [asked, Turn("assistant", stream.text.strip())]
        if not stream.has_ended and not self._continues:
            write(f" [cut at {settings.max_new_tokens:,} tokens]")
        return {"answer": stream.text, "cut": not stream.has_ended}

    def _opening(self, text: str) -> list[int]:
        vocabulary = self._encoder.vocabulary
        return (vocabulary.before + vocabulary.encode([text])[0].ids)[-self._encoder.max_length :]

    def _prompt(self, asked: Turn) -> list[int]:
        """The very tokens that come before an answer in training. The oldest turns make room."""
        system = [Turn("system", self._system)] if self._system else []
        chat = Chat([*system, *self._turns, asked, Turn("assistant", "A", trained=True)])
        examples, _ = _encoded(self._encoder, chat)
        if not examples:
            raise Unusable(
                f"it is longer than the {self._encoder.max_length:,} tokens that there is room for"
            )
        return examples[-1].ids[: examples[-1].runs[-1][0]]


def ending_tokens(encoder: Encoder) -> list[int]:
    """Those that the chat template ends answers with, where they are tokens of their own."""
    lasts = (encoder.vocabulary.encode([ending])[0].ids[-1] for ending in encoder.template.endings)
    return [token for token in dict.fromkeys(lasts) if encoder.vocabulary.added.get(token, "").strip()]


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
        return str(self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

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


def _encoded(encoder: Encoder, item: Item) -> tuple[list[DraftExample], bool]:
    """And whether it had to be cut."""
    noted: list[str] = []
    texts, finish = encoder.draft(item, noted)
    return finish(encoder.vocabulary.encode(texts)), remarks.CUT in noted
