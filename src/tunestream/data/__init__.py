"""Rows of any kind: sources, shards, the cache, shuffling, mixing and the holdout."""
