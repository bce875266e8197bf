"""A study that passes for one of commit 26e0ddd, for cases that no fixture has."""

from contextlib import contextmanager

import pytest

from tunestream.finetune.context import TrainingContext
from tunestream.migrations.corpus import exact_group_of
from tunestream.store.folder import StudyFolder


@contextmanager
def as_early_format_1(out):
    """The study must be made inside it, in the folder `out`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainingContext, "group_of", staticmethod(exact_group_of))
        yield patch
    with StudyFolder(out, plain=True) as folder:
        folder.database.execute("PRAGMA user_version = 1")
