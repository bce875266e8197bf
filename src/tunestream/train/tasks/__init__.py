"""One file a task: what its loss is, and what it can measure."""

from pathlib import Path

from tunestream.train.network import Network
from tunestream.train.tasks.classify import Classification
from tunestream.train.tasks.dpo import Preference
from tunestream.train.tasks.sft import Supervised
from tunestream.train.tasks.task import Task


def make_task(name: str, network: Network, folder: Path | None) -> Task:
    """`folder` is where a task may keep what it computes once a study."""
    if name == "dpo":
        return Preference(network, folder and folder / "reference.db")
    return Classification(network) if name == "classify" else Supervised(network)
