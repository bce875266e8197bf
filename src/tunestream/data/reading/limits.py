"""The sizes that reading goes by. docs/files.md states them."""

BLOCK_BYTES = 16 << 10
BLOCK_ROWS = 64
"""A block ends at about whichever it reaches first. Opening one costs a shuffle all its rows."""
SAMPLE_BYTES = 256 << 10
"""How much of a file's start decides its encoding, format and dialect."""
ROW_BYTES = 32 << 20
NESTING = 100
SHEET_CELLS = 20_000_000
"""From A1 to the furthest filled row and column. The empty cells in between take memory too."""
SHEET_BYTES = 1 << 30
HELD_BYTES = 64 << 20
"""Data that can't seek is held in memory up to this size, so that it shuffles like any other."""
HELD_DOWNLOAD_BYTES = 8 << 20
"""The same for a download, which costs far more a byte."""
DEAR_DOWNLOAD_BYTES = 128 << 20
"""Remote Parquet costs a row group for each block, so beyond this size it is read in order."""

ROW_TOO_LONG = f"the row is longer than the limit of {ROW_BYTES >> 20} MB"
ROW_TOO_DEEP = f"the row is nested deeper than the limit of {NESTING} levels"
