"""The work that a worker repeats after a failure, to show whether anything still works."""

from dataclasses import replace

from tunestream.tuning.state import StudyState
from tunestream.workers.messages import Job


def check_for(state: StudyState, failed: Job, step: int) -> Job | None:
    """The start of a trial that worked, as far as the `step` at which the job failed.

    The objective may write files under its trial's number, so the least valuable trial is taken.
    """
    trials = [state.trials[number] for number, done in state.latest.items() if done.value is not None]
    if not trials:
        return None
    start = failed.checkpoint.step if failed.checkpoint else 0
    stop = max(1, min(step if step > start else 1, max(trial.step for trial in trials)))
    trial = min(
        (trial for trial in trials if trial.step >= stop),
        key=lambda t: (t.number == state.leader, t.number in state.running, -t.curve[-1][1]),
    )
    if trial.number == state.leader and not failed.plain:  # Its files must come out as they were.
        stop = trial.step
    return replace(
        failed,
        trial=trial.number,
        params=trial.params,
        stop=stop,
        checkpoint=None,
        folder=None,
        timeout=failed.timeout and failed.timeout * len(trial.curve),
        is_check=True,
    )
