"""From the names of columns, and a source's own templates, to a layout."""

from collections.abc import Iterable
from dataclasses import replace

from tunestream.config.source import Source
from tunestream.data import columns as usual
from tunestream.data.columns import ColumnNames
from tunestream.text.examples import ExampleKind
from tunestream.text.shapes.choices import Choices, ChosenIndex
from tunestream.text.shapes.evidence import Evidence
from tunestream.text.shapes.fields import Column, Field, Template, column_of
from tunestream.text.shapes.layout import (
    ChatLayout,
    ChosenLayout,
    LabelLayout,
    Layout,
    Opening,
    PreferenceLayout,
    TextLayout,
)
from tunestream.text.shapes.ratings import ratings_among

TEMPLATE_KEYS = ("prompt", "completion", "chosen", "rejected", "text", "text_pair", "label")


class Detector:
    """A template always wins. What the templates leave open is looked up among the columns they don't use."""

    def __init__(self, source: Source, names: Iterable[str], evidence: Evidence | None = None) -> None:
        self._source, self._evidence = source, evidence or Evidence()
        everything = ColumnNames(names)
        self._given = {
            key: Template(text, everything)
            for key in TEMPLATE_KEYS
            if (text := getattr(source, key)) is not None
        }
        used = {column_of(path, everything) for template in self._given.values() for path in template.paths}
        self._columns = ColumnNames(name for name in everything.names if name not in used)
        self._plausible = ColumnNames(n for n in self._columns.names if n not in self._evidence.ruled_out)
        self._has_choices = bool(
            Choices.among(ColumnNames(n for n in everything.names if n not in self._evidence.ruled_out))
        )
        self._is_nameless = set(everything.names) <= set(usual.NAMELESS)
        self._pairs = (*usual.PAIRS, usual.NAMELESS) if self._is_nameless else usual.PAIRS
        self._system = Template(source.system, everything, lenient=True) if source.system else None

    def layout(self, kind: ExampleKind) -> Layout | None:
        if kind == ExampleKind.LABELLED:
            return self._labelled()
        if kind == ExampleKind.PREFERENCE:
            return self._preference() or self._rejected_beside_answer()
        layout = self._supervised()
        return self._rated(layout) if isinstance(layout, ChatLayout) else layout

    def _supervised(self) -> Layout | None:
        given = self._given
        if "text" in given and not given.keys() & {"prompt", "completion", "label"}:
            return TextLayout(given["text"])
        answer = given.get("completion") or given.get("label")
        opening = self._opening()
        completion = answer or self._column(usual.COMPLETION)
        if "chosen" in given or completion is None:
            if pairs := self._preference():
                return ChosenLayout(pairs)
            completion = answer or given.get("chosen") or completion
        if not (opening.messages or "prompt" in given) and (
            chat := self._multiple_choice(opening, completion)
        ):
            return chat
        if opening.messages or (opening.prompt and completion):
            return ChatLayout(self._with_material(opening, completion), completion)
        if "prompt" in given:
            completion = self._column([*(second for _, second in self._pairs), *usual.LABEL])
            return ChatLayout(opening, completion) if completion else None
        if self._columns.hold_one_message():
            return None
        if pair := self._pair(answer):
            is_label = isinstance(pair[1], Column) and ColumnNames([pair[1].name]).find(usual.LABEL)
            aside = " (task classify would train a classifier)" if is_label else ""
            opening = self._opening(pair[0])
            if (texts := self._text_pair(but=pair[1])) and (is_label or answer):
                opening = self._opening_of_pair(opening, *texts)
            return ChatLayout(opening, pair[1], aside)
        if (texts := self._text_pair()) and (label := answer or self._column(usual.LABEL)):
            return ChatLayout(self._opening_of_pair(opening, *texts), label)
        if (
            opening.prompt
            and (right := self._column(("correct_answer", "best_answer")))
            and not self._column(usual.TEXT)
        ):
            return ChatLayout(self._with_material(opening, right), right)
        if given:
            return None
        if text := self._column(usual.TEXT):
            return TextLayout(text)
        return TextLayout(text, in_segments=True) if (text := self._column(usual.SEGMENTS)) else None

    def _with_material(self, opening: Opening, *answers: Field | None) -> Opening:
        if not isinstance(opening.prompt, Column):
            return opening
        taken = [path for f in (opening.prompt, *opening.contexts, *answers) if f for path in f.paths]
        if self._column(["input"]) and self._column(["instruction"]):  # Alpaca's "text" is the whole example.
            taken += self._columns.each(["text"])
        names = [name for name in self._plausible.each(usual.MATERIAL) if name not in taken]
        return replace(opening, material=tuple(map(Column, names)))

    def _multiple_choice(self, opening: Opening, answer: Field | None) -> ChatLayout | None:
        choices, answer = Choices.among(self._plausible), answer or self._column(usual.RIGHT_CHOICE)
        if opening.prompt is None and (stem := self._column(usual.STEM)):
            opening = self._opening(stem)
        if choices is None or answer is None or not isinstance(opening.prompt, Column):
            return None
        opening = self._with_material(opening, answer)
        if isinstance(answer, Column) and self._evidence.first_index is not None:
            answer = ChosenIndex(answer.name, choices, self._evidence.first_index)
        return ChatLayout(replace(opening, material=(*opening.material, choices)), answer)

    def _rated(self, layout: ChatLayout) -> ChatLayout:
        if self._has_choices:  # Beside choices, a label of 0 or 1 is the number of one.
            return layout
        answer = layout.completion.paths if layout.completion else []
        return replace(layout, ratings=ratings_among(self._columns, answer, self._evidence.ratings or {}))

    def _text_pair(self, but: Field | None = None) -> tuple[Column, Column] | None:
        pairs = ((self._column([a]), self._column([b], but)) for a, b in usual.TEXT_PAIRS)
        return next(((first, second) for first, second in pairs if first and second), None)

    def _opening_of_pair(self, single: Opening, first: Column, second: Column) -> Opening:
        """`single` is that of one text, which may have the other as its context already."""
        if str(single.prompt) == str(first) and str(second) in map(str, single.contexts):
            return single
        opening = self._opening(first)
        contexts = tuple(field for field in opening.contexts if str(field) != str(second))
        return replace(opening, contexts=contexts, material=(second,))

    def _pair(self, answer: Field | None) -> tuple[Field, Field] | None:
        """A prompt and its answer under names that say less."""
        for first, second in self._pairs:
            prompt, completion = self._column([first]), self._column([second])
            if answer is None and prompt and completion:
                return prompt, completion
        text, label = self._column(usual.LABELLED_TEXT), answer or self._column(usual.LABEL)
        return (text, label) if text and label else None

    def _preference(self) -> PreferenceLayout | None:
        chosen = self._given.get("chosen") or self._given.get("completion") or self._column(usual.CHOSEN)
        rejected = self._given.get("rejected") or self._column(usual.REJECTED)
        if chosen is None or rejected is None:
            return None
        # Beside a prompt, "messages" is as a rule a copy of the chosen side.
        opening = self._with_material(self._opening(self._prompt()), chosen, rejected)
        return PreferenceLayout(opening, chosen, rejected)

    def _rejected_beside_answer(self) -> PreferenceLayout | None:
        """As ms-swift has it: the chosen answer is the usual one, or ends the chat."""
        rejected = self._given.get("rejected") or self._column(usual.REJECTED)
        chosen = self._column(usual.COMPLETION) or self._column(usual.MESSAGES)
        if chosen is None or rejected is None:
            return None
        opening = self._with_material(self._opening(self._prompt()), chosen, rejected)
        is_chat = str(opening.messages) == str(chosen)
        return PreferenceLayout(replace(opening, messages=None) if is_chat else opening, chosen, rejected)

    def _labelled(self) -> LabelLayout | None:
        given = self._given
        text = given.get("text") or given.get("prompt") or self._column(usual.LABELLED_TEXT)
        label = given.get("label") or given.get("completion") or self._column(usual.ANY_LABEL)
        if self._is_nameless:
            text, label = text or self._column(["column1"]), label or self._column(["column2"])
        second: Field | None = given.get("text_pair")
        if not given.keys() & {"text", "prompt", "text_pair"} and (texts := self._text_pair(but=label)):
            text, second = texts
        return LabelLayout(text, label, second) if text and label else None

    def _opening(self, prompt: Field | None = None) -> Opening:
        systems = tuple(field for field in (self._column(usual.SYSTEM), self._system) if field)
        tools = self._column(usual.TOOLS)
        if template := self._given.get("prompt") or self._given.get("text"):
            if self._is_whole_chat(template):
                return Opening(messages=template, systems=systems, tools=tools)
            return Opening(template, systems=systems, tools=tools)
        if prompt is None and (messages := self._column(usual.MESSAGES)):
            return Opening(messages=messages, systems=systems, tools=tools)
        prompt = prompt or self._prompt()
        contexts = self._contexts(prompt) if prompt else ()
        return Opening(prompt, contexts, None, self._column(usual.HISTORY), systems, tools)

    def _prompt(self) -> Column | None:
        prompt = self._column(usual.PROMPT)
        names_asker = prompt and ColumnNames([prompt.name]).find(usual.SPEAKER)
        if names_asker and not self._column(("assistant", "gpt", "bot")):
            return self._column(usual.SAID) or prompt
        return prompt

    def _contexts(self, prompt: Field) -> tuple[Column, ...]:
        is_instruction = isinstance(prompt, Column) and usual.plain_name(prompt.name) == "instruction"
        names = [*usual.CONTEXT, *(usual.QUESTION if is_instruction else ())]
        return tuple(column for name in names if (column := self._column([name], but=prompt)))

    def _is_whole_chat(self, template: Template) -> bool:
        """A lone `prompt`, with no answer in sight, can only name a column of messages."""
        answers = [*usual.COMPLETION, *usual.CHOSEN, *usual.LABEL, *(second for _, second in self._pairs)]
        return self._given.keys() == {"prompt"} and len(template.paths) == 1 and not self._column(answers)

    def _column(self, names: Iterable[str], but: Field | None = None) -> Column | None:
        name = self._columns.find(names, [but.name] if isinstance(but, Column) else ())
        return None if name is None else Column(name)
