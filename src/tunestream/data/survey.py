"""A source's size in rows, examples and tokens, estimated from a sample of its blocks."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass

from tunestream.data.examples import Example
from tunestream.data.order import stratified_sample
from tunestream.data.tokenised import Loaded, TokenisedSource


@dataclass(frozen=True)
class Survey:
    name: str
    blocks: list[Loaded]
    whole: bool
    """Whether they are all its blocks, and so its counts are exact."""
    sized: bool
    """If not, the source's size is unknown, and the counts cover only the part that was read."""
    everywhere: bool
    """If not, the sample is of its start alone, since it can't seek."""
    scale: float

    def sampled(self, groups: Container[int] | None = None) -> list[Example]:
        """Its examples in file order: all, or those of `groups`."""
        return [
            block.encoded.example(index, self.name)
            for block in self.blocks
            for index, group in enumerate(block.encoded.groups.tolist())
            if groups is None or group in groups
        ]

    def groups(self) -> Counter[int]:
        return Counter(group for block in self.blocks for group in block.encoded.groups.tolist())

    @property
    def rows(self) -> int:
        return round(self.scale * sum(block.encoded.row_count for block in self.blocks))

    @property
    def examples(self) -> int:
        return round(self.scale * sum(len(block.encoded) for block in self.blocks))

    @property
    def tokens(self) -> int:
        return round(self.scale * sum(len(block.encoded.ids) for block in self.blocks))


def survey(source: TokenisedSource, whole_up_to: int, sample: int) -> Survey:
    """Read a source of up to `whole_up_to` blocks whole, and of any other about `sample` blocks."""
    available = source.shard_reader.available(max(whole_up_to, source.shard_reader.span) + 1)
    blocks = source.load_many(stratified_sample(available, sample if available > whole_up_to else available))
    source.count_bad_rows(blocks)
    if not any(len(block.encoded) for block in blocks):
        # A narrow filter may keep nothing of a sample, so double the sample until it has an example.
        if available <= whole_up_to:
            raise source.bad_rows.empty()
        return survey(source, 2 * max(whole_up_to, sample), 2 * sample)
    # Not `shard_reader.count`: whether that is known yet depends on what else has been read.
    everywhere = source.reader.block_count is not None or available <= max(
        whole_up_to, source.shard_reader.span
    )
    size, sampled = source.reader.size, sum(block.size for block in blocks)
    if available <= whole_up_to:
        return Survey(source.name, blocks, whole=True, sized=True, everywhere=True, scale=1.0)
    if size and sampled:
        return Survey(
            source.name,
            blocks,
            whole=False,
            sized=True,
            everywhere=everywhere,
            scale=max(1.0, size / sampled),
        )
    return Survey(
        source.name,
        blocks,
        whole=False,
        sized=everywhere,
        everywhere=everywhere,
        scale=available / len(blocks),
    )


def shares_of(weights: Sequence[float | None], tokens: Sequence[int | None]) -> list[float]:
    """By weight, where a missing one is 1. With none above zero, by size: a source of unknown size
    gets an equal share, and the others divide the rest."""
    if any(weights):
        amounts = [1.0 if weight is None else weight for weight in weights]
    else:
        known = [size for weight, size in zip(weights, tokens, strict=True) if weight is None and size]
        mean = sum(known) / len(known) if known else 1.0
        amounts = [0.0 if weight == 0 else size or mean for weight, size in zip(weights, tokens, strict=True)]
    return [amount / sum(amounts) for amount in amounts]
