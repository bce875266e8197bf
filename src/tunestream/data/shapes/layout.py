"""A layout assigns each column a role, and reads a row accordingly."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tunestream.data.shapes.calls import read_tools
from tunestream.data.shapes.cells import as_text, is_blank, opens_objects, structure
from tunestream.data.shapes.fields import Column, Field
from tunestream.data.shapes.items import (
    Chat,
    Labelled,
    Passage,
    Preference,
    Text,
    Tools,
    Turn,
    Unusable,
    untrained,
)
from tunestream.data.shapes.messages import messages_in, read_system, read_turns, up_to_last_answer
from tunestream.data.shapes.preferences import read_answer, read_pair, read_transcript

Record = Mapping[str, Any]


@dataclass(frozen=True)
class Opening:
    """The fields that come before the answer: prompt, context, history, system prompt and tools."""

    prompt: Field | None = None
    contexts: tuple[Field, ...] = ()
    messages: Field | None = None
    history: Field | None = None
    systems: tuple[Field, ...] = ()
    """The first that isn't empty counts."""
    tools: Field | None = None

    def turns(self, row: Record) -> list[Turn]:
        if self.messages is not None:
            return read_turns(self.messages(row))
        if self.prompt is None:
            return []
        cell = self.prompt(row)
        if messages := messages_in(cell):
            return untrained(read_turns(messages))
        text = as_text(cell)
        for field in self.contexts:
            if not is_blank(context := as_text(field(row))):
                text = context if is_blank(text) else f"{text}\n\n{context}"
        if is_blank(text):
            raise Unusable(f"the prompt {self.prompt} is empty")
        if self.history is not None and isinstance(history := structure(self.history(row)), list):
            return [*read_turns(history), Turn("user", text)]
        return [Turn("user", text)]

    def with_system(self, turns: list[Turn], row: Record) -> list[Turn]:
        for system in self.systems:
            if not (turns and turns[0].role == "system") and not is_blank(text := read_system(system(row))):
                return [Turn("system", text), *turns]
        return turns

    def tools_of(self, row: Record) -> Tools:
        if self.tools is not None:
            # Outside a chat, a "tools" column may be ordinary data, so read it only if it holds objects.
            cell = self.tools(row)
            return read_tools(cell) if self.messages or opens_objects(as_text(cell)) else ()
        holder = self.messages or self.prompt
        cell = holder(row) if holder else None
        return read_tools(cell.get("tools")) if isinstance(cell, dict) and "messages" in cell else ()

    def __str__(self) -> str:
        system = "".join(f"system {field}, " for field in self.systems if isinstance(field, Column))
        if self.messages is not None:
            return f"{system}messages in {self.messages}"
        if self.prompt is None:
            return f"{system}prompt inside both"
        return f"{system}prompt {self.prompt}" + "".join(f" with {field}" for field in self.contexts)


@dataclass(frozen=True)
class ChatLayout:
    opening: Opening
    completion: Field | None = None
    aside: str = ""

    def read(self, row: Record) -> Chat:
        opening = self.opening
        turns = opening.turns(row)
        if opening.messages is None and self.completion is not None:
            cell = self.completion(row)
            if len(turns) == 1 and isinstance(cell, str) and not is_blank(cell):
                turns.append(Turn("assistant", cell, True))
                return Chat(opening.with_system(turns, row), opening.tools_of(row))
            turns += read_answer(cell)
            if not turns[-1].calls and is_blank(turns[-1].content):
                raise Unusable(f"the answer {self.completion} is empty")
        elif self.completion is not None and turns and turns[-1].role != "assistant":
            turns += read_answer(self.completion(row))
        return Chat(opening.with_system(up_to_last_answer(turns), row), opening.tools_of(row))

    def __str__(self) -> str:
        return (
            f"{self.opening}, completion {self.completion}{self.aside}"
            if self.completion
            else str(self.opening)
        )


@dataclass(frozen=True)
class PreferenceLayout:
    opening: Opening
    chosen: Field
    rejected: Field

    def read(self, row: Record) -> Preference:
        pair = self.read_either_way(row)
        if pair.chosen == pair.rejected:
            raise Unusable("chosen and rejected are equal")
        return pair._replace(rejected=up_to_last_answer(pair.rejected))

    def read_either_way(self, row: Record) -> Preference:
        """As `read`, but without checking the rejected answer."""
        turns = self.opening.turns(row)
        if len(turns) == 1 and (transcript := read_transcript(turns[0].content)):
            turns = transcript[:-1] if is_blank(transcript[-1].content) else transcript
        prompt, chosen, rejected = read_pair(turns, self.chosen(row), self.rejected(row))
        prompt = self.opening.with_system(prompt, row)
        return Preference(prompt, up_to_last_answer(chosen), rejected, self.opening.tools_of(row))

    def __str__(self) -> str:
        return f"preference pairs: {self.opening}, chosen {self.chosen}, rejected {self.rejected}"


@dataclass(frozen=True)
class ChosenLayout:
    """Preference pairs under sft."""

    pairs: PreferenceLayout

    def read(self, row: Record) -> Chat:
        pair = self.pairs.read_either_way(row)
        return Chat(pair.prompt + pair.chosen, pair.tools)

    def __str__(self) -> str:
        return f"{self.pairs.opening}, completion {self.pairs.chosen} (task dpo would use both answers)"


@dataclass(frozen=True)
class TextLayout:
    text: Field

    def read(self, row: Record) -> Text:
        cell = self.text(row)
        return Text(cell if isinstance(cell, Passage) else _filled(self.text, row, "text"))

    def __str__(self) -> str:
        return f"plain text in {self.text}"


@dataclass(frozen=True)
class LabelLayout:
    text: Field
    label: Field

    def read(self, row: Record) -> Labelled:
        label = self.label(row)
        if isinstance(label, list | tuple) and len(label) == 1:
            label = label[0]
        if isinstance(label, list | tuple | Mapping):
            raise Unusable(f"the label {self.label} is not a single value")
        if is_blank(name := as_text(label)):
            raise Unusable(f"the label {self.label} is empty")
        return Labelled(_filled(self.text, row, "text"), name.strip())

    def __str__(self) -> str:
        return f"text {self.text}, label {self.label}"


Layout = ChatLayout | PreferenceLayout | ChosenLayout | TextLayout | LabelLayout


def _filled(field: Field, row: Record, what: str) -> str:
    if is_blank(text := as_text(field(row))):
        raise Unusable(f"the {what} {field} is empty")
    return text
