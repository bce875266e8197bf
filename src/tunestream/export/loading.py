"""The lines of Python that load a study's model, which its task knows."""

from tunestream.store.records import Description
from tunestream.tasks import task_named


def is_adapter(described: Description) -> bool:
    return task_named(described.task).saves_adapter(described)


def loading_code(
    described: Description, folder: str, *, merged: bool = False, base: str | None = None
) -> str:
    return task_named(described.task).loading_code(described, folder, merged=merged, base=base)
