"""One file a task: what its loss is, and what it can measure."""

from pathlib import Path

from tunestream.tasks.classify import Classification
from tunestream.tasks.dpo import DirectPreference
from tunestream.tasks.sft import Supervised
from tunestream.tasks.task import Task
from tunestream.train.base_model import BaseModel


def make_task(name: str, network: BaseModel, folder: Path | None) -> Task:
    """`folder` is where a task may keep what it computes once a study."""
    if name == "dpo":
        return DirectPreference(network, folder and folder / "reference.db")
    return Classification(network) if name == "classify" else Supervised(network)
