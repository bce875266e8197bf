"""One source's examples, shuffled in bounded memory, from a position of four integers.

Round r of an epoch loads deck r: a few blocks from all over the source, with their examples shuffled.
Each deck is dealt out over `SPREAD` rounds, and a round's hand is what it gets from all the decks,
shuffled again. What a deck gives to a round is plain arithmetic, so there is no buffer to store or lose.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tunestream.data.encoded import Encoded
from tunestream.data.order import Shard, deck_blocks
from tunestream.data.prefetch import Prefetcher
from tunestream.data.tokenised import Loaded, TokenisedSource

Draw = tuple[Any, ...]
"""An example on its way: its length in tokens, then whatever the consumer needs to build it."""
Unpack = Callable[[str, list[Encoded]], list[Draw]]

SPREAD = 20
OPENING = 48
"""An epoch's first `SPREAD` rounds each deal this many examples of their own deck alone. So the first
example waits for one deck, and yet the first thousand come from 160 places in the source."""
THOROUGH_OPENING = 8
"""About one from each block. A short run may lie wholly in the opening, and on a sorted file batch after
batch from the same eight places kept a classifier from learning anything."""
_MOST_DECKS_AHEAD = 3
_CHEAP_DECKS, _SLOW_SECONDS = 4, 0.05
_FEWEST_BLOCKS_A_SHARD = 4


class Position(NamedTuple):
    epoch: int = 0
    round: int = 0
    taken: int = 0
    """From this round's hand."""
    turn: int = 0
    """Where shards take turns, whose turn it was at the start of the hand."""


class _Deck(NamedTuple):
    blocks: list[Loaded]
    draws: list[Draw]


class Shuffle:
    def __init__(
        self,
        source: TokenisedSource,
        unpack: Unpack,
        seed: int,
        shard: Shard,
        epochs: int | None,
        opening: int | None = None,
    ) -> None:
        self.source, self._opening = source, opening or OPENING
        self.taken = 0
        """The consumer adds one when it has used what `peek` gave."""
        self._unpack, self._seed, self._epochs = unpack, seed % 2**64, epochs
        # Shards split the blocks, before the costly step. Of a few blocks some would get none,
        # so there each loads them all, and they take turns at the examples.
        few = _FEWEST_BLOCKS_A_SHARD * shard.count
        take_turns = shard.count > 1 and source.tape.reach(few) < few
        self._blocks_shard, self._turns_shard = (Shard(), shard) if take_turns else (shard, Shard())
        self._epoch = self._round = self._turn = 0
        self._decks: dict[int, list[Draw]] = {}
        self._hand: list[Draw] | None = None
        self._dealt, self._last_round = 0, False
        self._rounds_dealt = self._fruitless_epochs = 0
        self._cheap_decks, self._tokenised = 0, source.blocks_tokenised
        self.loader: Prefetcher[tuple[int, int], _Deck | None] = Prefetcher(self._load_deck)

    def position(self) -> Position:
        return Position(self._epoch, self._round, self.taken, self._turn)

    def start(self, position: Position) -> None:
        """Begin loading, and return at once."""
        self._epoch, self._round, self.taken, self._turn = position
        self._decks, self._hand = {}, None
        self.loader.forget(lambda _: True)
        # What came before this position is unknown, so its epoch can't count as fruitless.
        self._fruitless_epochs = -1 if self._round else 0
        if self._epoch != self._epochs:
            self.loader.ask((self._epoch, deck) for deck in _live_decks(self._round))

    def peek(self, before_epoch: float) -> Draw | None:
        """The next example, or None if it would be of epoch `before_epoch`."""
        while True:
            if self._hand is None:
                if self._epoch >= before_epoch:
                    return None
                self._hand = self._deal()
            if self.taken < len(self._hand):
                return self._hand[self.taken]
            self._end_round()

    def _deal(self) -> list[Draw]:
        live = _live_decks(self._round)
        self._last_round = False
        for number in live:
            if number not in self._decks:
                self._take_deck(number)
        self._decks = {number: self._decks[number] for number in live}
        self._load_ahead()
        hand: list[Draw] = []
        for number, draws in self._decks.items():
            start = _dealt_before(self._round, number, len(draws), self._opening)
            stop = (
                None
                if self._last_round
                else _dealt_before(self._round + 1, number, len(draws), self._opening)
            )
            hand += draws[start:stop]
        self._dealt = len(hand)
        if hand:
            self._fruitless_epochs = -1
        turns = self._turns_shard
        order = self._permutation(len(hand), self._epoch, self._round, 0)
        return [hand[index] for index in order[(turns.index - self._turn) % turns.count :: turns.count]]

    def _take_deck(self, number: int) -> None:
        waited = self.loader.waited
        deck = self.loader.take((self._epoch, number))
        tokenised, self._tokenised = self._tokenised, self.source.blocks_tokenised
        if tokenised != self._tokenised or self.loader.waited - waited > _SLOW_SECONDS:
            self._cheap_decks = 0
        self._cheap_decks += 1
        if deck is None:
            self._last_round = True
        else:
            self.source.account(deck.blocks)
        self._decks[number] = deck.draws if deck else []

    def _load_ahead(self) -> None:
        # A short trial should leave little unused, so the lead grows only with what has been used.
        self._rounds_dealt += 1
        lead = min(_MOST_DECKS_AHEAD, 1 + self._rounds_dealt // 8)
        # Handing the GIL to and fro costs several times what a cached deck does, so those get no thread.
        if self._cheap_decks > _CHEAP_DECKS and self.source.reader.block_count and not self.source.is_remote:
            lead = 0
        if not self._last_round:
            self.loader.ask((self._epoch, self._round + 1 + ahead) for ahead in range(lead))
            return
        self.loader.forget(lambda key: key[0] == self._epoch)
        if self._epoch + 1 != self._epochs:
            self.loader.ask((self._epoch + 1, ahead) for ahead in range(lead))

    def _end_round(self) -> None:
        self._turn = (self._turn + self._dealt) % self._turns_shard.count
        self._round, self.taken, self._hand = self._round + 1, 0, None
        if self._last_round:
            self._epoch, self._round, self._decks = self._epoch + 1, 0, {}
            self._fruitless_epochs += 1
            # Shards swap blocks each epoch, so by now this one has seen them all.
            if self._fruitless_epochs >= self._blocks_shard.count:
                raise self.source.bad_rows.empty()

    def _load_deck(self, key: tuple[int, int]) -> _Deck | None:
        epoch, number = key
        numbers = deck_blocks(self.source.tape, self._seed, epoch, number, self._blocks_shard)
        if not numbers:
            return None
        blocks = self.source.load(numbers)
        draws = self._unpack(self.source.name, [block.encoded for block in blocks])
        return _Deck(blocks, [draws[index] for index in self._permutation(len(draws), epoch, number, 1)])

    def _permutation(self, length: int, *purpose: int) -> list[int]:
        # NumPy promises the same raw bits in every version, and makes no such promise of its shuffle.
        bits = np.random.PCG64([self._seed, self._blocks_shard.index, *purpose]).random_raw(length)
        order: list[int] = np.argsort(bits).tolist()
        return order


def _live_decks(round_: int) -> range:
    return range(0 if round_ < 2 * SPREAD else round_ - SPREAD + 1, round_ + 1)


def _dealt_before(round_: int, deck: int, size: int, opening: int) -> int:
    if round_ <= deck:
        return 0
    opening = min(size, opening) if deck < SPREAD else 0
    rounds = min(SPREAD, max(0, round_ - max(deck, SPREAD)))
    return opening + (size - opening) * rounds // SPREAD
