"""TensorBoard: a run for each trial, and one for the verdict, in the study's folder."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tunestream.report.trackers.tracker import Entry, Tracker, final_scores
from tunestream.store.result import Result
from tunestream.tuning.events import Progress


class TensorBoard(Tracker):
    def start(self) -> None:
        self.folder = self.out / "tensorboard" if self.out else Path("runs", "tensorboard").absolute()
        self.folder.mkdir(parents=True, exist_ok=True)
        # Studies with no folder of their own share this one, and must not draw into each other's curves.
        self.folder /= "" if self.out else time.strftime("%Y%m%d-%H%M%S")

    def log_segment(self, entry: Entry, progress: Progress) -> None:
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        run = self.folder / f"trial-{entry.segment.trial}"
        summaries = [(step, _scalars(values)) for step, values in entry.points]
        if not run.exists():
            plain = {k: v if isinstance(v, int | float | str) else str(v) for k, v in entry.params.items()}
            summaries.insert(0, (entry.segment.stop, hparams_pb(plain, trial_id=run.name)))
        _append(run, summaries)

    def log_result(self, result: Result) -> None:
        self.start()
        _append(self.folder / "verdict", [(result.steps_spent, _scalars(final_scores(result)))])


def _scalars(values: dict[str, float]) -> Any:
    from tensorboard.compat.proto.summary_pb2 import Summary

    return Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])


def _append(run: Path, summaries: Iterable[tuple[int, Any]]) -> None:
    """TensorBoard's own writer keeps a file and a thread for each run, and there may be thousands."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    run.mkdir(parents=True, exist_ok=True)
    with (run / "events.out.tfevents.0.tunestream").open("ab") as file:
        events = [] if file.tell() else [Event(wall_time=time.time(), file_version="brain.Event:2")]
        events += [Event(wall_time=time.time(), step=step, summary=summary) for step, summary in summaries]
        for event in events:
            RecordWriter(file).write(event.SerializeToString())
