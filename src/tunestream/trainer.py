"""Pause and resume for a transformers `Trainer`, or one built on it such as TRL's `SFTTrainer`."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_utils import IntervalStrategy, SaveStrategy

from tunestream.errors import InputError
from tunestream.store.result import Result
from tunestream.workers.trial import Trial

__all__ = ["save_best", "train"]

_ONLY_FOR_RESUMING = ("optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state.pth")


def train(trial: Trial, trainer: Trainer) -> None:
    """In place of `trainer.train()`: train this segment of the trainer's run.

    The study's `steps` cut that run into equal parts, so trials compare at equal shares of the data
    whatever their batch size. It pauses through the trainer's own checkpoints.
    """
    _check(trainer)
    files: dict[str, bytes] = {}
    pacer = _Pacer(trial, trial.steps(trainer=files), files)
    arguments = trainer.args
    with tempfile.TemporaryDirectory(prefix="tunestream-") as scratch:
        changes = {
            "output_dir": os.path.join(scratch, "new"),
            "save_strategy": SaveStrategy.NO,
            "eval_strategy": IntervalStrategy.NO,  # It draws random numbers, after the checkpoint is taken.
            "save_only_model": False,
            "load_best_model_at_end": False,
            "ignore_data_skip": False,
            "push_to_hub": False,
        }
        before = {name: getattr(arguments, name) for name in changes}
        resume_from = str(_write(files, Path(scratch, "old"))) if files else None
        vars(arguments).update(changes)
        trainer.add_callback(pacer)
        try:
            with suppress(_NothingToTrain):
                trainer.train(resume_from_checkpoint=resume_from)
        finally:
            trainer.remove_callback(pacer)
            vars(arguments).update(before)


def save_best(result: Result, folder: str | os.PathLike[str]) -> None:
    """Write the best trial's model or adapter to `folder`, for `from_pretrained`."""
    files: dict[str, bytes] = {}
    result.restore(trainer=files)
    _write({name: content for name, content in files.items() if name not in _ONLY_FOR_RESUMING}, Path(folder))


def _check(trainer: Trainer) -> None:
    if not isinstance(trainer, Trainer):
        raise InputError(f"train() got a {type(trainer).__name__}. Call it as train(trial, trainer).")
    if trainer.state.global_step:
        raise InputError(
            "train() got a trainer that has trained before, so it would start from another trial's weights.\n"
            "Build the model and the trainer inside the objective."
        )


def _write(files: dict[str, bytes], folder: Path) -> Path:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


class _NothingToTrain(Exception):
    """A run with fewer optimiser steps than the study has steps leaves some segments empty."""


class _Pacer(TrainerCallback):
    def __init__(self, trial: Trial, steps: Iterator[int], files: dict[str, bytes]) -> None:
        self._trial, self._steps, self._files = trial, steps, files
        self._step: int | None = None

    def _advance(self, state: TrainerState) -> bool:
        """Move past the study's steps that the trainer has done. False when the segment has none left."""
        total = self._trial.total_steps
        while self._step is not None and state.global_step * total >= (self._step + 1) * state.max_steps:
            self._step = next(self._steps, None)
        return self._step is not None

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._step = next(self._steps, None)
        if not self._advance(state):
            raise _NothingToTrain

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if not self._advance(state):
            control.should_save = control.should_training_stop = True

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        self._files.clear()
        for path in folder.rglob("*"):
            if path.is_file():
                self._files[path.relative_to(folder).as_posix()] = path.read_bytes()
        shutil.rmtree(folder)
