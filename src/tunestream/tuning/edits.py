"""Whether an edited objective still gives the scores that its study has stored.

A hash can't tell a mended crash or a new log line from a new model, so stored trials are run again.
"""

import math
from collections.abc import Iterator
from statistics import fmean

from tunestream import wording
from tunestream.search.dimensions import Choice
from tunestream.search.history import TrialHistory, progress_key
from tunestream.search.space import Space
from tunestream.store.database import SegmentResult
from tunestream.store.folder import StudyFolder
from tunestream.store.trial_result import CURVE
from tunestream.tuning.settings import Settings
from tunestream.tuning.state import StudyState
from tunestream.tuning.warm_start import tell
from tunestream.workers.dispatch import Dispatcher
from tunestream.workers.messages import Job
from tunestream.workers.supervisor import outage_error

_NOISE = 5
"""A score that varies from run to run may lie so many times the range of three runs from their mean."""


def is_edited(folder: StudyFolder, settings: Settings) -> bool:
    """A study without a hash takes the objective that it is given."""
    if folder.facts.code is None and settings.code:
        folder.facts.code = settings.code
    return settings.code not in (None, folder.facts.code)


def check_edit(
    state: StudyState, space: Space, folder: StudyFolder, settings: Settings, dispatcher: Dispatcher
) -> None:
    """Refuses an objective that scores differently."""
    if trials := list(_sample(state, space)):
        numbers = wording.listed([str(trial.number) for trial in trials])
        which = f"trials {numbers} run" if trials[1:] else f"trial {numbers} runs"
        tell(f"The objective has changed, so {which} again, to show whether the stored scores hold.")
    for trial in trials:
        stored, seed = _last_score(state.latest[trial.number]), settings.seed % 2**32
        timeout = settings.timeout and settings.timeout * len(trial.curve)
        job = Job(
            trial.number, trial.params, seed, trial.step, settings.steps, timeout=timeout, is_check=True
        )
        scores = [_score(dispatcher, job)]
        while len(scores) < 3 and not _agrees(stored, scores) and len(set(scores)) == len(scores):
            scores.append(_score(dispatcher, job))
        if not _agrees(stored, scores):
            change = f"trial {trial.number} scored {stored:.8g}, and now scores {scores[0]:.8g}"
            raise folder.changed([f"The objective changed: {change}."])
    folder.facts.code = settings.code


def _sample(state: StudyState, space: Space) -> Iterator[TrialHistory]:
    """The runner-up, and a trial for each choice that it lacks, since an edit may concern one choice.

    An objective may write files under its trial's number, so the winner runs only if it is the only one.
    """
    sound = [state.trials[n] for n, done in state.latest.items() if not math.isnan(_last_score(done))]
    ranked = sorted([t for t in sound if t.number != state.leader] or sound, key=progress_key)
    covered: set[tuple[str, int]] = set()
    for trial in ranked[:1] + sorted(ranked[1:], key=lambda trial: (trial.step, trial.key)):
        choices = {
            (name, dimension.index(trial.params[name]))
            for name, dimension in space.dimensions.items()
            if name in trial.params and isinstance(dimension, Choice) and not dimension.ordered
        }
        if trial is ranked[0] or choices - covered:
            covered |= choices
            yield trial


def _last_score(segment: SegmentResult) -> float:
    """Not that of a kept pause. NaN if it broke down."""
    score = segment.records[CURVE][-1][1] if CURVE in segment.records else segment.value
    return math.nan if score is None else score


def _agrees(stored: float, scores: list[float]) -> bool:
    noise = _NOISE * (max(scores) - min(scores)) if len(scores) == 3 else 0
    return math.isclose(stored, fmean(scores), rel_tol=1e-6, abs_tol=noise)


def _score(dispatcher: Dispatcher, job: Job) -> float:
    if (outcome := dispatcher.run_alone(job)).state == "failed":
        raise outage_error(outcome)
    return math.nan if outcome.value is None else outcome.value
