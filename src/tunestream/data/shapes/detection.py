"""From the names of columns, and a source's own templates, to a layout."""

from collections.abc import Iterable

from tunestream.config.source import Source
from tunestream.data.examples import ExampleKind
from tunestream.data.shapes import columns as usual
from tunestream.data.shapes.columns import ColumnNames
from tunestream.data.shapes.fields import Column, Field, Template, column_of
from tunestream.data.shapes.layout import (
    ChatLayout,
    ChosenLayout,
    LabelLayout,
    Layout,
    Opening,
    PreferenceLayout,
    TextLayout,
)

TEMPLATE_KEYS = ("prompt", "completion", "chosen", "rejected", "text", "label")


class Detector:
    """A template always wins. What the templates leave open is looked up among the columns they don't use."""

    def __init__(self, source: Source, names: Iterable[str]) -> None:
        self._source = source
        everything = ColumnNames(names)
        self._given = {
            key: Template(text, everything)
            for key in TEMPLATE_KEYS
            if (text := getattr(source, key)) is not None
        }
        used = {column_of(path, everything) for template in self._given.values() for path in template.paths}
        self._columns = ColumnNames(name for name in everything.names if name not in used)
        self._is_nameless = set(everything.names) <= set(usual.NAMELESS)
        self._pairs = (*usual.PAIRS, usual.NAMELESS) if self._is_nameless else usual.PAIRS
        self._system = Template(source.system, everything, lenient=True) if source.system else None

    def layout(self, kind: ExampleKind) -> Layout | None:
        if kind == ExampleKind.LABELLED:
            return self._labelled()
        return self._preference() if kind == ExampleKind.PREFERENCE else self._supervised()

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
        if opening.messages or (opening.prompt and completion):
            return ChatLayout(opening, completion)
        if "prompt" in given:
            completion = self._column([*(second for _, second in self._pairs), *usual.LABEL])
            return ChatLayout(opening, completion) if completion else None
        if self._columns.hold_one_message():
            return None
        if pair := self._pair(answer):
            is_label = isinstance(pair[1], Column) and ColumnNames([pair[1].name]).find(usual.LABEL)
            aside = " (task classify would train a classifier)" if is_label else ""
            return ChatLayout(self._opening(pair[0]), pair[1], aside)
        text = None if given else self._column(usual.TEXT)
        return TextLayout(text) if text else None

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
        return PreferenceLayout(self._opening(self._prompt()), chosen, rejected)

    def _labelled(self) -> LabelLayout | None:
        given = self._given
        text = given.get("text") or given.get("prompt") or self._column(usual.LABELLED_TEXT)
        label = given.get("label") or given.get("completion") or self._column(usual.ANY_LABEL)
        if self._is_nameless:
            text, label = text or self._column(["column1"]), label or self._column(["column2"])
        return LabelLayout(text, label) if text and label else None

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
