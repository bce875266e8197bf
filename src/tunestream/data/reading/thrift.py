"""The little of Thrift's compact protocol that Parquet's page headers and footer need."""

from typing import Any

I32, I64, BINARY, LIST, STRUCT = 5, 6, 8, 9, 12


class Decoder:
    """Raises IndexError where the bytes run out, and ValueError where they make no sense."""

    def __init__(self, data: bytes) -> None:
        self.data, self.position = data, 0

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.data[self.position]
            self.position += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a number in its metadata has no end")

    def struct(self, until: int | None = None, depth: int = 0) -> dict[int, Any]:
        """The fields by their ids, up to and including field `until`."""
        fields: dict[int, Any] = {}
        field = 0
        while field != until and (byte := self._take(1)[0]):
            field = field + (byte >> 4) if byte >> 4 else self._value(I32, depth)
            fields[field] = byte & 15 == 1 if byte & 15 <= 2 else self._value(byte & 15, depth)
        return fields

    def _value(self, kind: int, depth: int) -> Any:
        if kind in (4, I32, I64):
            return (value := self.varint()) >> 1 ^ -(value & 1)
        if kind in (1, 2, 3, 7, BINARY):
            return self._take(self.varint() if kind == BINARY else 8 if kind == 7 else 1)
        if kind == STRUCT and depth < 16:
            return self.struct(depth=depth + 1)
        if kind == LIST and depth < 16:
            byte = self._take(1)[0]
            count = self.varint() if byte >> 4 == 15 else byte >> 4
            return [self._value(byte & 15, depth + 1) for _ in range(count)]
        raise ValueError("its metadata is garbled")

    def _take(self, count: int) -> bytes:
        self.position += count
        if self.position > len(self.data):
            raise IndexError("its metadata breaks off")
        return self.data[self.position - count : self.position]


def varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def struct(fields: dict[int, tuple[int, int | bytes]], after: int = 0) -> bytes:
    """Each field is its kind and either a number that isn't negative, or its encoded bytes."""
    parts = []
    for field, (kind, value) in fields.items():
        parts += [
            bytes([(field - after) << 4 | kind]),
            varint(value << 1) if isinstance(value, int) else value,
        ]
        after = field
    return b"".join(parts) + b"\0"


def sequence(kind: int, items: list[bytes]) -> bytes:
    header = bytes([len(items) << 4 | kind]) if len(items) < 15 else bytes([0xF0 | kind]) + varint(len(items))
    return header + b"".join(items)
