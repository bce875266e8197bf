"""A layout assigns each column a role, and reads a row accordingly."""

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
    Labelled,
    NotToLearn,
    Preference,
    Text,
    Tools,
    Turn,
    Unusable,
    untrained,
)
from tunestream.text.shapes.messages import (
    check_questions,
    messages_in,
    read_system,
    read_turns,
    up_to_last_answer,
)
from tunestream.text.shapes.parts import masked_parts, read_part
from tunestream.text.shapes.preferences import read_answer, read_pair, read_transcript
from tunestream.text.shapes.ratings import Ratings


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
    material: tuple[Field, ...] = ()
    """What follows the contexts: a second text, a document, or choices."""

    def turns(self, row: Record, noted: list[str]) -> list[Turn]:
        if self.messages is not None:
            return read_turns(self.messages(row), noted)
        if self.prompt is None:
            return []
        cell = self.prompt(row)
        if messages_in(cell):
            return untrained(read_turns(cell, noted))
        text = as_text(cell)
        if self.contexts and is_blank(text) and ColumnNames(self.prompt.paths).find(QUESTION):
            check_questions([Turn("user", text)], noted)
        for field in self.contexts:
            if not is_blank(context := as_text(field(row))):
                text = context if is_blank(text) else f"{text}\n\n{context}"
        if is_blank(text):
            raise Unusable(f"the prompt {self.prompt} is empty")
        for field in self.material:
            if not is_empty(cell := field(row)):
                noted.append(f"{remarks.CHANGED}the prompt is followed by {field}")
                text = "\n\n".join([text, *map(as_text, cell if isinstance(cell, list) else [cell])])
        if self.history is not None and isinstance(history := structure(self.history(row)), list):
            return [*read_turns(history, noted), Turn("user", text)]
        return [Turn("user", text)]

    def with_system(self, turns: list[Turn], row: Record) -> list[Turn]:
        for system in self.systems:
            if not (turns and turns[0].role == "system") and not is_blank(text := read_system(system(row))):
                return [Turn("system", text), *turns]
        return turns

    def tools_of(self, row: Record, noted: list[str]) -> Tools:
        if self.tools is not None:
            # Outside a chat, a "tools" column may be ordinary data, so read it only if it holds objects.
            cell = self.tools(row)
            return read_tools(cell, noted) if self.messages or opens_objects(as_text(cell)) else ()
        holder = self.messages or self.prompt
        cell = holder(row) if holder else None
        if not isinstance(cell, dict) or cell.keys().isdisjoint(("messages", "contents")):
            return ()
        return read_tools(cell.get("tools") or cell.get("toolConfig"), noted)

    def __str__(self) -> str:
        system = "".join(f"system {field}, " for field in self.systems if isinstance(field, Column))
        if self.messages is not None:
            return f"{system}messages in {self.messages}"
        if self.prompt is None:
            return f"{system}prompt inside both"
        return f"{system}prompt {self.prompt}" + "".join(
            f" with {field}" for field in self.contexts + self.material
        )


@dataclass(frozen=True)
class ChatLayout:
    opening: Opening
    completion: Field | None = None
    aside: str = ""
    ratings: Ratings | None = None

    def read(self, row: Record, noted: list[str]) -> Chat:
        if self.ratings is not None:
            self.ratings.check(row, noted)
        opening = self.opening
        turns = opening.turns(row, noted)
        if opening.messages is None and self.completion is not None:
            cell = self.completion(row)
            if (
                len(turns) == 1
                and isinstance(cell, str)
                and not is_blank(cell)
                and "answer_start" not in cell
            ):
                turns.append(Turn("assistant", cell, True))
                return Chat(opening.with_system(turns, row), opening.tools_of(row, noted))
            if isinstance(cell, list) and not cell and self.completion.paths == ["answers"]:
                noted.append(remarks.CHANGED + "a question without answer spans is left out")
                cell = None
            turns += read_answer(cell, noted)
            if not turns[-1].calls and is_blank(turns[-1].content):
                raise Unusable(f"the answer {self.completion} is empty")
        elif self.completion is not None and turns and turns[-1].role != "assistant":
            turns += read_answer(self.completion(row), noted)
        check_questions(turns := up_to_last_answer(turns), noted)
        return Chat(opening.with_system(turns, row), opening.tools_of(row, noted))

    def __str__(self) -> str:
        completion = f", completion {self.completion}{self.aside}" if self.completion else ""
        rated = "".join(f", rated in {column}" for column in self.ratings.columns) if self.ratings else ""
        return f"{self.opening}{completion}{rated}"


