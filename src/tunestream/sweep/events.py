"""The scalars in a run's TensorBoard event files."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tunestream.sweep.series import Candidates, Report, Series

_FILES = "*tfevents*"


class Events:
    def __init__(self, folder: Path, metric: str, required: Sequence[str] = ()) -> None:
        self._folder, self._earlier = folder, set(folder.rglob(_FILES))
        self._loaders: dict[Path, Any] = {}
        self._latest: dict[str, float] = {}
        self.candidates = {name: Candidates(name) for name in (metric, *required)}
        self.seen: Counter[str] = Counter()

    def read(self) -> None:
        try:
            files = sorted(set(self._folder.rglob(_FILES)) - self._earlier)
        except FileNotFoundError:  # The command has just removed a folder, such as an old checkpoint.
            files = list(self._loaders)
        for file in files:
            folder = file.parent.name  # Keras and add_scalars() write one tag to several folders.
            for tag, value in self._scalars(file):
                self.seen[tag] += 1
                for name in self.candidates.keys() & {tag, f"{folder}/{tag}"}:
                    self._latest[name] = value
                    series = Series(f"{folder}/{tag}", (), f"{tag} in {file.parent}")
                    self.candidates[name].add(folder, series, Report(value, dict(self._latest)))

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
