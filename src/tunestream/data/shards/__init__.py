"""A source's records as shards: the units that are tokenised, cached and shuffled."""

from tunestream.data.shards.reader import Reader

__all__ = ["Reader"]
