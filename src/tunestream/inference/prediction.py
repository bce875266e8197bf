"""`predict`: a study's model on rows that have no answer, a chunk at a time."""

import json
import logging
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, TYPE_CHECKING, Any, NamedTuple, Self

import orjson
from xxhash import xxh3_128_hexdigest

from tunestream import wording
from tunestream.config.source import Source, parse_sources
from tunestream.data.reading.json_rows import as_row
from tunestream.data.reading.media import MediaFiles
from tunestream.data.reading.prose import TEXT
from tunestream.data.rows import Row
from tunestream.data.shards import Reader
from tunestream.errors import InputError
from tunestream.inference.questions import Questions, input_columns, questions_for
from tunestream.inference.reading import inherited_load
from tunestream.inference.row_files import Columns, write_rows
from tunestream.inference.stored_study import StoredStudy
from tunestream.store.disk import naming_a_full_disk
from tunestream.train.scores import HeldOut

if TYPE_CHECKING:
    from tunestream.tasks.task import Task
    from tunestream.train.microbatch import MicroBatching

logger = logging.getLogger("tunestream")

CHUNK_ROWS = 256
"""They are batched together, and a kill loses no more."""
Added = list[dict[str, Any]]


class Chunk(NamedTuple):
    source: int
    rows: list[Row]
    places: list[str]
    """Where each row is stored, as in "new.csv:7"."""
    is_media: bool = False

    def kept(self) -> list[Mapping[str, Any]]:
        """The rows as they are written. A folder's image goes by its path."""
        rows = [row if isinstance(row, Mapping) else {} for row in self.rows]
        return (
            [{k: v["path"] if isinstance(v, dict) else v for k, v in r.items()} for r in rows]
            if self.is_media
            else rows
        )


