"""The data layer as a PyTorch dataset, whose position can be saved. A subclass says what its items are."""

import atexit
import copy
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast
from weakref import WeakSet

import datasets
import torch.distributed
from torch.utils.data import IterableDataset, get_worker_info

from tunestream.config.source import Source, parse_sources
from tunestream.data.cache.folder import key_of
from tunestream.data.encoded import Encoded
from tunestream.data.encoded_source import EncodedSource
from tunestream.data.encoder import Encoder
from tunestream.data.garbage_collection import may_block
from tunestream.data.mix import STATE_FORMAT, Mix, MixState
from tunestream.data.reading.tables import from_generator
from tunestream.data.shards.reader import Mode
from tunestream.data.shuffle import Draw, Rank, Shuffle
from tunestream.data.survey import Extent, shares_of, survey
from tunestream.data.threads import map_in_threads
from tunestream.errors import InputError, whole_number

logger = logging.getLogger("tunestream")

_SIZE_SAMPLE = Extent(1, 1)
_CHECKED_SHARDS = 4

Item = dict[str, Any]
Items = tuple[Iterator[Item], Callable[[], Any]]
"""With the function that gives the position after the latest of them, as plain data."""
_Pass = Generator[Item, None, None]
_open_iterators: WeakSet[_Pass] = WeakSet()

Progress = dict[str, Any]
"""An iterator's position, and all that must be unchanged to resume from it."""


