"""`predict`: a study's model on rows that have no answer, a chunk at a time."""

import logging
import pickle
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from functools import cached_property
from itertools import accumulate, islice, pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Any, NamedTuple

import orjson
import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from tunestream import wording
from tunestream.config.source import Source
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

CHUNK_ROWS, _CHUNK_FILES = 256, 32
"""They are batched together, and a kill loses no more."""
Added = list[dict[str, Any]]


class Chunk(NamedTuple):
    source: int
    places: Sequence[str]
    """Where each row is stored, as in "new.csv:7"."""
    rows: Sequence[Row]
    kept: Sequence[Mapping[str, Any]]
    """The rows as they are written."""


def _cells(records: pa.Table, place: int) -> Mapping[str, Any]:
    """Of a bad row. One of a table has those that fit its columns."""
    is_table = "row" in records.column_names
    return (is_table and records["row"][records["place"].index(place).as_py()].as_py()) or {}


class Predictor:
    def __init__(self, study: StoredStudy | Path) -> None:
        self.study = StoredStudy(study) if isinstance(study, Path) else study

    def rows(self, rows: Any, keys: dict[str, Any], most_tokens: int | None) -> Added:
        listed, columns = [rows] if isinstance(rows, Mapping) else rows, Columns()
        origin = {"generator": lambda: listed} if isinstance(listed, list | tuple) else {"path": rows}
        source, kept, added = Source.parse({"name": "rows"} | origin | keys), list[Any](), []
        for number, chunk in enumerate(self._chunks(0, source, columns)):
            if not number:
                questions = self._questions(source, chunk)
            kept += chunk.kept
            added += self._answer(chunk, questions, most_tokens, lambda _: None)
        columns.see(kept, added)
        return columns.joined(kept, added) if kept else []

    def write(self, sources: Sequence[Source], file: Path, most_tokens: int | None) -> None:
        """The input is read once, into a temporary file. Predictions collect beside `file` until the end."""
        columns, questions, total = Columns(typed=file.suffix.lower() == ".parquet"), list[Questions](), 0
        journal = file.with_name(f"{file.name}.partial")
        settings: list[Any] = [
            most_tokens,
            *sorted((f.name, f.stat().st_mtime_ns) for f in self.study.best.iterdir()),
        ]

        def answered(advance: Callable[[float], None]) -> Iterator[tuple[Chunk, Added]]:
            """From the journal, as far as that has the same rows, model and settings."""
            with journal.open("a+b") as lines, suppress(EOFError):
                copy.seek(lines.seek(0))
                while chunk := pickle.load(copy):
                    key = xxh3_128_hexdigest(
                        pickle.dumps([repr(settings), chunk.places, chunk.rows])
                    ).encode()
                    start, line = lines.tell(), lines.readline()
                    if line.startswith(key) and line.endswith(b"\n"):
                        advance(len(chunk.rows))
                    else:
                        added = self._answer(chunk, questions[chunk.source], most_tokens, advance)
                        lines.truncate(lines.seek(start))
                        lines.write(line := key + orjson.dumps(added) + b"\n")
                        lines.flush()
                    yield chunk, orjson.loads(line[len(key) :])

        with naming_a_full_disk(file), TemporaryFile(dir=file.parent) as copy:
            for number, source in enumerate(sources):
                for chunk in self._chunks(number, source, columns, file):
                    if len(questions) == number:
                        questions.append(new := self._questions(source, chunk))
                        settings += [new.keys, new.steps.code()]
                        logger.info(wording.printable(f"{source.name}: {new.shape}"))
                    pickle.dump(chunk, copy)
                    total += len(chunk.rows)
                if len(questions) == number:
                    raise InputError(f"{source.name} has no rows. Name another file.")
            from tunestream.inference.scoring import progress

            going_on = f", going on from {journal} as far as nothing has changed" * journal.exists()
            logger.info(f"Predicting {wording.counted(total, 'row')}{going_on}.")
            bad, cut, first = 0, 0, ""
            with progress("predictions", total) as advance:
                for chunk, added in answered(advance):
                    columns.see(chunk.kept, added)
                    errors = [each["error"] for each in added if each["error"]]
                    bad, first = bad + len(errors), first or wording.printable("".join(errors[:1]))
                    cut += sum(bool(each.get("cut")) for each in added)
            if bad < total:
                write_rows(
                    file, columns, (columns.joined(c.kept, new) for c, new in answered(lambda _: None))
                )
        journal.unlink()
        if bad == total:
            raise InputError(f"No row could be answered. {first}.\nCheck the rows' columns.")
        for count, what in (
            (
                bad,
                f"with no prediction, and the reason in `{columns.names[1]['error']}`. The first is {first}",
            ),
            (cut, "whose answer was cut off, which `cut` marks. --max-new-tokens allows longer ones"),
            (sum(each.shortened for each in questions), "too long for the model, which read only a part"),
        ):
            if count:
                logger.warning(f"{wording.counted(count, 'row')} {what}.")

    def _chunks(
        self, number: int, given: Source, columns: Columns, to: Path | None = None
    ) -> Iterator[Chunk]:
        """The rows as they are stored. Each line of plain text is one. An image file is kept as its path."""
        load = next(filter(None, (inherited_load(each, given) for each in self.study.sources("data"))), {})
        # A table's header is known by the names that templates have.
        names = "".join(
            f"{{{name}}}" for use in self.study.described.sources for name in input_columns(use.shape)
        )
        keys = {"load": load | given.load, "label": names, "filter": None, "transform": None}

        def rows() -> Generator[tuple[str, Row, Mapping[str, Any]]]:
            for table in reader.in_order(CHUNK_ROWS) if reader.conversation else reader.origin.in_order():
                if "row" in table.column_names and not is_media:
                    columns.stored |= {field.name: field.type for field in table["row"].type}
                for place, row in reader.rows(table):
                    where = reader.locate(place)
                    kept = row if isinstance(row, Mapping) else _cells(table, place)
                    if kept and reader.format.startswith(TEXT):
                        lines = ({"text": line} for line in kept["text"].split("\n") if line.strip())
                        yield from ((where, line, line) for line in lines)
                    else:
                        yield where, row, {**kept, next(iter(kept)): where} if is_media else kept

        with (
            closing(Reader(given.model_copy(update=keys), keeps_blank=True)) as reader,
            closing(rows()) as rest,
        ):
            if to and to.resolve() in (Path(file.address).resolve() for file in reader.origin.files):
                raise InputError(f"--to: {to} is part of the data. Name another file.")
            is_media = isinstance(reader.origin.dataset, MediaFiles)
            while part := list(islice(rest, _CHUNK_FILES if is_media else CHUNK_ROWS)):
                yield Chunk(number, *zip(*part, strict=True))

    def _questions(self, source: Source, first: Chunk) -> Questions:
        self.study.check_functions()
        return questions_for(self.study, self._encoder, source, first.rows)

    @cached_property
    def _encoder(self) -> Any:
        return self.study.prediction_encoder()

    @cached_property
    def _loaded(self) -> "tuple[Task, MicroBatching]":
        from tunestream.inference.scoring import micro_batching

        task = self.study.task(self.study.load_best(), self._encoder, self.study.facts)
        return task, micro_batching(task)

    def _answer(
        self, chunk: Chunk, questions: Questions, most: int | None, advance: Callable[[float], None]
    ) -> Added:
        from tunestream.train.device import trim_heap, tuned_cpu
        from tunestream.train.outputs import Outputs

        found, predicted = questions.examples(chunk.rows), []
        if good := [examples for examples in found if not isinstance(examples, str)]:
            (task, micro), held_out = self._loaded, HeldOut({"": [e for each in good for e in each]}, {})
            most = most or self.study.metric.max_new_tokens or self.study.setup.max_length
            outputs = Outputs(task.base, held_out, micro, max_new_tokens=most)
            if task.generates:  # A chunk may take minutes.
                outputs.progress = lambda *_: nullcontext(advance)
            rows = [slice(*ends) for ends in pairwise(accumulate(map(len, good), initial=0))]
            with tuned_cpu():
                predicted = task.predict_rows(outputs, rows)
            trim_heap()
        advance(len(found) - len(good) * self.study.task.generates)
        rest, added = iter(predicted), []
        for place, each in zip(chunk.places, found, strict=True):
            is_bad = isinstance(each, str)
            added.append(
                {"prediction": None, "error": f"{place}: {each}"} if is_bad else next(rest) | {"error": None}
            )
        return added
