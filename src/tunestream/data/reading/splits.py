"""Which of a folder's files, or of a dataset's splits, a source means."""

import logging
import re
from collections.abc import Collection

from tunestream.errors import InputError, suggest

log = logging.getLogger("tunestream")


def choose_split(splits: Collection[str], name: str, wanted: str | None) -> str:
    if wanted is None and len(splits) == 1:
        return next(iter(splits))
    if (split := wanted or "train") not in splits:
        raise InputError(
            f'{name} has no split "{split}". {suggest(split, splits)} Name it with load: {{split: NAME}}'
        )
    return split


def files_of_split(paths: list[str], name: str, wanted: str | None) -> list[str]:
    """All of them, unless their names divide them into splits by the conventions of `datasets`."""
    if len(paths) < 2:
        return paths
    from datasets.data_files import NON_WORDS_CHARS, SPLIT_KEYWORDS

    splits = {}
    for split, words in SPLIT_KEYWORDS.items():
        pattern = re.compile(rf"(^|[{NON_WORDS_CHARS}/])({'|'.join(words)})[{NON_WORDS_CHARS}/]")
        if found := [path for path in paths if pattern.search(path)]:
            splits[str(split)] = found
    if wanted not in (None, "train"):
        return splits[choose_split(splits, name, wanted)]
    if not (train := set(splits.pop("train", ()))):
        return paths
    held_out = {path for found in splits.values() for path in found} - train
    if held_out and wanted is None:
        log.warning(
            "%s: reading the training files, and not %s. For another split, use load: {split: NAME}",
            name,
            ", ".join(sorted(held_out)[:3]) + ", ..." * (len(held_out) > 3),
        )
    return [path for path in paths if path not in held_out]