class Stream(IterableDataset[Item], ABC):
    _source_class = Source

    def __init__(
        self, sources: Any, seed: int, epochs: int | None, rank: int | None, world_size: int | None
    ) -> None:
        parsed = parse_sources(sources, self._source_class)
        weighted = [source.name for source in parsed if source.weight is not None]
        if epochs is not None and weighted:
            raise InputError(
                f"epochs={epochs} gives each example equally often, so {weighted[0]} can't have a weight.\n"
                "Leave out the weights, or leave out epochs and stop after as many steps as you want."
            )
        self._sources = [source for source in parsed if source.weight != 0]
        if not self._sources:
            raise InputError("There is nothing to stream. Give at least one source with a weight above 0.")
        self._settings: dict[str, Any] = {
            "seed": whole_number("seed", seed, least=None),
            "epochs": None if epochs is None else whole_number("epochs", epochs, least=1),
            "weights": [source.weight for source in self._sources],
        }
        """All that a saved state must agree with, besides the data."""
        self._ranks = None if rank is None and world_size is None else _given_rank(rank, world_size)
        self._resume_from: Progress | None = None
        self._latest = _Tracker()
        # Sources of unknown identity have no entry in the cache, so they stay open from pass to pass.
        self._kept: dict[tuple[int, str], EncodedSource] = {}

    @abstractmethod
    def _encoder(self) -> Encoder: ...

    @abstractmethod
    def _unpack(self, source: str, shard: Encoded) -> list[Draw]: ...

    @abstractmethod
    def _items_from(self, mix_at: Callable[[MixState | None], Mix], position: Any) -> Items:
        """From a position that its function gave, or else from the start."""

    def __iter__(self) -> Iterator[Item]:
        start, self._resume_from = self._resume_from, None
        self._latest = _Tracker(start)
        _open_iterators.add(items := self._items(start, self._latest, self._rank()))
        return items

    def state_dict(self) -> dict[str, Any]:
        """The position of the latest iterator, as a little plain data."""
        state = {"format": STATE_FORMAT, "settings": self._settings, "progress": self._latest.read()}
        return copy.deepcopy(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter()` go on from `state`."""
        if progress := self._progress_of(state):
            sources = self._open(progress, self._rank())
            release(sources)
            for source, saved in zip(sources, progress["sources"], strict=True):
                if identity_of(source)["times"] != saved["times"]:
                    logger.warning(f"{source.name} was copied or edited since the state was saved.")
        self._resume_from, self._latest = progress, _Tracker(progress)

    def _progress_of(self, state: Mapping[str, Any]) -> Progress | None:
        if not isinstance(state, Mapping) or state.get("format") != STATE_FORMAT or "progress" not in state:
            raise InputError("This is no state of a stream. Give what its state_dict() returned.")
        for key, value in self._settings.items():
            if (saved := state["settings"].get(key)) != value:
                raise InputError(f"The state is of a stream with {key}={saved}, but this one has {value}.")
        return cast(Progress | None, copy.deepcopy(state["progress"]))

    def _as_iterable_dataset(self, row_of: Callable[[Item], Item], columns: Sequence[str]) -> Any:
        """`columns` hold lists of integers. Ranks are split only if they were given."""
        features = datasets.Features({key: datasets.List(datasets.Value("int64")) for key in columns})
        return from_generator(_Rows(copy.copy(self), self._ranks or Rank(), row_of), features)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned DataLoader worker has no process group to ask for its rank.
        ranks = self._ranks or _process_group()
        return vars(self) | {"_ranks": ranks, "_kept": {}, "_latest": _Tracker(self._latest.read())}

    def _items(self, start: Progress | None, tracker: "_Tracker", rank: Rank) -> _Pass:
        sources, mixes = self._open(start, rank), list[Mix]()
        try:
            fixed = start or self._shares(sources) | {
                "sources": list(map(identity_of, sources)),
                "shard": [rank.number, rank.total],
            }

            def mix_at(state: MixState | None) -> Mix:
                order = {"in_step": fixed["in_step"], "epochs": self._settings["epochs"]}
                mixes.append(Mix(self._shuffles(sources, rank), fixed["shares"], state=state, **order))
                return mixes[-1]

            items, position = self._items_from(mix_at, start["position"] if start else None)
            tracker.live = lambda: fixed | {"position": position(), "outputs": _outputs(sources)}
            yield from items
        except GeneratorExit:
            for source in sources if may_block() else ():
                source.bad_rows.report()
        finally:
            tracker.saved, tracker.live = tracker.read(), None
            for mix in mixes:
                mix.close()
            release(sources)

    def _shuffles(self, sources: list[EncodedSource], rank: Rank) -> list[Shuffle]:
        seed, epochs = self._settings["seed"], self._settings["epochs"]
        return [Shuffle(each, self._unpack, seed, rank, epochs) for each in sources]

    def _open(self, start: Progress | None, rank: Rank) -> list[EncodedSource]:
        if start and start["shard"] != [rank.number, rank.total]:
            raise InputError(
                f"The state is of reader {start['shard'][0] + 1} of {start['shard'][1]}, but this is reader "
                f"{rank.number + 1} of {rank.total}.\nResume with the same ranks and workers. With "
                "workers, use torchdata's StatefulDataLoader and save the loader's state."
            )
        encoder, process = self._encoder(), os.getpid()
        names = [source.name for source in self._sources]
        saved = dict(zip(names, start["sources"] if start else (), strict=False))

        def open_one(source: Source) -> EncodedSource:
            mode, key = saved.get(source.name, {}).get("mode"), (process, source.name)
            opened = self._kept.get(key) or EncodedSource(source, encoder, mode=mode, warns_at_once=True)
            return opened if opened.is_identified else self._kept.setdefault(key, opened)

        sources = map_in_threads(open_one, self._sources)
        for source, (name, before) in zip(sources, saved.items(), strict=False):
            if identity_of(source)["data"] != before["data"]:
                change = f"The state is of other data than {name}: its rows, templates or tokenizer differ"
            elif start and not source.reader.gives(start.get("outputs", {}).get(name, {})):
                change = f"The filter or transform of {name} returns other rows than when the state was saved"
            else:
                continue
            release(sources)
            raise InputError(f"{change}.\nUndo the change, or start from the beginning.")
        return sources

    def _shares(self, sources: list[EncodedSource]) -> Progress:
        weights = self._settings["weights"]
        if len(sources) == 1 or any(weights):
            return {"shares": shares_of(weights, [None] * len(sources)), "in_step": len(sources) == 1}
        sizes = map_in_threads(_estimate_cost, sources)
        # With `in_step`, each example comes once an epoch, so shares are exact even if sizes aren't.
        in_step = self._settings["epochs"] is not None or all(sizes)
        return {"shares": shares_of(weights, sizes), "in_step": in_step}

    def _rank(self) -> Rank:
        number, total = self._ranks or _process_group() or _launcher() or Rank()
        worker = get_worker_info()
        return Rank(number + total * worker.id, total * worker.num_workers) if worker else Rank(number, total)


@dataclass
class _Tracker:
    """The stream holds this and not the iterator, so an iterator that is dropped stops loading."""

    saved: Progress | None = None
    live: Callable[[], Progress] | None = None

    def read(self) -> Progress | None:
        return self.live() if self.live else self.saved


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
    row_of: Callable[[Item], Item]

    def __call__(self) -> Iterator[Item]:
        _open_iterators.add(items := self.stream._items(None, _Tracker(), self.rank))
        yield from map(self.row_of, items)

    def __deepcopy__(self, _: object) -> "_Rows":
        """`datasets` copies its pipeline at each step."""
        return self


def identity_of(source: EncodedSource) -> dict[str, Any]:
    """Only a prepared source is hashed whole. Of a larger one the files' times are kept, for a warning."""
    reader = source.reader
    is_hashed = reader.mode == Mode.PREPARED
    return {
        "data": key_of(source.data_identity, is_hashed and reader.digest()),
        "times": None if is_hashed else key_of(reader.stamp),
        "mode": reader.mode.value,
    }


def _outputs(sources: list[EncodedSource]) -> dict[str, dict[str, str]]:
    noted = {source.name: list(source.reader.outputs.copy().items()) for source in sources}
    return {name: dict(outputs[:_CHECKED_SHARDS]) for name, outputs in noted.items() if outputs}


def _estimate_cost(source: EncodedSource) -> int | None:
    return None if source.reader.origin.size is None else survey(source, _SIZE_SAMPLE).cost


def release(sources: list[EncodedSource]) -> None:
    for source in sources:
        if source.is_identified:
            source.close()


def _given_rank(rank: int | None, world_size: int | None) -> Rank:
    given = Rank(whole_number("rank", rank, least=0), whole_number("world_size", world_size, least=1))
    if given.number >= given.total:
        raise InputError(f"rank is {rank}, but with that world_size it counts from 0 to {given.total - 1}.")
    return given


def _process_group() -> Rank | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return Rank(torch.distributed.get_rank(), torch.distributed.get_world_size())
    return None


def _launcher() -> Rank | None:
    """torchrun names the rank before there is a process group."""
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    named = rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)
    return Rank(int(rank), int(world_size)) if named else None
