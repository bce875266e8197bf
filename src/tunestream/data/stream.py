"""`tunestream.stream()`: the data layer as a PyTorch dataset, for a training loop of your own."""

import atexit
import copy
import logging
import os
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from numbers import Integral
from typing import Any
from weakref import WeakSet

import datasets
import numpy as np
import torch.distributed
from torch.utils.data import IterableDataset, get_worker_info

from tunestream.config.source import Source, parse_sources
from tunestream.data.cache.entry import key_of
from tunestream.data.garbage_collection import may_block
from tunestream.data.migration.positions import STREAM_WARMUP, converted
from tunestream.data.mix import STATE_FORMAT, Mix
from tunestream.data.packing import Packer
from tunestream.data.reading.loaders import from_generator
from tunestream.data.shards.reader import Mode
from tunestream.data.shuffle import Rank, Shuffle
from tunestream.data.survey import Extent, shares_of, survey
from tunestream.data.tensors import Item, examples_as_items, packs_as_items, unpack_shard
from tunestream.data.threads import map_in_threads
from tunestream.data.tokenised import TokenisedSource
from tunestream.data.tokenising import Encoder
from tunestream.errors import InputError

logger = logging.getLogger("tunestream")

_COLUMNS = ("input_ids", "labels", "position_ids")
_SIZE_SAMPLE = Extent(1, 1)
_CHECKED_SHARDS = 4

_Items = Generator[Item, None, None]
_open_iterators: WeakSet[_Items] = WeakSet()

Progress = dict[str, Any]
"""An iterator's position, and all that must be unchanged to resume from it."""


def stream(
    sources: Any,
    *,
    tokenizer: Any,
    max_length: int = 1024,
    seed: int = 0,
    epochs: int | None = None,
    pack: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
) -> "Stream":
    """Tokenised, shuffled and interleaved examples, as an `IterableDataset`. This call reads nothing.

    `sources` is one source or a list: paths, dicts as in a study file, `datasets` objects or generator
    functions. The stream is endless, or with `epochs` gives each example that many times. An item holds
    the 1-D tensors `input_ids`, `labels` and `position_ids`, and unless packed its `source`'s name.

    DataLoader workers and ranks each get their own part. `rank` and `world_size` default to those of
    `torch.distributed`; give `rank=0, world_size=1` where something else splits the batches.
    """
    parsed = parse_sources(sources)
    weighted = [source.name for source in parsed if source.weight is not None]
    if epochs is not None and weighted:
        raise InputError(
            f"epochs={epochs} gives each example equally often, so {weighted[0]} can't have a weight.\n"
            "Leave out the weights, or leave out epochs and stop after as many steps as you want."
        )
    if not (used := [source for source in parsed if source.weight != 0]):
        raise InputError("There is nothing to stream. Give at least one source with a weight above 0.")
    if isinstance(tokenizer, str) or not callable(tokenizer):
        raise InputError(f"tokenizer is {tokenizer!r}. Give one from AutoTokenizer.from_pretrained(...).")
    settings = _Settings(
        max_length=_whole_number("max_length", max_length, least=2),
        seed=_whole_number("seed", seed, least=None),
        epochs=None if epochs is None else _whole_number("epochs", epochs, least=1),
        pack=bool(pack),
        weights=[source.weight for source in used],
    )
    if rank is None and world_size is None:
        return Stream(used, tokenizer, settings, None)
    ranks = Rank(_whole_number("rank", rank, least=0), _whole_number("world_size", world_size, least=1))
    if ranks.number >= ranks.total:
        raise InputError(
            f"rank is {rank}, but with world_size={world_size} it counts from 0 to {ranks.total - 1}."
        )
    return Stream(used, tokenizer, settings, ranks)


@dataclass(frozen=True)
class _Settings:
    max_length: int
    seed: int
    epochs: int | None
    pack: bool
    weights: list[float | None]


