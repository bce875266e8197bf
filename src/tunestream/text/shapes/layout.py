"""A layout gives each column a role, and reads a row accordingly."""

from collections.abc import Mapping
from dataclasses import dataclass

from tunestream.data.columns import QUESTION, ColumnNames
from tunestream.data.rows import Passage
from tunestream.text import remarks
from tunestream.text.shapes.calls import read_tools
from tunestream.text.shapes.cells import as_text, is_blank, is_empty, opens_objects, structure
from tunestream.text.shapes.fields import Column, Field, Record
from tunestream.text.shapes.items import (
    Chat,
    Item,
    Labelled,
    NotToLearn,
    Preference,
    Text,
    Tools,
    Turn,
    Unusable,
    untrained,
)
from tunestream.text.shapes.messages import messages_in, read_answer, read_system, read_turns
from tunestream.text.shapes.parts import masked_parts, read_part
from tunestream.text.shapes.preferences import read_pair
from tunestream.text.shapes.ratings import Ratings


@dataclass(frozen=True, eq=False)
class Layout:
    """With a `text` it reads plain or labelled text, with `rejected` a preference pair, and else a chat."""

    text: Field | None = None
    text_pair: Field | None = None
    label: Field | None = None
    in_segments: bool = False
    systems: tuple[Field, ...] = ()
    """The first that isn't empty counts."""
    tools: Field | None = None
    messages: Field | None = None
    history: Field | None = None
    prompt: Field | None = None
    contexts: tuple[Field, ...] = ()
    material: tuple[Field, ...] = ()
    """What follows the contexts: a second text, a document, or choices."""
    completion: Field | None = None
    ratings: Ratings | None = None
    chosen: Field | None = None
    rejected: Field | None = None
    only_chosen: bool = False
    """Whether a pair is read as the chat that ends with its chosen answer."""
    aside: str = ""
    asks: bool = False
    """Whether a last answer that is empty or masked gives way to `completion`."""

    @property
    def is_plain_text(self) -> bool:
        return bool(self.text and not self.label)

    @property
    def paths(self) -> list[str]:
        """All that it reads. The source's own system prompt is not among them, since a row may have one."""
        systems = [field for field in self.systems if isinstance(field, Column)]
        fields = [*vars(self).values(), *self.contexts, *self.material, *systems]
        numbers = ["label", "labels"] if self.label else []  # These may hold the number of its name.
        rated = self.ratings.columns + self.ratings.doubtful if self.ratings else []
        return numbers + rated + [path for field in fields for path in getattr(field, "paths", ())]

    def read(self, row: Record, noted: list[str]) -> Item:
        if self.text and self.label:
            return self._labelled(self.text, self.label, row, noted)
        if self.text:
            return self._plain_text(self.text, row)
        if self.ratings:
            self.ratings.check(row)
        turns = read_turns(self.messages(row), noted) if self.messages else self._asked(row, noted)
        last = turns[-1] if self.asks and turns else None
        if last and last.role == "assistant" and (last.is_empty or not last.trained):
            turns.pop()
        if self.chosen and self.rejected:
            return self._pair(read_pair(turns, self.chosen(row), self.rejected(row), noted), row)
        if self.completion and not (self.messages and (not turns or turns[-1].role == "assistant")):
            cell = self.completion(row)
            is_unanswerable = self.completion.paths == ["answers"] and isinstance(cell, list) and not cell
            turns += read_answer(None if is_unanswerable else cell, noted)
            if not self.messages and turns[-1].is_empty:
                raise Unusable(f"the answer {self.completion} is empty")
        return Chat(self._opened(_up_to_last_answer(turns), row), self._tools(row))

    def _asked(self, row: Record, noted: list[str]) -> list[Turn]:
        if self.prompt is None:
            return []
        if messages_in(cell := self.prompt(row)):
            return untrained(read_turns(cell, noted))
        text = as_text(cell)
        # A context can stand for an instruction, but not for a question.
        if self.contexts and not (is_blank(text) and ColumnNames(self.prompt.paths).find(QUESTION)):
            texts = (text, *(as_text(field(row)) for field in self.contexts))
            text = "\n\n".join(each for each in texts if not is_blank(each))
        if is_blank(text):
            raise Unusable(f"the prompt {self.prompt} is empty")
        for field in self.material:
            if not is_empty(cell := field(row)):
                text = "\n\n".join([text, *map(as_text, cell if isinstance(cell, list) else [cell])])
        if self.history and isinstance(history := structure(self.history(row)), list):
            return [*read_turns(history, noted), Turn("user", text)]
        return [Turn("user", text)]

    def _opened(self, turns: list[Turn], row: Record) -> list[Turn]:
        """Checked, and with the system prompt in front."""
        for turn in turns:
            if turn.role == "user" and is_blank(turn.content):
                raise Unusable("a question of the user is empty")
        for system in self.systems:
            if not (turns and turns[0].role == "system") and not is_blank(text := read_system(system(row))):
                return [Turn("system", text), *turns]
        return turns

    def _tools(self, row: Record) -> Tools:
        if self.tools:
            # Outside a chat, a "tools" column may be ordinary data, so read it only if it holds objects.
            cell = self.tools(row)
            return read_tools(cell) if self.messages or opens_objects(as_text(cell)) else ()
        request = holder(row) if (holder := self.messages or self.prompt) else None
        if not isinstance(request, dict) or request.keys().isdisjoint(("messages", "contents")):
            return ()
        return read_tools(request.get("tools") or request.get("toolConfig"))

    def _pair(self, pair: Preference, row: Record) -> Preference | Chat:
        prompt, chosen = self._opened(pair.prompt, row), _up_to_last_answer(pair.chosen)
        if self.only_chosen:
            return Chat(prompt + chosen, self._tools(row))
        if chosen == pair.rejected:
            raise Unusable("chosen and rejected are equal")
        return Preference(prompt, chosen, _up_to_last_answer(pair.rejected), self._tools(row))

    def _plain_text(self, text: Field, row: Record) -> Text:
        cell = text(row)
        if self.in_segments and isinstance(segments := structure(cell), list) and segments:
            parts = masked_parts(segments)
            if parts and not any(trained for _, trained in parts):
                raise NotToLearn(remarks.ALL_MASKED)
            return Text("".join(map(read_part, segments)), parts)
        return Text(cell if isinstance(cell, Passage) else _filled(text, row))

    def _labelled(self, text: Field, label: Field, row: Record, noted: list[str]) -> Labelled:
        cell = label(row)
        if isinstance(cell, list) and not cell:
            raise NotToLearn(remarks.UNLABELLED)
        if isinstance(cell, list | tuple) and len(cell) == 1:
            cell = cell[0]
        if isinstance(cell, list | tuple | Mapping):
            raise Unusable(
                f"the label {label} is not a single value, and a text can have only one class. For "
                "several, use --task multilabel. To keep the first of a list, add [0] to its name in "
                '--label, as in "{labels[0]}"'
            )
        if is_blank(name := as_text(cell)):
            raise Unusable(f"the label {label} is empty")
        noted += [remarks.TEXT_PAIRS] if self.text_pair else []
        second = _filled(self.text_pair, row) if self.text_pair else ""
        return Labelled(_filled(text, row), name.strip(), second)

    def __str__(self) -> str:
        if self.label:
            pair = f" paired with {self.text_pair}" if self.text_pair else ""
            return f"text {self.text}{pair}, label {self.label}"
        if self.text:
            return f"plain text in {self.text}"
        prompt = " with ".join(map(str, (self.prompt or "inside both", *self.contexts, *self.material)))
        parts = [f"system {field}" for field in self.systems if isinstance(field, Column)]
        parts.append(f"messages in {self.messages}" if self.messages else f"prompt {prompt}")
        if self.rejected and not self.only_chosen:
            return f"preference pairs: {', '.join(parts)}, chosen {self.chosen}, rejected {self.rejected}"
        parts += [f"completion {answer}{self.aside}"] if (answer := self.completion or self.chosen) else []
        parts += [f"rated in {Column(name)}" for name in self.ratings.columns] if self.ratings else []
        return ", ".join(parts)


def _filled(field: Field, row: Record) -> str:
    if is_blank(text := as_text(field(row))):
        raise Unusable(f"the text {field} is empty")
    return text


def _up_to_last_answer(turns: list[Turn]) -> list[Turn]:
    """What follows the last trained turn teaches nothing, nor does an empty answer."""
    kept = [turn for turn in turns if turn.role != "assistant" or not turn.is_empty]
    while kept and not kept[-1].trained:
        kept.pop()
    if kept:
        return kept
    if any(turn.trained for turn in turns):
        raise Unusable("the answer is empty")
    if any(turn.role == "assistant" for turn in turns):
        raise NotToLearn(remarks.ALL_MASKED)
    raise Unusable("it has no assistant turn")
