"""From a source's templates and the names of a row's columns to a layout."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tunestream.data import columns as usual
from tunestream.data.columns import ColumnNames, plain_name
from tunestream.text.examples import ExampleKind
from tunestream.text.shapes.cells import as_text, is_copy, is_empty
from tunestream.text.shapes.choices import Choices, ChosenIndex
from tunestream.text.shapes.fields import Column, Field, Record, column_of
from tunestream.text.shapes.layout import Layout
from tunestream.text.shapes.ratings import kinds_of_values, ratings_among

TEMPLATE_KEYS = ("prompt", "completion", "chosen", "rejected", "text", "text_pair", "label")


class Evidence(NamedTuple):
    """What the first rows show, where a column's name leaves its role open."""

    ruled_out: tuple[str, ...] = ()
    """Columns that are named as material or choices, but hold something else."""
    first_index: int | None = None
    """Where the right choice is given by its number, that of the first."""
    ratings: Mapping[str, list[str]] = {}
    nameless: tuple[str, ...] = usual.NAMELESS
    """In a table with no header, the text and its answer or label."""


def evidence_of(records: Sequence[Record], columns: ColumnNames, has_labels: bool) -> Evidence:
    ruled_out = []
    prompt, answer = columns.find(usual.PROMPT), columns.find(usual.COMPLETION)
    for name in columns.each(usual.MATERIAL) if prompt and answer else ():
        filled = (row for row in records if not is_empty(row.get(name)))
        copies = [is_copy(*(as_text(row.get(key or "")) for key in (name, prompt, answer))) for row in filled]
        if 2 * sum(copies) > len(copies):
            ruled_out.append(name)
    choices, right = Choices.among(columns), answer or columns.find(usual.RIGHT_CHOICE)
    if choices and not any(choices.options(r) or isinstance(r.get(choices.paths[0]), str) for r in records):
        ruled_out += choices.paths
    first_index = choices.first_index(right, records) if choices and right else None
    nameless = _nameless(records, columns.names, has_labels)
    return Evidence(tuple(ruled_out), first_index, kinds_of_values(records, columns), nameless)


def _nameless(records: Sequence[Record], names: list[str], has_labels: bool) -> tuple[str, ...]:
    """A first of three columns may number the rows. A label has fewer values than its text."""
    values = {name: {str(row.get(name)) for row in records} for name in (*usual.NAMELESS, "column3")}
    is_numbered = len(values["column1"]) == len(records) and all(map(str.isdigit, values["column1"]))
    pair = names[1:] if is_numbered and names == list(values) else usual.NAMELESS
    return tuple(sorted(pair, key=lambda name: -len(values[name])) if has_labels else pair)


