"""Rows in the shapes that people store them in, read as chats, preferences, plain text or labelled text."""

from tunestream.text.shapes.advice import UnknownShape
from tunestream.text.shapes.shape import Shape, likely_kind

__all__ = ["Shape", "UnknownShape", "likely_kind"]
