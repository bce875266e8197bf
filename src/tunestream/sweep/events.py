"""The scalars in a run's TensorBoard event files."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tunestream.sweep.series import Report

_FILES = "*tfevents*"


class Events:
    def __init__(self, folder: Path, metric: str, required: Sequence[str] = ()) -> None:
        self._folder, self._metric, self._names = folder, metric, required
        self._earlier = set(folder.rglob(_FILES))
        self._loaders: dict[Path, Any] = {}
        self.reports: list[Report] = []
        self.folders: set[str] = set()
        """Those in which the metric was found."""
        self.required: dict[str, float] = {}
        self.seen: Counter[str] = Counter()

    def files(self) -> list[Path]:
        """Those of this run."""
        try:
            return sorted(set(self._folder.rglob(_FILES)) - self._earlier)
        except FileNotFoundError:  # The command has just removed a folder, such as an old checkpoint.
            return list(self._loaders)

    def read(self) -> None:
        for file in self.files():
            for tag, value in self._scalars(file):
                # Keras and add_scalars() write one tag to several folders.
                for name in (tag, f"{file.parent.name}/{tag}"):
                    if name in self._names:
                        self.required[name] = value
                    if name == self._metric:
                        self.reports.append(Report(value, dict(self.required)))
                        self.folders.add(file.parent.name)
                self.seen[tag] += 1

    def _scalars(self, file: Path) -> Iterator[tuple[str, float]]:
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
        from tensorboard.util.tensor_util import make_ndarray

        if file not in self._loaders:
            self._loaders[file] = EventFileLoader(str(file))
        for event in self._loaders[file].Load():
            for value in event.summary.value:
                if value.HasField("tensor"):
                    array = make_ndarray(value.tensor)
                    if array.size == 1 and array.dtype.kind in "fiu":
                        yield value.tag, float(str(array.ravel()[0]))  # 0.3, not 0.30000001192.
