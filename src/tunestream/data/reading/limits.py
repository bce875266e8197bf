"""The sizes that reading goes by. docs/data.md states them."""

SAMPLE_BYTES = 256 << 10
"""How much of a file's start decides its format and dialect."""
ENCODING_SAMPLE_BYTES = 8 << 20
"""And its encoding, on disk. An English file may have its first accent late."""
ROW_BYTES = 32 << 20
NESTING = 100
SHEET_CELLS = 20_000_000
"""From A1 to the furthest filled row and column. The empty cells in between take memory too."""
SHEET_BYTES = 1 << 30

ROW_TOO_LONG = f"the row is longer than the limit of {ROW_BYTES >> 20} MB"
ROW_TOO_DEEP = f"the row is nested deeper than the limit of {NESTING} levels"
