"""The work that a worker repeats after a failure, to show whether anything still works."""

import os
from dataclasses import replace

from tunestream.search.history import TrialHistory
from tunestream.tuning.state import StudyState
from tunestream.workers.messages import Job


def check_for(state: StudyState, failed: Job, step: int, is_repeat: bool) -> Job | None:
    """The start of a trial that worked, as far as the `step` at which the job failed.

    The objective may write files under its trial's number, so the least valuable trial is taken. After a
    repeated failure it is one with the job's own choices, since a file that only they name may have gone.
    """
    trials = [state.trials[number] for number, done in state.latest.items() if done.value is not None]
    if not trials:
        return None
    start = failed.checkpoint.step if failed.checkpoint else 0
    stop = max(1, min(step if step > start else 1, max(trial.step for trial in trials)))

    def unfitness(trial: TrialHistory) -> tuple[float, ...]:
        is_running = trial.number in state.running
        value = trial.number == state.leader, is_running, not trial.key[0], -trial.key[1]
        if not is_repeat:
            return trial.step < stop, *value
        is_elsewhere = is_running and trial.number != failed.trial
        return is_elsewhere, _other_choices(state.trials[failed.trial], trial), trial.step < stop, *value

    trial = min(trials, key=unfitness)
    if (
        trial.number in (state.leader, failed.trial) and not failed.plain
    ):  # Its files must come out as they were.
        stop = trial.step
    return replace(
        failed,
        trial=trial.number,
        params=trial.params,
        stop=max(1, min(stop, trial.step)),
        checkpoint=None,
        folder=None,
        timeout=failed.timeout and failed.timeout * len(trial.curve),
        is_check=True,
    )


def _other_choices(failed: TrialHistory, trial: TrialHistory) -> int:
    names = (name for name, value in failed.params.items() if isinstance(value, str | os.PathLike))
    return sum(str(trial.params.get(name)) != str(failed.params[name]) for name in names)
