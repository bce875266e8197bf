"""The study as the scheduler sees it, kept in step with study.db."""

import shutil
import tempfile
from collections import Counter

from tunestream.search.fidelity import Fidelity
from tunestream.search.history import Segment, TrialHistory, least_promising, mark_running, with_point
from tunestream.search.space import Space
from tunestream.store.checkpoint import Checkpoint
from tunestream.store.checkpoint_store import earlier_slot
from tunestream.store.database import SegmentResult
from tunestream.store.folder import StudyFolder
from tunestream.store.records import Conclusion
from tunestream.store.trial_result import CURVE, KEPT_STEP
from tunestream.tuning.settings import Settings


class StudyState:
    def __init__(self, folder: StudyFolder, space: Space, settings: Settings) -> None:
        self._folder, self._space, self._settings = folder, space, settings
        self._database, self.checkpoints = folder.database, folder.checkpoints
        self.fidelity = settings.fidelity or Fidelity.of(settings.steps, keeps_best=settings.keep == "best")
        self.trials = [
            TrialHistory(number, space.from_json(params))
            for number, params in enumerate(self._database.trials())
        ]
        self.default = None if space.default() is None else 0
        self.leader: int | None = None
        """The best finished trial, admitted or not."""
        self.spent: float = 0
        """In steps, each at its trial's cost."""
        self.latest: dict[int, SegmentResult] = {}
        self.running: dict[int, Segment] = {}
        self.saved_counters: dict[int, dict[str, float]] = {}
        """What running segments had counted at their last save."""
        for segment in (segments := self._database.segments()):
            mark_running(self.trials, Segment(segment.trial, {}, segment.start, segment.stop))
            self._apply(segment)
        for number, start, stop, counters in self._database.running():
            self._mark_running(Segment(number, self.trials[number].params, start, stop))
            self.saved_counters[number] = counters
        for trial in self.trials:
            trial.resumable = not trial.curve or bool(self.checkpoints.get(trial.number))
        self._held: int | None = None
        """Where trials restart, the one that can still go on."""
        if not self.fidelity.resumable:
            for trial in self.trials:
                trial.resumable = not trial.curve
            # An interrupted study decides as an unbroken one would, and doesn't charge what it repeats.
            if segments and not self.running and not folder.facts.ended:
                self._hold(segments[-1].trial)
        self._limit = settings.checkpoint_limit or folder.facts.checkpoint_limit or self._half_the_disk()
        if not settings.checkpoint_limit:
            folder.facts.checkpoint_limit = self._limit
        self._largest = folder.facts.largest_checkpoint
        self._concluded = True

    def _half_the_disk(self) -> int:
        return max(2**30, shutil.disk_usage(self._folder.path or tempfile.gettempdir()).free // 2)

    @property
    def best(self) -> int | None:
        admitted = self.leader is not None and self._settings.ranking.admits(self.latest[self.leader].records)
        return self.leader if admitted else None

    @property
    def promised(self) -> float:
        """What the running segments cost."""
        return sum((s.stop - s.start) * self.cost(s.trial) for s in self.running.values())

    def cost(self, number: int) -> float:
        return self.fidelity.cost(self.trials[number].params)

    def _mark_running(self, segment: Segment) -> None:
        self.running[segment.trial] = segment
        mark_running(self.trials, segment)

    def _hold(self, number: int | None) -> None:
        if self._held is not None and self._held != number:
            self.trials[self._held].resumable = False
        self._held = number

    def expect_a_decision(self, workers: int) -> None:
        """A worker holds its last trial until its next job. It surely gets that job if no other is idle."""
        if self._held is not None:
            self.trials[self._held].resumable = workers - len(self.running) == 1

    def _apply(self, segment: SegmentResult) -> None:
        trial = self.trials[segment.trial]
        trial.state, trial.running_to, trial.resumable = segment.state, None, True
        trial.stopped = segment.state == "finished" and segment.cause is not None
        self.latest[segment.trial] = segment
        self.spent += segment.cost * self.cost(segment.trial)
        if segment.value is not None:
            ranking, paused = self._settings.ranking, segment.state == "paused"
            is_breach, loss = ranking.sort_key(segment.value, segment.records, paused=paused)
            for step, passed in () if self.fidelity.resumable else segment.records.get(CURVE, ()):
                if step in self.fidelity.rungs:  # It needn't pause to be seen on a rung.
                    trial.curve = with_point(trial.curve, step, ranking.loss(passed))
            trial.curve = with_point(trial.curve, segment.stop, loss)
            earlier = frozenset(step for step in trial.breaches if step < segment.stop)
            trial.breaches = earlier | {segment.stop} if is_breach else earlier
            trial.constraints = ranking.constraints(segment.records, paused=paused)
            if others := ranking.other_losses(segment.records):
                trial.others[segment.stop] = others
            if segment.state == "finished":
                rivals = [trial] if self.leader is None else [self.trials[self.leader], trial]
                self.leader = min(rivals, key=lambda own: (own.key, own.others.get(own.step, ()))).number

    def start(self, segment: Segment) -> None:
        self._mark_running(segment)
        self._hold(None)
        with self.checkpoints.transaction():
            if not self.fidelity.resumable and not segment.start:
                self.checkpoints.drop(segment.trial)
            self._database.start(
                segment.trial, self._space.to_json(segment.params), segment.start, segment.stop
            )
            if self._concluded:
                self._concluded = False
                self._folder.facts.conclusion, self._folder.facts.ended = Conclusion(), False

    def save(self, number: int, checkpoint: Checkpoint, counters: dict[str, float]) -> None:
        """A checkpoint from inside a segment, or one made anew for a finished trial."""
        self.saved_counters[number] = counters
        with self.checkpoints.transaction():
            self.checkpoints.put(number, checkpoint)
            self._database.count(number, counters)
            self._folder.facts.seconds = self._folder.seconds

    def end(self, segment: SegmentResult, checkpoint: Checkpoint | None) -> None:
        """The segment counts from the moment that this commits."""
        former = self.leader
        del self.running[segment.trial]
        self.saved_counters.pop(segment.trial, None)
        self._apply(segment)
        if not self.fidelity.resumable:
            self._hold(segment.trial)
        with self.checkpoints.transaction():
            self._database.end(segment)
            self._folder.facts.seconds = segment.ended
            if former != self.leader:
                self._folder.facts.best = self.best
                if former is not None and not self._needs_checkpoint(former):
                    self.checkpoints.drop(former)
            if segment.records.get(KEPT_STEP, segment.stop) == segment.stop:
                self.checkpoints.drop_one(earlier_slot(segment.trial))
            if checkpoint and self._needs_checkpoint(segment.trial):
                self.checkpoints.put(segment.trial, checkpoint)
                if checkpoint.size > self._largest:
                    self._largest = checkpoint.size
                    self._folder.facts.largest_checkpoint = checkpoint.size
            else:
                self.checkpoints.drop(segment.trial)
                if checkpoint:
                    self.checkpoints.discard(checkpoint)
            self.keep_to_the_limit()

    def _needs_checkpoint(self, number: int) -> bool:
        trial = self.trials[number]
        may_go_on = trial.state == "finished" and not trial.stopped and trial.step < self.fidelity.max_steps
        may_be_on_the_front = trial.state == "finished" and bool(trial.others)
        return (
            may_go_on
            or may_be_on_the_front
            or trial.state == "paused"
            or number in (self.leader, self.default)
        )

    def finished_before(self, segment: Segment) -> SegmentResult | None:
        """The last outcome of the finished trial that a segment goes on from, if it does."""
        earlier = self.latest.get(segment.trial if segment.trial in self.latest or not segment.start else 0)
        return earlier if earlier and earlier.state == "finished" else None

    def paused_candidates(self) -> list[int]:
        """The paused trials that could be handed over as they are, the least promising first."""
        return [
            number
            for number in least_promising(self.trials)
            if self.checkpoints.get(number) and self._settings.ranking.admits(self.latest[number].records)
            # In fine-tuning, a short first segment may hold no whole batch.
            if not self._folder.plain or self.latest[number].records.get("tokens")
        ]

    def keep_to_the_limit(self) -> None:
        """Only between segments: saves inside one follow the clock, and must not change the study."""
        # A running trial may hold a save from inside its segment while it writes the next.
        room = self._limit - 2 * self._largest * max(self._settings.workers, len(self.running) + 1)
        if self.checkpoints.size <= room:
            return
        spared = {self.default, self.leader, *self.running}
        finished = [t.number for t in self.trials if t.state == "finished" and t.number not in spared]
        finished.sort(key=lambda number: self.trials[number].key, reverse=True)
        paused = [n for n in least_promising(self.trials) if self.checkpoints.get(n) and n != self.default]
        for number in [*finished, *paused[:-1]]:  # The last is the likely winner.
            if self.checkpoints.size <= room:
                break
            self.checkpoints.drop(number)
            self.trials[number].resumable = False

    def is_over_the_limit(self) -> bool:
        return bool(self.checkpoints.size > self._limit)

    def states(self) -> Counter[str]:
        return Counter(trial.state for trial in self.trials)

    def forget_everything(self) -> None:
        """For a study that achieved nothing: once its objective is mended, the same command starts afresh."""
        with self.checkpoints.transaction():
            for trial in self.trials:
                self.checkpoints.drop(trial.number)
            self._database.clear("trials", "running", "segments")