@dataclass(frozen=True)
class PreferenceLayout:
    opening: Opening
    chosen: Field
    rejected: Field

    def read(self, row: Record, noted: list[str]) -> Preference:
        pair = self.read_either_way(row, noted)
        if pair.chosen == pair.rejected:
            raise Unusable("chosen and rejected are equal")
        return pair._replace(rejected=up_to_last_answer(pair.rejected))

    def read_either_way(self, row: Record, noted: list[str]) -> Preference:
        """As `read`, but without checking the rejected answer."""
        turns = self.opening.turns(row, noted)
        if len(turns) == 1 and (transcript := read_transcript(turns[0].content)):
            turns = transcript[:-1] if is_blank(transcript[-1].content) else transcript
        prompt, chosen, rejected = read_pair(turns, self.chosen(row), self.rejected(row), noted)
        check_questions(prompt, noted)
        prompt = self.opening.with_system(prompt, row)
        return Preference(prompt, up_to_last_answer(chosen), rejected, self.opening.tools_of(row, noted))

    def __str__(self) -> str:
        return f"preference pairs: {self.opening}, chosen {self.chosen}, rejected {self.rejected}"


@dataclass(frozen=True)
class ChosenLayout:
    """Preference pairs under sft."""

    pairs: PreferenceLayout

    def read(self, row: Record, noted: list[str]) -> Chat:
        pair = self.pairs.read_either_way(row, noted)
        return Chat(pair.prompt + pair.chosen, pair.tools)

    def __str__(self) -> str:
        return f"{self.pairs.opening}, completion {self.pairs.chosen} (task dpo would use both answers)"


@dataclass(frozen=True)
class TextLayout:
    text: Field
    in_segments: bool = False

    def read(self, row: Record, noted: list[str]) -> Text:
        cell = self.text(row)
        if self.in_segments and isinstance(segments := structure(cell), list) and segments:
            parts = masked_parts(segments)
            if parts and not any(trained for _, trained in parts):
                raise NotToLearn(remarks.ALL_MASKED)
            return Text("".join(map(read_part, segments)), parts)
        return Text(cell if isinstance(cell, Passage) else _filled(self.text, row, "text"))

    def __str__(self) -> str:
        return f"plain text in {self.text}"


@dataclass(frozen=True)
class LabelLayout:
    text: Field
    label: Field
    text_pair: Field | None = None

    def read(self, row: Record, noted: list[str]) -> Labelled:
        label = self.label(row)
        if isinstance(label, list) and not label:
            raise NotToLearn(remarks.UNLABELLED)
        if isinstance(label, list | tuple) and len(label) == 1:
            label = label[0]
        if isinstance(label, list | tuple | Mapping):
            raise Unusable(
                f"the label {self.label} is not a single value, and a text can have only one class. "
                'To keep the first of a list, add [0] to its name in --label, as in "{labels[0]}"'
            )
        if is_blank(name := as_text(label)):
            raise Unusable(f"the label {self.label} is empty")
        if self.text_pair is None:
            return Labelled(_filled(self.text, row, "text"), name.strip())
        noted.append(remarks.TEXT_PAIRS)
        return Labelled(_filled(self.text, row, "text"), name.strip(), _filled(self.text_pair, row, "text"))

    def __str__(self) -> str:
        pair = f" paired with {self.text_pair}" if self.text_pair else ""
        return f"text {self.text}{pair}, label {self.label}"


Layout = ChatLayout | PreferenceLayout | ChosenLayout | TextLayout | LabelLayout


def _filled(field: Field, row: Record, what: str) -> str:
    if is_blank(text := as_text(field(row))):
        raise Unusable(f"the {what} {field} is empty")
    return text
