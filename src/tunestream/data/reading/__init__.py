"""Sources as blocks of rows: files in any format and place, Hub datasets and Python objects."""

from tunestream.data.reading.reader import open_reader

__all__ = ["open_reader"]
