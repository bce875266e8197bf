"""`tunestream sweep`: search the hyperparameters of an outside command."""

import logging
import os
import shlex
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from tunestream.config.sweep import Sweep
from tunestream.credentials import HIDDEN, hide_in
from tunestream.errors import InputError, import_extra
from tunestream.search.fidelity import Fidelity
from tunestream.search.ranking import Ranking
from tunestream.search.space import Space
from tunestream.store.folder import StudyFolder
from tunestream.sweep.command import CommandTemplate
from tunestream.sweep.direction import direction_of
from tunestream.sweep.files import CONFIGS, SCRIPTS, StoredFiles
from tunestream.sweep.series import UnclearMetricError
from tunestream.tuning.driver import drive
from tunestream.tuning.events import Watch
from tunestream.tuning.settings import Settings
from tunestream.wording import printable, short_path

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 1.0


class CommandSearch:
    def __init__(self, sweep: Sweep) -> None:
        if os.name != "posix":
            raise InputError("tunestream sweep needs Linux or macOS. On Windows, run it in WSL.")
        self._sweep, self._space = sweep, Space.parse(sweep.search)
        self._template, self._settings = _prepare(sweep, self._space)
        self.out = sweep.out or Path("runs", f"sweep-{self._template.name}")

    def run(self, folder: StudyFolder, watch: Watch) -> list[str]:
        """Returns the lines that hand the winner over."""
        from tunestream.sweep.objective import CommandObjective
        from tunestream.sweep.process import wait_for_all

        sweep, space, template, settings = self._sweep, self._space, self._template, self._settings
        assert folder.path
        trials = folder.path / "trials"
        wait_for_all(trials)
        direction = direction_of(sweep, folder.facts.identity.get("direction"))
        settings = replace(settings, ranking=replace(settings.ranking, direction=direction))
        segments = folder.database.segments()
        has_reported = any(segment.value is not None for segment in segments)
        _agree(folder, sweep, template)
        files = StoredFiles(folder, template.inputs(), sweep.cwd, has_reported)
        if folder.database.is_empty():  # The logs of a start that achieved nothing.
            shutil.rmtree(trials, ignore_errors=True)
        if template.config:
            logger.info("Each trial gets a copy of %s.", template.config.path)
        logger.info("Each trial's folder and log are in %s.", short_path(trials))
        observers = watch(sweep.metric)
        kept: tuple[str, ...] = SCRIPTS
        try:
            objective = CommandObjective(sweep, template, trials, files.digests, segments)
            with closing(objective):
                drive(objective, space, folder, settings, observers)
        except InputError as error:
            kept += CONFIGS  # The refusal may be of an edit.
            states = {segment.state for segment in folder.database.segments()}
            if isinstance(error, UnclearMetricError) and "finished" not in states:
                folder.database.clear("trials", "running", "segments", "checkpoints")
            raise
        finally:
            wait_for_all(trials)
            files.settle(template.inputs(), kept)
        return _hand_over(folder, template, space, settings)


def _prepare(sweep: Sweep, space: Space) -> tuple[CommandTemplate, Settings]:
    template = CommandTemplate(sweep, space)
    if template.resumes and sweep.steps is None:
        raise InputError("{trial.stop} counts in reports of the metric. Give those of a full run as --steps.")
    if sweep.budget.unit == "tokens":
        raise InputError('budget: a sweep cannot count tokens. Give full runs ("10x") or a time ("30m").')
    if sweep.tensorboard:
        import_extra("tensorboard", "tensorboard", "Reading event files")
        if (sweep.workers > 1 or sweep.ray) and "{trial." not in sweep.tensorboard:
            raise InputError(
                f"Trials that run at once would all write their events to {sweep.tensorboard}.\n"
                "Have the command write them to {trial.folder}, and give that as --tensorboard."
            )
    return template, Settings(
        steps=sweep.steps or 1,
        budget=sweep.budget,
        reserve_seconds=min(_REPORT_SECONDS, 0.1 * sweep.budget.amount),
        seed=sweep.seed,
        ranking=Ranking.of(sweep.direction or "minimize", sweep.require),
        workers=sweep.workers,
        gpus_per_trial=sweep.gpus_per_trial,
        timeout=sweep.timeout,
        ray=sweep.ray,
        files=[Path(file) for file in sweep.files],
        policy=sweep.policy,
        first=sweep.try_first,
        start_from=sweep.start_from,
        fidelity=Fidelity.of(sweep.steps or 1, resumable=template.resumes),
    )


def _agree(folder: StudyFolder, sweep: Sweep, template: CommandTemplate) -> None:
    if stored := folder.facts.identity:
        if "command" not in stored:
            raise InputError(f"{folder.path} holds a study made by tune(). Choose another folder with --out.")
        if stored["booleans"] is None:
            template.booleans = None
    identity = sweep.model_dump(include={"pattern", "tensorboard", "average"})
    identity |= hide_in({"command": sweep.command, "env": sweep.env})
    identity |= {"config": template.config and hide_in(template.config.leaves)}
    folder.agree(identity | {"metric": {"name": sweep.metric}, "booleans": template.booleans})


def _hand_over(folder: StudyFolder, template: CommandTemplate, space: Space, settings: Settings) -> list[str]:
    if not (folder.path and (best := folder.result().best)):
        return []
    # In a folder of its own, or the command would overwrite the winner, or resume it.
    home, fresh = (folder.path / name / str(best.trial) for name in ("trials", "repeats"))
    if template.config or template.uses_folder:
        fresh.mkdir(parents=True, exist_ok=True)
    own = {"folder": str(fresh), "number": best.trial, "seed": settings.seed, "start": 0}
    own |= {"stop": settings.steps, "total_steps": settings.steps}
    command = str(template.prepare(template.values(space.from_json(best.params), own), to_run=False))
    (folder.path / "repeat.sh").write_bytes(os.fsencode(f"cd {shlex.quote(os.getcwd())} && {command}\n"))
    lines = ["", f"The winner's folder: {printable(short_path(home))}"]
    if not template.uses_folder:
        lines += ["It holds no model unless the command saves to {trial.folder}."]
    if template.config and template.config.hidden:
        lines += [
            f"The configuration in {printable(short_path(fresh))} has {HIDDEN} for credentials. Fill them in."
        ]
    return [*lines, "To repeat the winner:", f"    {command}"]
