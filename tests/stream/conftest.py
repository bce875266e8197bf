import pytest

from tunestream.data import order, shuffle
from tunestream.data.tokenising import SourceEncoder


@pytest.fixture
def tokenised_rows(monkeypatch):
    """Grows by the number of rows in each block that is really tokenised."""
    counts, encode = [], SourceEncoder.encode

    def counting(self, blocks):
        counts.extend(map(len, blocks))
        return encode(self, blocks)

    monkeypatch.setattr(SourceEncoder, "encode", counting)
    return counts


@pytest.fixture
def small_buffer(monkeypatch):
    """A few hundred rows then pass through every phase of the shuffle."""
    monkeypatch.setattr(order, "CHUNK_BLOCKS", 1)
    monkeypatch.setattr(shuffle, "BUFFERED_CHUNKS", 2)
    monkeypatch.setattr(shuffle, "WARMUP_EXAMPLES", 5)
