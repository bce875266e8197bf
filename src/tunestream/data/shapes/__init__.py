"""Rows in the shapes that people store them in, read as chats, preferences, plain text or labelled text."""

from tunestream.data.shapes.advice import UnknownShape
from tunestream.data.shapes.columns import conversation_column, is_known_column, turn_column
from tunestream.data.shapes.items import Passage
from tunestream.data.shapes.shape import Shape, likely_kind

__all__ = [
    "Passage",
    "Shape",
    "UnknownShape",
    "conversation_column",
    "is_known_column",
    "likely_kind",
    "turn_column",
]