class Stream(IterableDataset[Item]):
    def __init__(
        self, sources: list[Source], tokenizer: Any, settings: _Settings, ranks: Rank | None
    ) -> None:
        self._sources, self._tokenizer, self._settings, self._ranks = sources, tokenizer, settings, ranks
        self._resume_from: Progress | None = None
        self._latest = _ProgressTracker(None)
        # Sources of unknown identity have no entry in the cache, so they stay open from pass to pass.
        self._kept: dict[tuple[int, str], TokenisedSource] = {}

    def __iter__(self) -> Iterator[Item]:
        start, self._resume_from = self._resume_from, None
        self._latest = _ProgressTracker(start)
        items = self._items(start, self._latest, self._rank())
        _open_iterators.add(items)
        return items

    def state_dict(self) -> dict[str, Any]:
        """The position of the latest iterator, as a little plain data."""
        settings = vars(self._settings) | {"weights": list(self._settings.weights)}
        return {"format": STATE_FORMAT, "settings": settings, "progress": copy.deepcopy(self._latest.read())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter()` go on from `state`."""
        if (
            not isinstance(state, Mapping)
            or state.get("format") not in (1, STATE_FORMAT)
            or "progress" not in state
        ):
            raise InputError("This is no state of a stream. Give what its state_dict() returned.")
        for key, value in asdict(self._settings).items():
            if (saved := state["settings"][key]) != value:
                raise InputError(f"The state is of a stream with {key}={saved}, but this one has {value}.")
        if progress := copy.deepcopy(state["progress"]):
            is_old = state["format"] == 1
            sources = self._open(progress | {"sources": []} if is_old else progress, self._rank())
            try:
                progress = self._converted(progress, sources) if is_old else progress
            finally:
                _release(sources)
            for source, saved in zip(sources, progress["sources"], strict=True):
                now = _identity(source)
                if saved.pop("functions", None):
                    logger.warning(f"The state is too old to check the functions of {source.name} against.")
                elif now["times"] != saved["times"]:
                    logger.warning(f"{source.name} was copied or edited since the state was saved.")
        self._resume_from, self._latest = progress, _ProgressTracker(progress)

    def to_iterable_dataset(self) -> datasets.IterableDataset:
        """The same examples as a `datasets.IterableDataset`, such as for TRL's `SFTTrainer`.

        Its rows hold the lists `input_ids`, `labels` and `position_ids`, and packs also `seq_lengths`. Ranks
        are split only if `rank` was given, because trainers do that themselves.
        """
        columns = [*_COLUMNS, "seq_lengths"] if self._settings.pack else _COLUMNS
        features = datasets.Features({key: datasets.List(datasets.Value("int64")) for key in columns})
        rows = _Rows(
            Stream(self._sources, self._tokenizer, self._settings, self._ranks), self._ranks or Rank()
        )
        return from_generator(rows, features)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned DataLoader worker has no process group to ask for its rank.
        ranks = self._ranks or _process_group()
        return vars(self) | {"_ranks": ranks, "_kept": {}, "_latest": _ProgressTracker(self._latest.read())}

    def _items(self, start: Progress | None, tracker: "_ProgressTracker", rank: Rank) -> _Items:
        settings, sources = self._settings, self._open(start, rank)
        mix = None
        try:
            fixed = start or self._shares(sources) | {
                "sources": list(map(_identity, sources)),
                "shard": [rank.number, rank.total],
            }
            position = start and start["position"]
            mix = Mix(
                self._shuffles(sources, rank),
                fixed["shares"],
                in_step=fixed["in_step"],
                epochs=settings.epochs,
                state=position["mark"] if position and settings.pack else position or None,
            )
            last = Packer(mix, settings.max_length, position or None) if settings.pack else mix
            tracker.follow(lambda: fixed | {"position": last.state(), "outputs": _outputs(sources)})
            yield from packs_as_items(last) if isinstance(last, Packer) else examples_as_items(last)
        except GeneratorExit:
            for source in sources if may_block() else ():
                source.bad_rows.report()
        finally:
            tracker.freeze()
            if mix:
                mix.close()
            _release(sources)

    def _shuffles(self, sources: list[TokenisedSource], rank: Rank) -> list[Shuffle]:
        return [
            Shuffle(each, unpack_shard, self._settings.seed, rank, self._settings.epochs) for each in sources
        ]

    def _converted(self, progress: Progress, sources: list[TokenisedSource]) -> Progress:
        """A state of format 1. Its hashes of the data rest on a reader that is gone."""
        logger.warning("The state is of release 0.1.0, so it can't be checked against the data.")
        if len(progress["sources"]) != len(sources):
            raise InputError(f"The state is of a stream with {len(progress['sources'])} sources.")
        position, packed = progress["position"], self._settings.pack
        shuffles = self._shuffles(sources, Rank(*progress["shard"]))
        mark = converted(position["mark"] if packed else position, shuffles, STREAM_WARMUP)
        position = position | {"mark": mark} if packed else mark
        return progress | {"sources": list(map(_identity, sources)), "position": position}

    def _open(self, start: Progress | None, rank: Rank) -> list[TokenisedSource]:
        if start and start["shard"] != [rank.number, rank.total]:
            raise InputError(
                f"The state is of reader {start['shard'][0] + 1} of {start['shard'][1]}, but this is reader "
                f"{rank.number + 1} of {rank.total}.\nResume with the same ranks and workers. With "
                "workers, use torchdata's StatefulDataLoader and save the loader's state."
            )
        encoder = Encoder(self._tokenizer, max_length=self._settings.max_length)
        process = os.getpid()

        saved = dict(
            zip((source.name for source in self._sources), start["sources"] if start else (), strict=False)
        )

        def open_one(source: Source) -> TokenisedSource:
            opened = self._kept.get((process, source.name)) or TokenisedSource(
                source, encoder, mode=saved.get(source.name, {}).get("mode"), warns_at_once=True
            )
            if not opened.is_identified:
                self._kept[process, source.name] = opened
            return opened

        sources = map_in_threads(open_one, self._sources)
        for source in sources:
            if source.name in saved and _identity(source)["data"] != saved[source.name]["data"]:
                _release(sources)
                raise InputError(
                    f"The state is of other data than {source.name}: its rows, templates or tokenizer "
                    "differ.\nPut them back as they were, or start from the beginning."
                )
            if start and not source.reader.gives(start.get("outputs", {}).get(source.name, {})):
                _release(sources)
                raise InputError(
                    f"The filter or transform of {source.name} returns other rows than when the state was "
                    "saved.\nUndo the change to it or to what it reads, or start from the beginning."
                )
        return sources

    def _shares(self, sources: list[TokenisedSource]) -> Progress:
        weights = self._settings.weights
        if len(sources) == 1 or any(weights):
            return {"shares": shares_of(weights, [None] * len(sources)), "in_step": len(sources) == 1}
        sizes = map_in_threads(_estimate_tokens, sources)
        # With `in_step`, each example comes once an epoch, so shares are exact even if sizes aren't.
        return {
            "shares": shares_of(weights, sizes),
            "in_step": self._settings.epochs is not None or all(sizes),
        }

    def _rank(self) -> Rank:
        ranks, worker = self._ranks or _process_group() or _launcher() or Rank(), get_worker_info()
        return (
            Rank(ranks.number + ranks.total * worker.id, ranks.total * worker.num_workers)
            if worker
            else ranks
        )


class _ProgressTracker:
    """The stream holds this and not the iterator, so an iterator that is dropped stops loading."""

    def __init__(self, progress: Progress | None) -> None:
        self._progress = progress
        self._live: Callable[[], Progress] | None = None

    def read(self) -> Progress | None:
        return self._live() if self._live else self._progress

    def follow(self, live: Callable[[], Progress]) -> None:
        self._live = live

    def freeze(self) -> None:
        self._progress, self._live = self.read(), None


@atexit.register
def _close_iterators() -> None:
    """While the modules that their clean-up needs are still there."""
    for items in list(_open_iterators):
        with suppress(ValueError):  # A daemon thread is inside it.
            items.close()


@dataclass(frozen=True)
class _Rows:
    stream: Stream
    rank: Rank

    def __call__(self) -> Iterator[dict[str, list[int]]]:
        items = self.stream._items(None, _ProgressTracker(None), self.rank)
        _open_iterators.add(items)
        for item in items:
            row = {key: item[key].tolist() for key in _COLUMNS}
            if self.stream._settings.pack:
                starts = np.flatnonzero(item["position_ids"].numpy() == 0)
                row["seq_lengths"] = np.diff(starts, append=len(row["input_ids"])).tolist()
            yield row

    def __deepcopy__(self, _: object) -> "_Rows":
        """`datasets` copies its pipeline at each step."""
        return self


def _identity(source: TokenisedSource) -> dict[str, Any]:
    """Only a prepared source is hashed whole. Of a larger one the files' times are kept, for a warning."""
    reader = source.reader
    is_hashed = reader.mode == Mode.PREPARED
    return {
        "data": key_of(source.data_identity, is_hashed and reader.digest()),
        "times": None if is_hashed else key_of(reader.stamp),
        "mode": reader.mode.value,
    }


def _outputs(sources: list[TokenisedSource]) -> dict[str, dict[str, str]]:
    noted = {source.name: list(source.reader.outputs.copy().items()) for source in sources}
    return {name: dict(outputs[:_CHECKED_SHARDS]) for name, outputs in noted.items() if outputs}


def _estimate_tokens(source: TokenisedSource) -> int | None:
    return None if source.reader.origin.size is None else survey(source, _SIZE_SAMPLE).tokens


def _release(sources: list[TokenisedSource]) -> None:
    for source in sources:
        if source.is_identified:
            source.close()


def _process_group() -> Rank | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return Rank(torch.distributed.get_rank(), torch.distributed.get_world_size())
    return None


def _launcher() -> Rank | None:
    """torchrun names the rank before there is a process group."""
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    named = rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)
    return Rank(int(rank), int(world_size)) if named else None


def _whole_number(name: str, value: object, least: int | None) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or (least is not None and int(value) < least)
    ):
        raise InputError(
            f"{name} is {value!r}. Give a whole number{'' if least is None else f', {least} or more'}."
        )
    return int(value)
