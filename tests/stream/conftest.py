import pytest

from tunestream.data import order, roster, shuffle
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
def small_decks(monkeypatch):
    """A few hundred rows then pass through every phase of the shuffle."""
    monkeypatch.setattr(order, "DECK_BLOCKS", 1)
    monkeypatch.setattr(shuffle, "SPREAD", 2)
    monkeypatch.setattr(shuffle, "OPENING", 5)


@pytest.fixture
def small_surveys(monkeypatch):
    """A few thousand rows then count as too many to read whole."""
    for limits in ("_TRAINING_SURVEY", "_GIVEN_SURVEY", "_LABEL_SURVEY"):
        monkeypatch.setattr(roster, limits, (24, 24))
