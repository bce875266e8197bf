"""`tunestream cache`: list or clear the token cache."""

from datetime import datetime
from typing import Annotated, Literal

from rich.filesize import decimal
from typer import Argument

from tunestream.errors import TunestreamError


def cache(action: Annotated[Literal["list", "clear"], Argument(help="What to do with it.")] = "list") -> None:
    """List or clear the token cache. TUNESTREAM_CACHE names its folder, TUNESTREAM_CACHE_LIMIT its size."""
    from tunestream.data.cache.folder import cache_root, list_entries, size_limit

    entries = list_entries(root := cache_root())
    size = decimal(sum(entry.size for entry in entries))
    total = f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}, {size}"
    if action == "clear":
        for entry in entries:
            entry.remove()
        if stuck := [entry.folder for entry in entries if entry.folder.exists()]:
            raise TunestreamError(
                f"Cannot remove {stuck[0]}. Check its permissions, and that no run uses it."
            )
        print(f"Cleared {root}: {total}.")
        return
    print(f"{root}: {total} of at most {decimal(size_limit())}.")
    for entry in entries:
        about, used = entry.about(), datetime.fromtimestamp(entry.last_used)
        tokens = f"{about.get('tokenizer') or 'unnamed'}, max_length {about.get('max_length', '?')}"
        print(f"{decimal(entry.size):>9}  used {used:%Y-%m-%d %H:%M}  {about.get('source', '?')} ({tokens})")
