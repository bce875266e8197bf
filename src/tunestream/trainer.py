"""Pause and resume for a transformers `Trainer`, or one built on it such as TRL's `SFTTrainer`."""

import json
import math
import os
import shutil
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import IntervalStrategy, SaveStrategy

from tunestream.errors import InputError
from tunestream.store.result import Result
from tunestream.workers.trial import Trial

__all__ = ["save_best", "train"]

_BEST, _CALLBACKS = "tunestream-best/", "tunestream-callbacks.json"
_ONLY_FOR_RESUMING = ("optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state.pth", _BEST, _CALLBACKS)


def train(trial: Trial, trainer: Trainer) -> None:
    """In place of `trainer.train()`: train this segment of the trainer's run.

    The study's `steps` cut that run into equal parts, so trials compare at equal shares of the data
    whatever their batch size. It pauses through the trainer's own checkpoints.

    A callback that stops the training finishes the trial. With `load_best_model_at_end`, the trainer ends
    each segment with the model of its best evaluation so far.
    """
    _check(trainer)
    files: dict[str, bytes] = {}
    arguments, pacer = trainer.args, _Pacer(trial, trainer, files)
    with tempfile.TemporaryDirectory(prefix="tunestream-") as scratch, ExitStack() as undo:
        resume_from = str(_write(files, Path(scratch, "old"))) if files else None
        changes = {
            "output_dir": os.path.join(scratch, "new"),
            "save_strategy": SaveStrategy.NO,
            "save_only_model": False,
            "ignore_data_skip": False,
            "push_to_hub": False,
            "restore_callback_states_from_checkpoint": False,
            "eval_on_start": arguments.eval_on_start and not files,
        }
        if arguments.metric_for_best_model is None:  # Nothing acts on the trainer's own evaluations.
            changes["eval_strategy"] = IntervalStrategy.NO
        undo.callback(vars(arguments).update, {name: getattr(arguments, name) for name in changes})
        vars(arguments).update(changes)
        best = _BestModel(trainer, Path(scratch, "old", _BEST)) if arguments.load_best_model_at_end else None
        for callback in filter(None, (best, pacer)):
            trainer.add_callback(callback)
            undo.callback(trainer.remove_callback, callback)
        with suppress(_NothingToTrain):
            trainer.train(resume_from_checkpoint=resume_from)
        if best:
            files.update(best.load())
    if pacer.was_stopped:
        state = trainer.state
        trial._finish_early(
            f"Stopped early by a callback, at update {state.global_step} of {state.max_steps}."
        )


def save_best(result: Result, folder: str | os.PathLike[str]) -> None:
    """Write the best trial's model or adapter to `folder`, for `from_pretrained`."""
    files: dict[str, bytes] = {}
    result.restore(trainer=files)
    last = {name: content for name, content in files.items() if not name.startswith(_ONLY_FOR_RESUMING)}
    best = {name.removeprefix(_BEST): content for name, content in files.items() if name.startswith(_BEST)}
    _write(last | best, Path(folder))


def _check(trainer: Trainer) -> None:
    if not isinstance(trainer, Trainer):
        raise InputError(f"train() got a {type(trainer).__name__}. Call it as train(trial, trainer).")
    if trainer.state.global_step:
        raise InputError(
            "train() got a trainer that has trained before, so it would start from another trial's weights.\n"
            "Build the model and the trainer inside the objective."
        )


def _read(folder: Path) -> dict[str, bytes]:
    paths = filter(Path.is_file, folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _write(files: dict[str, bytes], folder: Path) -> Path:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


class _NothingToTrain(Exception):
    """A run with fewer updates than the study has steps leaves some segments empty."""


class _Pacer(TrainerCallback):
    """Pauses by ending the epoch, not the training. So the checkpoint is taken after any evaluation that is
    due, and a callback that stops the training is told apart from the pause.
    """

    def __init__(self, trial: Trial, trainer: Trainer, files: dict[str, bytes]) -> None:
        self._trial, self._steps, self._files = trial, trial.steps(trainer=files), files
        self._stateful = [cb for cb in trainer.callback_handler.callbacks if isinstance(cb, ExportableState)]
        self._step: int | None = None
        self._epoch_end = -1
        self.was_stopped = False

    def _advance(self, state: TrainerState) -> bool:
        """Move past the study's steps that the trainer has done. False when the segment has none left."""
        total = self._trial.total_steps
        while self._step is not None and state.global_step * total >= (self._step + 1) * state.max_steps:
            self._step = next(self._steps, None)
        return self._step is not None

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # The trainer's own way builds new callbacks, and moves them behind this one.
        for callback, saved in zip(
            self._stateful, json.loads(self._files.get(_CALLBACKS, "[]")), strict=False
        ):
            for name, value in saved.get("attributes", {}).items():
                setattr(callback, name, value)
        self._step = next(self._steps, None)
        if not self._advance(state):
            raise _NothingToTrain

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        control.should_save = False
        if not self._advance(state):
            control.should_epoch_stop = True

    def on_epoch_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._epoch_end = state.global_step
        control.should_save = self._step is None or control.should_training_stop
        if self._step is None and not control.should_training_stop and (state.epoch or 0) % 1:
            control.should_evaluate = False  # The epoch goes on in the next segment.

    def on_evaluate(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if control.should_training_stop and state.global_step == self._epoch_end:
            control.should_save = True

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        self._files.clear()
        self._files.update(_read(folder))
        self._files[_CALLBACKS] = json.dumps([callback.state() for callback in self._stateful]).encode()
        shutil.rmtree(folder)
        self.was_stopped = control.should_training_stop and state.global_step < state.max_steps
        control.should_training_stop |= self._step is None


class _BestModel(TrainerCallback):
    """For `load_best_model_at_end`: keeps the model of the best evaluation, in whichever segment that was."""

    def __init__(self, trainer: Trainer, folder: Path) -> None:
        self._trainer, self._folder = trainer, folder
        self._metric: float | None = None

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._metric = state.best_metric

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        """The trainer judges an evaluation after its callbacks have run, and no weight has changed since."""
        state = self._trainer.state
        if state.best_metric != self._metric and math.isfinite(state.best_metric or 0):
            self._metric, state.best_global_step = state.best_metric, state.global_step
            self._trainer.save_model(str(self._folder))

    def load(self) -> dict[str, bytes]:
        """Load the best model into the trainer, and return its files."""
        self.on_step_begin()
        if self._folder.exists():
            self._trainer.state.best_model_checkpoint = str(self._folder)
            self._trainer._load_best_model()
            self._trainer.state.best_model_checkpoint = None
        return {_BEST + name: content for name, content in _read(self._folder).items()}
