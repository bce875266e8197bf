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

import torch.distributed
from torch.utils.data import IterableDataset, get_worker_info

from tunestream.config.source import Source, parse_sources
from tunestream.data.garbage_collection import may_block
from tunestream.data.mix import Mix
from tunestream.data.order import Shard
from tunestream.data.packing import Packer
from tunestream.data.shuffle import ShuffleBuffer
from tunestream.data.survey import shares_of, survey
from tunestream.data.tensors import Item, examples_as_items, packs_as_items, unpack_blocks
from tunestream.data.tokenised import TokenisedSource, map_in_threads
from tunestream.data.tokenising import Encoder
from tunestream.errors import InputError

logger = logging.getLogger("tunestream")

_STATE_FORMAT = 1
_SIZE_SAMPLE_BLOCKS = 32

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
    ranks = Shard(_whole_number("rank", rank, least=0), _whole_number("world_size", world_size, least=1))
    if ranks.index >= ranks.count:
        raise InputError(
            f"rank is {rank}, but with world_size={world_size} it counts from 0 to {ranks.count - 1}."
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
        self, sources: list[Source], tokenizer: Any, settings: _Settings, ranks: Shard | None
    ) -> None:
        self._sources, self._tokenizer, self._settings, self._ranks = sources, tokenizer, settings, ranks
        self._resume_from: Progress | None = None
        self._latest = _ProgressTracker(None)
        # Sources of unknown identity have no entry in the cache, so they stay open from pass to pass.
        self._kept: dict[tuple[int, str], TokenisedSource] = {}

    def __iter__(self) -> Iterator[Item]:
        start, self._resume_from = self._resume_from, None
        self._latest = _ProgressTracker(start)
        items = self._items(start, self._latest, self._shard())
        _open_iterators.add(items)
        return items

    def state_dict(self) -> dict[str, Any]:
        """The position of the latest iterator, as a little plain data."""
        settings = vars(self._settings) | {"weights": list(self._settings.weights)}
        return {"format": _STATE_FORMAT, "settings": settings, "progress": copy.deepcopy(self._latest.read())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter()` go on from `state`."""
        if not isinstance(state, Mapping) or state.get("format") != _STATE_FORMAT or "progress" not in state:
            raise InputError("This is no state of a stream. Give what its state_dict() returned.")
        for key, value in asdict(self._settings).items():
            if (saved := state["settings"][key]) != value:
                raise InputError(f"The state is of a stream with {key}={saved}, but this one has {value}.")
        if progress := copy.deepcopy(state["progress"]):
            sources = self._open(progress, self._shard())
            _release(sources)
            for source, (identity, _) in zip(sources, progress["sources"], strict=True):
                if source.identity != identity:
                    logger.warning(f"{source.name} or its functions changed since the state was saved.")
        self._resume_from, self._latest = progress, _ProgressTracker(progress)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned DataLoader worker has no process group to ask for its rank.
        ranks = self._ranks or _process_group()
        return vars(self) | {"_ranks": ranks, "_kept": {}, "_latest": _ProgressTracker(self._latest.read())}

    def _items(self, start: Progress | None, tracker: "_ProgressTracker", shard: Shard) -> _Items:
        settings, sources = self._settings, self._open(start, shard)
        mix = None
        try:
            fixed = start or self._shares(sources) | {
                "sources": [[source.identity, source.data_identity] for source in sources],
                "shard": [shard.index, shard.count],
            }
            position = start and start["position"]
            mix = Mix(
                [
                    ShuffleBuffer(source, unpack_blocks, settings.seed, shard, settings.epochs)
                    for source in sources
                ],
                fixed["shares"],
                in_step=fixed["in_step"],
                epochs=settings.epochs,
                state=position["mark"] if position and settings.pack else position or None,
            )
            last = Packer(mix, settings.max_length, position or None) if settings.pack else mix
            tracker.follow(lambda: fixed | {"position": last.state()})
            yield from packs_as_items(last) if isinstance(last, Packer) else examples_as_items(last)
        except GeneratorExit:
            for source in sources if may_block() else ():
                source.bad_rows.report()
        finally:
            tracker.freeze()
            if mix:
                mix.close()
            _release(sources)

    def _open(self, start: Progress | None, shard: Shard) -> list[TokenisedSource]:
        if start and start["shard"] != [shard.index, shard.count]:
            raise InputError(
                f"The state is of reader {start['shard'][0] + 1} of {start['shard'][1]}, but this is reader "
                f"{shard.index + 1} of {shard.count}.\nResume with the same ranks and workers. With "
                "workers, use torchdata's StatefulDataLoader and save the loader's state."
            )
        encoder = Encoder(self._tokenizer, max_length=self._settings.max_length)
        process = os.getpid()

        def open_one(source: Source) -> TokenisedSource:
            opened = self._kept.get((process, source.name)) or TokenisedSource(
                source, encoder, warns_at_once=True
            )
            if not opened.is_identified:
                self._kept[process, source.name] = opened
            return opened

        sources = map_in_threads(open_one, self._sources)
        for source, (_, data_identity) in zip(sources, start["sources"] if start else (), strict=False):
            if source.data_identity != data_identity:
                _release(sources)
                raise InputError(
                    f"The state is of other data than {source.name}: its rows, templates or tokenizer "
                    "differ.\nPut them back as they were, or start from the beginning."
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

    def _shard(self) -> Shard:
        ranks, worker = self._ranks or _process_group() or _launcher() or Shard(), get_worker_info()
        return (
            Shard(ranks.index + ranks.count * worker.id, ranks.count * worker.num_workers)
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


def _estimate_tokens(source: TokenisedSource) -> int | None:
    return (
        None
        if source.reader.size is None
        else survey(source, _SIZE_SAMPLE_BLOCKS, _SIZE_SAMPLE_BLOCKS).tokens
    )


def _release(sources: list[TokenisedSource]) -> None:
    for source in sources:
        if source.is_identified:
            source.close()


def _process_group() -> Shard | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return Shard(torch.distributed.get_rank(), torch.distributed.get_world_size())
    return None


def _launcher() -> Shard | None:
    """torchrun names the rank before there is a process group."""
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    named = rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)
    return Shard(int(rank), int(world_size)) if named else None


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