class Predictor:
    def __init__(self, study: StoredStudy) -> None:
        self.study = study

    @classmethod
    def of(cls, folder: Path) -> Self:
        return cls(StoredStudy(folder))

    def rows(self, rows: Any, keys: dict[str, Any], most_tokens: int | None) -> Iterator[dict[str, Any]]:
        columns = Columns()
        if isinstance(rows, list | tuple | Mapping):
            listed = list(map(as_row, [rows] if isinstance(rows, Mapping) else rows))
            source, places = (
                Source.parse({"path": "rows", "name": "rows", **keys}),
                [f"rows[{n}]" for n in range(len(listed))],
            )
            parts = (slice(start, start + CHUNK_ROWS) for start in range(0, len(listed), CHUNK_ROWS))
            chunks = [Chunk(0, listed[part], places[part]) for part in parts]
        else:
            [source] = parse_sources({"path": rows, **keys})
            chunks = list(self._chunks(0, source, columns))
        questions = self._questions(source, chunks[0]) if chunks else None
        added = [self._answer(chunk, questions, most_tokens) for chunk in chunks if questions]
        for chunk, new in zip(chunks, added, strict=True):
            columns.see(chunk.kept(), new)
        for chunk, new in zip(chunks, added, strict=True):
            yield from columns.joined(chunk.kept(), new)

    def write(self, sources: Sequence[Source], file: Path, most_tokens: int | None) -> None:
        """The input is read once, into a temporary file. Predictions collect beside `file` until the end."""
        columns, questions, total = Columns(typed=file.suffix.lower() == ".parquet"), [], 0
        journal = file.with_name(f"{file.name}.partial")
        with naming_a_full_disk(file), TemporaryFile(dir=file.parent) as copy:
            for number, source in enumerate(sources):
                start = copy.tell()
                for chunk in self._chunks(number, source, columns):
                    pickle.dump(chunk, copy)
                    total += len(chunk.rows)
                questions.append(self._questions(source, next(_chunks_in(copy, start), None)))
                copy.seek(0, 2)
                logger.info(wording.printable(f"{source.name}: {questions[-1].shape}"))
            stamps = [
                (f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in sorted(self.study.best.iterdir())
            ]
            settings = repr([stamps, most_tokens, [(each.keys, each.steps.code()) for each in questions]])
            from tunestream.inference.scoring import progress

            def answered(advance: Callable[[float], None]) -> Iterator[tuple[Chunk, Added]]:
                """From the journal, as far as that has the same rows, model and settings."""
                with journal.open("a+b") as lines:
                    lines.seek(0)
                    for chunk in _chunks_in(copy, 0):
                        key = xxh3_128_hexdigest(settings.encode() + pickle.dumps(chunk)).encode()
                        start, line = lines.tell(), lines.readline()
                        if not (line.startswith(key) and line.endswith(b"\n")):
                            line = (
                                key
                                + orjson.dumps(self._answer(chunk, questions[chunk.source], most_tokens))
                                + b"\n"
                            )
                            lines.truncate(lines.seek(start))
                            lines.write(line)
                            lines.flush()
                        advance(len(chunk.rows))
                        yield chunk, json.loads(line[len(key) :])

            if journal.exists():
                logger.info(f"Going on from {journal}, as far as the rows and the model are the same.")
            bad, cut, first = 0, 0, ""
            with progress(wording.counted(total, "row"), total) as advance:
                for chunk, added in answered(advance):
                    columns.see(chunk.kept(), added)
                    errors = [each["error"] for each in added if each["error"]]
                    bad, first = bad + len(errors), first or "".join(errors[:1])
                    cut += sum(bool(each.get("cut")) for each in added)
            if bad == total:
                journal.unlink()
                raise InputError(
                    f"No row could be answered. {wording.printable(first)}.\nCheck the rows' columns."
                )
            write_rows(
                file, columns, (columns.joined(c.kept(), added) for c, added in answered(lambda _: None))
            )
        journal.unlink()
        for count, what in (
            (
                bad,
                f"with no prediction, and the reason in `{columns.names[1]['error']}`. The first is {first}",
            ),
            (cut, "whose answer was cut off, which `cut` marks. --max-new-tokens allows longer ones"),
            (sum(each.shortened for each in questions), "too long for the model, which read only a part"),
        ):
            if count:
                logger.warning(wording.printable(f"{wording.counted(count, 'row')} {what}."))

    def _chunks(self, number: int, given: Source, columns: Columns) -> Iterator[Chunk]:
        """The rows as they are stored. Of plain text, each line is one."""
        names = [name for use in self.study.described.sources for name in input_columns(use.shape)]
        load = next(filter(None, (inherited_load(each, given) for each in self.study.sources("data"))), {})
        # A table's header is known by the names that templates have.
        keys = {"load": load | given.load, "label": "".join(f"{{{name}}}" for name in names)}
        source = given.model_copy(update=keys | {"filter": None, "transform": None})
        with closing(Reader(source, keeps_blank=True)) as reader:
            is_media = isinstance(reader.origin.dataset, MediaFiles)
            for table in reader.in_order(CHUNK_ROWS) if reader.conversation else reader.origin.in_order():
                placed = reader.rows(table)
                if reader.format.startswith(TEXT):
                    texts = ((at, row["text"]) for at, row in placed if isinstance(row, Mapping))
                    placed = [
                        (at, {"text": line})
                        for at, text in texts
                        for line in text.split("\n")
                        if line.strip()
                    ]
                elif "row" in table.column_names and not is_media:
                    columns.stored |= {field.name: field.type for field in table["row"].type}
                for start in range(0, len(placed), CHUNK_ROWS):
                    part = placed[start : start + CHUNK_ROWS]
                    yield Chunk(
                        number, [row for _, row in part], [reader.locate(at) for at, _ in part], is_media
                    )

    def _questions(self, source: Source, first: Chunk | None) -> Questions:
        self.study.check_functions()
        if first is None:
            raise InputError(f"{source.name} has no rows. Name another file.")
        return questions_for(self.study, self._encoder, source, first.rows)

    @cached_property
    def _encoder(self) -> Any:
        return self.study.prediction_encoder()

    @cached_property
    def _loaded(self) -> "tuple[Task, MicroBatching]":
        from tunestream.inference.scoring import micro_batching

        task = self.study.task(self.study.load_best(), self._encoder, self.study.facts)
        return task, micro_batching(task)

    def _answer(self, chunk: Chunk, questions: Questions, most_tokens: int | None) -> Added:
        from tunestream.train.device import tuned_cpu
        from tunestream.train.outputs import Outputs

        found, predicted = questions.examples(chunk.rows), []
        if good := [examples for examples in found if not isinstance(examples, str)]:
            (task, micro), held_out = self._loaded, HeldOut({"": [e for each in good for e in each]}, {})
            most = most_tokens or self.study.metric.max_new_tokens or self.study.setup.max_length
            rows = [slice(*ends) for ends in pairwise(accumulate(map(len, good), initial=0))]
            with tuned_cpu():
                predicted = task.predict_rows(Outputs(task.base, held_out, micro, max_new_tokens=most), rows)
        rest = iter(predicted)
        return [
            {"prediction": None, "error": f"{place}: {each}"}
            if isinstance(each, str)
            else next(rest) | {"error": None}
            for place, each in zip(chunk.places, found, strict=True)
        ]


def _chunks_in(copy: IO[bytes], start: int) -> Iterator[Chunk]:
    copy.seek(start)
    with suppress(EOFError):
        while True:
            yield pickle.load(copy)
