"""A study's data: its sources, their splits, and the streams that trials train on."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, cast
from weakref import WeakSet

from tunestream.config.source import Source
from tunestream.data import caveats
from tunestream.data.census import Census
from tunestream.data.content import checked, start_hashing
from tunestream.data.encoded import Encoded
from tunestream.data.encoder import Encoder
from tunestream.data.examples import E
from tunestream.data.holdout import MAX_EXAMPLES, quota, subsample
from tunestream.data.labels import doubts, listed, unscored
from tunestream.data.shards import Reader
from tunestream.data.shuffle import Draw, Rank, Shuffle
from tunestream.data.sources import ROLES, Key, Sources
from tunestream.data.splits import SplitPlan, make_plan
from tunestream.data.survey import Overlap, Survey, shares_of
from tunestream.data.threads import map_in_threads
from tunestream.data.training import ExampleStream
from tunestream.errors import InputError
from tunestream.refusal import ChangedStudyError

logger = logging.getLogger("tunestream")


@dataclass(frozen=True)
class SourceSummary:
    name: str
    role: str
    """One of data, validation and test."""
    format: str
    shape: str
    rows: int
    examples: int
    tokens: int
    exact: bool
    """Whether the source was read whole. If not, the three counts are estimates."""
    sized: bool
    """If not, its size is unknown, and the counts cover only the part that was read."""
    splits: dict[str, int]
    """Examples in each split."""
    skipped: int
    remarks: dict[str, int]


class Corpus(Generic[E]):
    """With a `plan`, making one reads nothing. Sources of zero weight stay unread until given a share."""

    _KEPT_APART: ClassVar[dict[str, list[str]]] = {"data": ["validation", "test"], "test": ["validation"]}
    """A role's examples are left out where they are also those of these roles."""
    _MOST_HELD_OUT: ClassVar[Mapping[str, int]] = MAX_EXAMPLES
    _OVERLAP_OUTCOME = "They are not trained on."

    def __init__(
        self,
        data: Sequence[Source],
        validation: Sequence[Source] | None = None,
        test: Sequence[Source] | None = None,
        *,
        encoder: Encoder,
        seed: int,
        plan: Mapping[str, Any] | None = None,
        is_guard: bool = False,
        folder: Path | None = None,
        census: Census | None = None,
    ) -> None:
        """A guard's corpus has the study's plan, and the guard's data as `validation`."""
        self.names = [source.name for source in data]
        self._encoder = encoder
        self._seed, self._is_guard, self._folder = seed, is_guard, folder
        roles = {"data": data, "validation": validation or (), "test": test or ()}
        modes = {} if is_guard else (plan or {}).get("modes", {})
        self._sources = Sources(roles, encoder, modes, census if census and not plan else Census())
        self._streams: WeakSet[ExampleStream] = WeakSet()
        self._reported: set[str] = set()
        self._held_out: dict[str, dict[str, list[E]]] = {}
        try:
            self._plan = cast(SplitPlan, plan) if plan else self._make_plan()
        except BaseException:
            self.close()
            raise
        self._content, self._sizes = self._plan.setdefault("content", {}), self._plan["sizes"]
        self._split_of = {group: split for split, held in self._plan["held_out"].items() for group in held}

    def plan(self) -> dict[str, Any]:
        return dict(self._plan)

    def fingerprints(self) -> dict[str, str | None]:
        """Studies store these, and later releases must accept them: so they may depend on the data and
        the user's functions, but on no path and on no version of Python, a library or this package."""
        keys = list(self._own.values())
        found = map_in_threads(lambda key: self.fingerprint_of(self._sources.open(key).reader), keys)
        return dict(zip(self._own, found, strict=True))

    @staticmethod
    def fingerprint_of(reader: Reader) -> str | None:
        return reader.fingerprint()

    def start_hashing(self) -> Callable[[], None]:
        """The function that it returns waits for the hashes that the plan lacks, and puts them there."""
        new = {label: key for label, key in self._own.items() if label not in self._content}
        hashes = {label: start_hashing(self._sources.open(key).reader) for label, key in new.items()}
        return lambda: self._content.update({label: finish() for label, finish in hashes.items()})

    @property
    def is_stratified(self) -> bool:
        return bool(self._plan["labels"])

    def check_unchanged(self) -> None:
        """Cheap while the files' times stand."""
        for label, key in self._own.items():
            if label in self._content:
                reader = self._sources.open(key).reader
                self._content[label] = checked(key[1], reader, self._content[label], self._folder)

    @property
    def _own(self) -> dict[str, Key]:
        """The sources that this corpus answers for, by the labels that a study stores."""
        if self._is_guard:
            return {f"guard/{key[1]}": key for key in self._sources.in_use("validation")}
        return {"/".join(key): key for key in self._sources.in_use(*ROLES)}

    def epoch_tokens(self) -> dict[str, int]:
        return dict.fromkeys(self.names, 0) | {name: size["tokens"] for name, size in self._sizes.items()}

    def epoch_examples(self) -> dict[str, int]:
        return dict.fromkeys(self.names, 0) | {name: size["examples"] for name, size in self._sizes.items()}

    def default_shares(self) -> dict[str, float]:
        known = {name: size["tokens"] for name, size in self._sizes.items() if size["known"]}
        weights = [self._sources.sources["data", name].weight for name in self.names]
        return dict(zip(self.names, shares_of(weights, list(map(known.get, self.names))), strict=True))

    def repeats(self, shares: Mapping[str, float], tokens: float) -> dict[str, float]:
        """How many passes over each source a run of `tokens` makes."""
        total, sizes = sum(shares.values()), self._sizes
        return {name: tokens * shares.get(name, 0) / total / size["tokens"] for name, size in sizes.items()}

    def labels(self) -> list[str]:
        return list(self._plan["labels"])

    def sample(self) -> list[E]:
        """The examples from which the sizes were found."""
        return [example for sample in self._sources.surveyed("data") for example in sample.sampled()]

    def every_example(self) -> Iterator[E]:
        """The sample, and the rest of each training source that is known to end."""
        for sample in self._sources.surveyed("data"):
            yield from sample.sampled()
            if sample.sized and not sample.whole:
                logger.info(f"Reading {sample.name} to its end, to find all of its classes.")
                yield from (example for _, _, example in self._rows_of("data", sample.name))

    def held_out(self, split: str) -> dict[str, list[E]]:
        """By source. A source that has none is left out."""
        if split not in self._held_out:
            self._held_out[split] = self._find_held_out(split)
        return self._held_out[split]

    def _find_held_out(self, split: str) -> dict[str, list[E]]:
        if given := self._scored_samples(split):
            seen = self._left_out(split)
            unseen = {sample.name: [e for e in sample.sampled() if e not in seen] for sample in given}
            return {name: found for name, found in unseen.items() if found}
        samples, groups = self._scored_samples("data"), set(self._plan["held_out"][split])
        limit = quota(split, len(samples), self._MOST_HELD_OUT)
        held = {
            sample.name: subsample(found, limit, by_classes=self.is_stratified)
            for sample in samples
            if (found := sample.sampled(groups))
        }
        if not held and split == "validation":
            raise InputError(
                f"Nothing can be held out of {', '.join(self.names)} for validation: that takes at least two "
                f"different {self._encoder.unit}s, or groups, in a source.\nAdd rows, give `validation` "
                "(--validation), or name a column that tells the rows apart as the source's `group`."
            )
        return held

    def held_out_weights(self, split: str) -> dict[str, float]:
        names = list(self.held_out(split))
        weights = [
            source.weight if (source := self._sources.sources.get((split, name))) else None for name in names
        ]
        return dict(zip(names, shares_of(weights, [None] * len(names)), strict=True))

    def training(self, shares: Mapping[str, float]) -> ExampleStream[E]:
        names = [name for name in self.names if shares.get(name, 0) > 0]
        if not names or set(shares) - set(self.names):
            raise InputError(
                f"The mixture {dict(shares)} must share out the sources {', '.join(self.names)}."
            )
        sources = map_in_threads(self._sources.open, [("data", name) for name in names])
        trainable = partial(self._trainable, self._left_out("data"))
        shuffles = [Shuffle(source, trainable, self._seed, Rank(), None) for source in sources]
        stream = self._stream(shuffles, [shares[name] for name in names])
        self._streams.add(stream)
        return stream

    def in_file_order(self, limit: int | None = None) -> Iterator[tuple[int, str, E]]:
        """(row from 1, split, example): up to `limit` of each source, the given held-out ones last."""
        self._sources.surveyed(*ROLES)
        for role, name in self._sources.in_use(*ROLES):
            yield from islice(self._rows_of(role, name), limit)

    def training_rows(self, name: str) -> Iterator[tuple[int, E]]:
        """(row from 1, example) of one source, in file order."""
        self._sources.surveyed(*ROLES)
        return ((row, example) for row, split, example in self._rows_of("data", name) if split == "train")

    def summaries(self) -> list[SourceSummary]:
        self._sources.surveyed(*ROLES)
        return [self._summary(role, name) for role, name in self._sources.in_use(*ROLES)]

    def report(self) -> None:
        """Log every warning that has not been logged yet."""
        for source in self._sources.opened():
            source.bad_rows.report()
        if not self._is_guard:
            self._check_samples()
        for caveat in self._caveats():
            self._warn_once(caveat)

    def close(self) -> None:
        for stream in list(self._streams):
            stream.close()
        for source in self._sources.opened():
            source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _warn_once(self, message: str) -> None:
        if message not in self._reported:
            self._reported.add(message)
            logger.warning(message)

    def _stream(self, shuffles: list[Shuffle], shares: list[float]) -> ExampleStream[E]:
        return ExampleStream(shuffles, shares)

    def _make_plan(self) -> SplitPlan:
        self._sources.surveyed(*ROLES)
        splits = [split for split in MAX_EXAMPLES if not self._sources.in_use(split)]
        surveys, given = self._sources.surveyed("data"), self._left_out("data")
        plan = make_plan(
            surveys, splits, given, self._sources.labels(), self._MOST_HELD_OUT, self._encoder.unit
        )
        plan["modes"] = {label: self._sources.open(key).reader.mode.value for label, key in self._own.items()}
        plan["samples"] = self._sources.sample_hashes()
        kinds = {
            kind
            for each in self._sources.surveyed("data")
            for shard in each.shards
            for _, kind in shard.remarks
        }
        return cast(SplitPlan, plan | self._encoder.summary(kinds))

    def _check_samples(self) -> None:
        stored = self._plan.get("samples", {})
        for key, found in self._sources.sample_hashes().items() if stored else ():
            if stored.get(key, found) != found:
                change = f"{key.partition('/')[2]} gives other rows than when the study began."
                raise ChangedStudyError(self._folder, [f"{change} It must give the same rows each time."])

    def _scored_samples(self, role: str) -> list[Survey]:
        """Those that held-out examples are taken from."""
        return self._sources.surveyed(role)

    def _left_out(self, role: str) -> Overlap:
        return self._sources.overlap(*self._KEPT_APART.get(role, ()))

    def _rows_of(self, role: str, name: str) -> Iterator[tuple[int, str, E]]:
        def numbered() -> Iterator[tuple[int, E]]:
            first_row = 1
            for encoded in self._sources.open((role, name)).in_order():
                for index, row in enumerate(encoded.rows.tolist()):
                    yield first_row + row, encoded.example(index, name)
                first_row += len(encoded.places)

        sample, used_elsewhere = self._sources.surveys[role, name], self._left_out(role)
        for row, example in sample.numbered() if sample.whole else numbered():
            if example not in used_elsewhere:
                yield row, self._split_of.get(example.group, "train") if role == "data" else role, example

    def _trainable(self, kept_out: Overlap, name: str, encoded: Encoded) -> list[Draw]:
        groups, costs, given = encoded.groups.tolist(), encoded.costs.tolist(), set(kept_out.indices(encoded))
        kept = [i for i, group in enumerate(groups) if group not in self._split_of and i not in given]
        if encoded.labels and (unknown := set(encoded.labels).difference(self._plan["labels"])):
            self._meet_new_classes(name, unknown)
            kept = [index for index in kept if encoded.labels[index] not in unknown]
        return [(costs[index], encoded, index, name) for index in kept]

    def _meet_new_classes(self, name: str, labels: set[str]) -> None:
        raise InputError(
            f"{name} has no known end, and its first rows lack the classes {listed(sorted(labels))}.\n"
            "Save its rows to a file, or add a small source that has a row of every class."
        )

    def _summary(self, role: str, name: str) -> SourceSummary:
        source, sample = self._sources.open((role, name)), self._sources.surveys[role, name]
        if role == "data":
            scored = next(each for each in self._scored_samples(role) if each.name == name)
            held = {
                split: len(scored.sampled(set(groups))) for split, groups in self._plan["held_out"].items()
            }
            splits = {"train": self.epoch_examples()[name]} | held
        else:
            splits = {role: len(self.held_out(role).get(name, ()))}
        return SourceSummary(
            name=name,
            role=role,
            format=source.reader.format,
            shape=source.shape,
            rows=sample.rows,
            examples=sample.examples,
            tokens=sample.cost,
            exact=sample.whole,
            sized=sample.sized,
            splits=splits,
            skipped=source.bad_rows.skipped,
            remarks=dict(source.bad_rows.remarks),
        )

    def _caveats(self) -> Iterator[str]:
        yield from caveats.of_samples(self._sources, holds_out=bool(self._plan["held_out"]))
        if self._is_guard:
            return
        yield from caveats.of_overlap(self._sources, self._encoder.unit, self._OVERLAP_OUTCOME)
        if given := sum(sample.groups().total() for sample in self._scored_samples("test")):
            yield from caveats.of_test_set(given, sum(map(len, self.held_out("test").values())))
        if self._plan["labels"]:
            counts = Counter(label for each in self._sources.surveyed("data") for _, label in each.labelled())
            yield from doubts(counts)
            yield from unscored(counts, {split: self._labels_in(split) for split in MAX_EXAMPLES})

    def _labels_in(self, split: str) -> set[str]:
        given = self._scored_samples(split)
        pairs = (pair for sample in given or self._scored_samples("data") for pair in sample.labelled())
        return {label for group, label in pairs if given or self._split_of.get(group) == split}
