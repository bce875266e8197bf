"""`tunestream cache`: list or clear the token cache."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated

import typer
from rich.filesize import decimal

from tunestream.errors import TunestreamError


class Action(StrEnum):
    LIST = "list"
    CLEAR = "clear"


def cache(action: Annotated[Action, typer.Argument(help="What to do with it.")] = Action.LIST) -> None:
    """List or clear the token cache. TUNESTREAM_CACHE names its folder, TUNESTREAM_CACHE_LIMIT its size."""
    from tunestream.data.cache.folder import cache_root, list_entries, size_limit

    root = cache_root()
    entries = list_entries(root)
    size = sum(entry.size for entry in entries)
    total = f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}, {decimal(size)}"
    if action is Action.CLEAR:
        for entry in entries:
            entry.remove()
        if stuck := [entry for entry in entries if entry.folder.exists()]:
            raise TunestreamError(
                f"Cannot remove {stuck[0].folder}. Check its permissions, and that no run uses it."
            )
        print(f"Cleared {root}: {total}.")
        return
    print(f"{root}: {total} of at most {decimal(size_limit())}.")
    if entries:
        print(f"\n{'size':>9}  {'last used':<16}  source (tokenizer, max_length)")
    for entry in entries:
        about = entry.about()
        tokens = f"{about.get('tokenizer') or 'unnamed'}, {about.get('max_length', '?')}"
        print(
            f"{decimal(entry.size):>9}  {datetime.fromtimestamp(entry.last_used):%Y-%m-%d %H:%M}  "
            f"{about.get('source', '?')} ({tokens})"
        )
