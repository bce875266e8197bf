"""A study of release 0.1.0 can't go on with rows that now give other tokens or masks."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from tunestream.data.encoded import Encoded
from tunestream.errors import InputError


def refuse_changed_rows(
    name: str, shards: Iterable[Encoded], prefixes: tuple[str, ...], folder: Path | None
) -> None:
    if noted := {kind for shard in shards for _, kind in shard.remarks if kind.startswith(prefixes)}:
        changes = [kind.partition(":")[2] for kind in noted]
        raise changed_since_release(f"{name} is now read in another way", changes, folder)


def changed_since_release(what: str, changes: Iterable[str], folder: Path | None) -> InputError:
    old = str(folder or "OLD")
    return InputError(
        f"This study began with release 0.1.0, and {what}:\n  "
        + "\n  ".join(sorted(changes))
        + "\nNew scores would not compare with its own. Its results and its model stay as they are.\n"
        f"To go on from what it found, add: {shlex.join(['--out', f'{old}-2', f'start_from={old}'])}"
    )
