"""An inspection, for people: what each source is, and examples with their trained tokens marked."""

import re
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from tunestream.data.corpus import SourceSummary
from tunestream.report.inspection import Inspection, Lengths
from tunestream.text.remarks import count_remark
from tunestream.wording import counted

_LONGEST_STRETCH = 700
_MOST_LABELS = 8
# Printed as they are, these would move the cursor or restyle the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(inspection: Inspection, limit: int | None, *, shorten: bool) -> None:
    view = _View(inspection, shorten)
    view.show_sources()
    view.show_examples(limit)


def size_in_words(source: SourceSummary) -> str:
    counts = ((source.rows, "row"), (source.examples, "example"), (source.tokens, "token"))
    certainty = "" if source.exact else "about " if source.sized else "at least "
    return certainty + ", ".join(counted(count, noun) for count, noun in counts)


def lengths_in_words(source: SourceSummary, lengths: Lengths) -> str:
    trained = f"; {lengths.trained / sum(lengths.each):.0%} trained" if lengths.trained else ""
    basis = "" if source.exact else f" (first {lengths.examples:,} examples)"
    return (
        f"{lengths.at(0):,} to {lengths.at(1):,} tokens, median {lengths.at(0.5):,}, "
        f"95% up to {lengths.at(0.95):,}{trained}{basis}"
    )


class _View:
    def __init__(self, inspection: Inspection, shorten: bool) -> None:
        self._inspection, self._shorten, self._lengths = inspection, shorten, inspection.lengths()
        self._console = Console(soft_wrap=True)
        self._marks = ("⟦", "⟧") if self._console.encoding.startswith("utf") else ("[[", "]]")

    def show_sources(self) -> None:
        inspection, encoder = self._inspection, self._inspection.encoder
        self._print(self._text(inspection.study.model, "bold"))
        self._fact("task", f"{inspection.study.task}, max_length {inspection.max_length:,}")
        for label, words in inspection.task.notes(encoder).items():
            self._fact(label, words)
        if labels := inspection.corpus.labels():
            more = ", ..." if len(labels) > _MOST_LABELS else ""
            self._fact("labels", f"{len(labels):,}: {', '.join(labels[:_MOST_LABELS])}{more}")
        for source in inspection.corpus.summaries():
            self._print(self._text(f"\n{source.name} ({source.role})", "bold"))
            for label, words in self._facts(source, self._lengths[source.role, source.name]):
                self._fact(label, words)
        for name in (source.name for source in inspection.study.data if source.weight == 0):
            self._print(self._text(f"\n{name} (data)", "bold"))
            self._fact("share", "0%, so it is not read")

    def show_examples(self, limit: int | None) -> None:
        if limit != 0 and any(each.trained for each in self._lengths.values()):
            self._print(self._text("\nTrained tokens are marked ") + self._marked("like this") + ".")
        for _, row, split, example in self._inspection.examples(limit):
            heading = f"\n{example.source}, row {row:,}: {split}, {len(example):,} tokens"
            self._print(self._text(heading, "bold"))
            for title, stretches in self._inspection.task.as_parts(self._inspection.encoder, example):
                self._print(self._text(title, "cyan") + self._stretches(stretches))

    def _facts(self, source: SourceSummary, lengths: Lengths) -> Iterator[tuple[str, str]]:
        yield "format", source.format
        yield "shape", source.shape
        yield "size", size_in_words(source)
        yield "lengths", lengths_in_words(source, lengths)
        yield "splits", ", ".join(f"{split} {count:,}" for split, count in source.splits.items())
        if source.role == "data":
            yield "share", f"{self._inspection.shares().get(source.name, 0):.1%} of the tokens in a run"
        so_far = "" if source.exact else " of those read"
        yield "skipped", (counted(source.skipped, "bad row") if source.skipped else "none") + so_far
        for kind, count in source.remarks.items():
            yield "note", count_remark(kind, count)

    def _stretches(self, stretches: list[tuple[str, bool]]) -> Text:
        shown = Text()
        for text, trained in stretches:
            if self._shorten and len(text) > _LONGEST_STRETCH + 100:
                half = _LONGEST_STRETCH // 2
                text = f"{text[:half]} [... {len(text) - 2 * half:,} characters ...] {text[-half:]}"
            shown += self._marked(text) if trained else self._text(text)
        return shown

    def _marked(self, text: str) -> Text:
        return self._text(text.join(self._marks), "green")

    def _fact(self, label: str, words: str) -> None:
        self._print(self._text(f"  {label:<9}", "cyan") + self._text(words))

    def _text(self, text: str, style: str = "") -> Text:
        return Text.assemble((_CONTROL.sub(lambda match: repr(match[0])[1:-1], text), style))

    def _print(self, text: Text) -> None:
        self._console.print(text, end="" if text.plain.endswith("\n") else "\n")