class Detector:
    """A template always wins. What the templates leave open is looked up among the columns they don't use."""

    def __init__(
        self,
        given: Mapping[str, Field],
        names: Iterable[str],
        evidence: Evidence,
        not_chats: Iterable[str] = (),
    ) -> None:
        """`given` has the templates by their keys. `not_chats` are named as messages, but hold none."""
        self._given, self._evidence = given, evidence
        everything = ColumnNames(names)
        used = {column_of(path, everything) for key in given if key != "system" for path in given[key].paths}
        self._columns = ColumnNames(name for name in everything.names if name not in used)
        self._plausible = ColumnNames(n for n in self._columns.names if n not in evidence.ruled_out)
        self._has_choices = Choices.among(ColumnNames(set(everything.names) - set(evidence.ruled_out)))
        self._nameless = evidence.nameless if set(everything.names) <= {"column1", *evidence.nameless} else ()
        self._pairs = [*usual.PAIRS, *filter(None, [self._nameless])]
        self._messages = self._find(usual.MESSAGES, but=not_chats)

    def layout(self, kind: ExampleKind) -> Layout | None:
        if kind == ExampleKind.LABELLED:
            return self._labelled()
        if kind == ExampleKind.PREFERENCE:
            # As ms-swift has it, the chosen answer may be the usual one, or end the chat.
            return self._preference(self._find(usual.COMPLETION) or self._messages)
        layout = self._supervised()
        # Beside choices, a label of 0 or 1 is the number of one.
        if layout is None or layout.text or layout.rejected or self._has_choices:
            return layout
        answer = layout.completion.paths if layout.completion else []
        return replace(layout, ratings=ratings_among(self._columns, answer, self._evidence.ratings))

    def _supervised(self) -> Layout | None:
        """The first arrangement that the columns fit."""
        given = self._given
        if "text" in given and given.keys().isdisjoint(("prompt", "completion", "label")):
            return Layout(text=given["text"])
        named = self._named("completion", "label", "chosen")
        answer, chat = named or self._find(usual.COMPLETION), self._chat()
        if ("chosen" in given or not answer) and (pair := self._preference()):
            return replace(pair, only_chosen=True, aside=" (task dpo would use both answers)")
        if chat.messages:
            return replace(chat, completion=answer)
        if self._named("prompt", "text"):
            answer = answer or self._find([*(second for _, second in self._pairs), *usual.LABEL])
            if answer or self._find(usual.CHOSEN) or len(given["prompt"].paths) != 1:
                return replace(chat, completion=answer) if answer else None
            return replace(chat, prompt=None, messages=chat.prompt)  # A lone prompt can only be a whole chat.
        if chat_with_choices := self._multiple_choice(answer or self._find(usual.RIGHT_CHOICE)):
            return chat_with_choices
        if chat.prompt and answer:
            return self._with_material(replace(chat, completion=answer))
        if self._columns.hold_one_message():
            return None
        for first, second in () if named else self._pairs:
            if (prompt := self._find([first])) and (answer := self._find([second])):
                return replace(self._chat(prompt), completion=answer)
        if labelled := self._label_as_answer(named or self._find(usual.LABEL)):
            return labelled
        text = self._find(usual.TEXT)
        if chat.prompt and not text and (answer := self._find(usual.RIGHT_ANSWER)):
            return self._with_material(replace(chat, completion=answer))
        if self._named(*TEMPLATE_KEYS) or not (text or (segments := self._find(usual.SEGMENTS))):
            return None
        return Layout(text=text) if text else Layout(text=segments, in_segments=True)

    def _multiple_choice(self, answer: Field | None) -> Layout | None:
        choices, prompt = Choices.among(self._plausible), self._prompt() or self._find(usual.STEM)
        if not (choices and prompt and answer):
            return None
        if isinstance(answer, Column) and self._evidence.first_index is not None:
            answer = ChosenIndex(answer.name, choices, self._evidence.first_index)
        chat = self._with_material(replace(self._chat(prompt), completion=answer))
        return replace(chat, material=(*chat.material, choices))

    def _label_as_answer(self, label: Field | None) -> Layout | None:
        text, second = self._texts(label)
        if not (text and label):
            return None
        aside = " (task classify would train a classifier)" if isinstance(label, Column) else ""
        chat = replace(self._chat(text), completion=label, aside=aside)
        if second is None or plain_name(second.name) == "context":
            return chat
        return replace(chat, contexts=tuple(c for c in chat.contexts if c != second), material=(second,))

    def _preference(self, usual_answer: Column | None = None) -> Layout | None:
        chosen = self._named("chosen", "completion") or self._find(usual.CHOSEN) or usual_answer
        rejected = self._named("rejected") or self._find(usual.REJECTED)
        if not (chosen and rejected):
            return None
        # Beside a prompt, "messages" is as a rule a copy of the chosen side.
        chat = self._chat(self._prompt())
        messages = None if chat.messages == chosen else chat.messages
        return self._with_material(replace(chat, messages=messages, chosen=chosen, rejected=rejected))

    def _labelled(self) -> Layout | None:
        label = self._named("label", "completion") or self._find([*usual.ANY_LABEL, *self._nameless[::-1]])
        text: Field | None
        second: Field | None
        text, second = self._texts(label)
        if self._named("text", "prompt", "text_pair"):
            text = self._named("text", "prompt") or self._find(usual.LABELLED_TEXT)
            second = self._named("text_pair")
        text = text or self._find(self._nameless, but=label.paths if label else ())
        return Layout(text=text, text_pair=second, label=label) if text and label else None

    def _texts(self, label: Field | None) -> tuple[Column | None, Column | None]:
        """The one text to label, or the two."""
        for names in usual.TEXT_PAIRS:
            first, second = self._find(names[:1]), self._find(names[1:], but=label.paths if label else ())
            if first and second:
                return first, second
        return self._find(usual.LABELLED_TEXT), None

    def _chat(self, prompt: Column | None = None) -> Layout:
        """All that comes before the answer, but for the material."""
        systems = tuple(filter(None, (self._find(usual.SYSTEM), self._named("system"))))
        chat = Layout(systems=systems, tools=self._find(usual.TOOLS))
        if template := self._named("prompt", "text"):
            return replace(chat, prompt=template)
        if prompt is None and self._messages:
            return replace(chat, messages=self._messages)
        if not (prompt := prompt or self._prompt()):
            return chat
        names = [*usual.CONTEXT, *(usual.QUESTION if plain_name(prompt.name) == "instruction" else ())]
        contexts = tuple(Column(name) for name in self._columns.each(names) if name != prompt.name)
        return replace(chat, prompt=prompt, contexts=contexts, history=self._find(usual.HISTORY))

    def _prompt(self) -> Column | None:
        prompt = self._find(usual.PROMPT)
        if prompt and prompt == self._find(usual.SPEAKER) and not self._find(("assistant", "gpt", "bot")):
            return self._find(usual.SAID) or prompt
        return prompt

    def _with_material(self, chat: Layout) -> Layout:
        if not chat.prompt or self._named("prompt", "text"):
            return chat
        fields = (chat.prompt, *chat.contexts, chat.completion, chat.chosen, chat.rejected)
        taken = [path for field in fields if field for path in field.paths]
        if self._find(["input"]) and self._find(["instruction"]):  # Alpaca's "text" is the whole example.
            taken += self._columns.each(["text"])
        names = self._plausible.each(usual.MATERIAL)
        return replace(chat, material=tuple(Column(name) for name in names if name not in taken))

    def _named(self, *keys: str) -> Field | None:
        return next((self._given[key] for key in keys if key in self._given), None)

    def _find(self, names: Iterable[str], but: Iterable[str] = ()) -> Column | None:
        name = self._columns.find(names, but)
        return None if name is None else Column(name)
