"""The base models that one process holds: all of a study's, as far as they fit."""

from typing import Any, Protocol


class Holder(Protocol):
    def unload(self) -> None: ...


class LoadedModels:
    def __init__(self, capacity: float) -> None:
        self.capacity = capacity
        """In bytes. One model is held whatever its size."""
        self._sizes: dict[Holder, int] = {}
        """The one that was used longest ago comes first."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process starts with none."""
        return LoadedModels, (self.capacity,)

    def hold(self, holder: Holder, size: int) -> None:
        """Before its model is loaded or used: unload others until it fits."""
        self.forget(holder)
        while self._sizes and sum(self._sizes.values()) + size > self.capacity:
            oldest = next(iter(self._sizes))
            self.forget(oldest)
            oldest.unload()
        self._sizes[holder] = size

    def forget(self, holder: Holder) -> None:
        self._sizes.pop(holder, None)

    def besides(self, holder: Holder) -> int:
        """The bytes of the other models, which would make way for it."""
        return sum(size for other, size in self._sizes.items() if other is not holder)
