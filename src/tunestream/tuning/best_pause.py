"""`tune(keep="best")`: a trial counts with its best pause, whose checkpoint is stored beside its latest."""

from dataclasses import replace

from tunestream.search.history import Segment
from tunestream.search.ranking import Ranking
from tunestream.store.checkpoint_store import earlier_slot
from tunestream.store.database import SegmentResult
from tunestream.store.trial_result import CURVE, DIVERGED_LATE, KEPT_STEP
from tunestream.tuning.state import StudyState


def set_aside(state: StudyState, segment: Segment) -> None:
    """Before a trial goes on from the pause that is its best so far."""
    checkpoints, slot = state.checkpoints, earlier_slot(segment.trial)
    if (latest := checkpoints.get(segment.trial)) and not checkpoints.get(slot) and latest.is_sound():
        with checkpoints.transaction():
            checkpoints.put(slot, latest.in_memory())


def with_its_best(state: StudyState, result: SegmentResult, ranking: Ranking) -> SegmentResult:
    """The segment's own value goes into the trial's curve. A trial that breaks down is finished."""
    before = state.latest.get(result.trial) if result.start else None
    records = result.records | {CURVE: [(result.stop, result.value)], KEPT_STEP: result.stop}
    if before is None or before.value is None:
        return replace(result, records=records)
    lost = state.checkpoints.get(result.trial) and not state.checkpoints.get(earlier_slot(result.trial))
    # A pause that lacks a required value can never win, so it counts as a breach here.
    kept = ranking.sort_key(before.value, before.records)
    if lost or (result.value is not None and ranking.sort_key(result.value, records) < kept):
        return replace(result, records=records)
    if result.value is None:
        result = replace(result, state="finished", cause=result.cause or DIVERGED_LATE)
        records = {name: value for name, value in records.items() if name not in ranking.required(records)}
    records |= ranking.required(before.records)
    records[KEPT_STEP] = before.records.get(KEPT_STEP, before.stop)
    return replace(result, value=before.value, records=records)
