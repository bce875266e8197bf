"""All that knows how an older release stored a study or a stream's state.

`facts.py` rewrites a study's facts once, as it is opened. What needs the data or the model is done by
subclasses of today's classes, which `context_class` chooses.
"""

from typing import TYPE_CHECKING

from tunestream.migrations.facts import EARLY_FORMAT_1, FORMAT_1, began_in, upgrade
from tunestream.store.database import Database

if TYPE_CHECKING:
    from tunestream.finetune.context import TrainingContext

__all__ = ["context_class", "upgrade"]


def context_class(database: Database) -> "type[TrainingContext]":
    """For a study of fine-tuning that has been upgraded."""
    from tunestream.finetune.context import TrainingContext
    from tunestream.migrations.context import EarlyFormat1Context, Format1Context

    classes = {None: TrainingContext, FORMAT_1: Format1Context, EARLY_FORMAT_1: EarlyFormat1Context}
    return classes[began_in(database)]
