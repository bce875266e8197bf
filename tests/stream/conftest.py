import pytest

from tunestream.data.shards import windows
from tunestream.text.tokenising import SourceEncoder


@pytest.fixture
def tokenised_rows(monkeypatch):
    """Grows by the number of rows in each shard that is really tokenised."""
    counts, encode = [], SourceEncoder.encode

    def counting(self, rows, *more):
        counts.append(len(rows))
        return encode(self, rows, *more)

    monkeypatch.setattr(SourceEncoder, "encode", counting)
    return counts


@pytest.fixture
def small_shards(monkeypatch):
    """A few hundred rows then make many shards."""
    monkeypatch.setattr(windows, "SHARD_ROWS", 20)
