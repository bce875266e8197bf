"""Where the brackets and commas of a JSON text are, found without parsing its values.

A streaming parser would do, but for three things: ijson respells numbers, knows no line numbers,
and must build every row even when the tokens are already cached.
"""

import numpy as np
from numpy.typing import NDArray

_STEP = np.zeros(256, np.int8)
_STEP[list(b"[{")], _STEP[list(b"]}")] = 1, -1
_IS_MARK = bytes(byte in b'[]{},"' for byte in range(256))


class Scanner:
    """Takes a text chunk by chunk."""

    def __init__(self) -> None:
        self.depth, self.in_string, self._escaped = 0, False, False

    def scan(self, chunk: bytes) -> tuple[NDArray[np.intp], NDArray[np.uint8], NDArray[np.int64]]:
        """The brackets and commas outside strings: their offsets, their bytes, and the depth after each."""
        if self._escaped and chunk:
            chunk, self._escaped = b"_" + chunk[1:], False
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"__").replace(b'\\"', b"__")
            self._escaped = chunk.endswith(b"\\")
        offsets = np.flatnonzero(np.frombuffer(chunk.translate(_IS_MARK), np.bool_))
        marks = np.frombuffer(chunk, np.uint8)[offsets]
        quotes = marks == ord('"')
        outside = ~quotes & (np.logical_xor.accumulate(quotes) == self.in_string)
        offsets, marks = offsets[outside], marks[outside]
        depths = self.depth + np.cumsum(_STEP[marks], dtype=np.int64)
        self.in_string ^= bool(np.count_nonzero(quotes) % 2)
        self.depth = int(depths[-1]) if len(depths) else self.depth
        return offsets, marks, depths
