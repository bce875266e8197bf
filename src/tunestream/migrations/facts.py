"""Bring the facts in study.db up to today's format."""

from typing import Any

from tunestream.credentials import hide_in
from tunestream.store.database import FORMAT, Database

FORMAT_1, EARLY_FORMAT_1 = "1", "1, early"
"""Commit f06032d wrote the first. 26e0ddd wrote the second, under the same number but with less in it."""


def upgrade(database: Database) -> None:
    with database.transaction():
        if database.format == 1 and not database.is_empty():
            _from_format_1(database)
        if database.format != FORMAT:
            database.execute(f"PRAGMA user_version = {FORMAT}")


def began_in(database: Database) -> str | None:
    """The format of a study of fine-tuning that began in an older one."""
    found: str | None = database.get("began_in")
    return found


def _from_format_1(database: Database) -> None:
    if "command" in (identity := database.get("identity") or {}):
        # A sweep kept its credentials, and passed every value as JSON, as `booleans: None` says.
        public = hide_in({key: identity[key] for key in ("command", "env", "config")})
        database.put("identity", identity | public | {"booleans": None})
    if not (splits := database.get("plan")):
        return
    database.put("began_in", FORMAT_1 if "reading" in splits else EARLY_FORMAT_1)
    if not database.get("dtype") and (described := database.get("published")):
        database.put("dtype", described["setup"].get("dtype"))
    if not database.get("length_details") and (length := database.get("length")):
        database.put("length_details", {"schedule": length, "longest": length, "keeps_best": False})
    # In a study of several models, each has facts of its own, under a prefix.
    for (key,) in database.execute("SELECT key FROM facts WHERE key LIKE '%published'"):
        prefix = key.removesuffix("published")
        facts = _task_facts(database.get(key), database.get(f"{prefix}plan"))
        database.put(
            f"{prefix}task", facts | {"trained_tokens": database.get(f"{prefix}trained_tokens") or []}
        )


def _task_facts(described: dict[str, Any], splits: dict[str, Any]) -> dict[str, Any]:
    shapes = [source["shape"] for source in described["sources"] if source["role"] == "data"]
    is_early = "reading" not in splits
    return {
        "labels": splits["labels"],
        "classes": described["setup"]["labels"],
        "text_pairs": bool(splits.get("text_pairs")),
        "ends_turns": not all(shape.startswith("plain text") for shape in shapes),
        # At first a head of the right size was kept, and adapters lay on vision and audio towers too.
        "renews_head": not is_early,
        "text_only": is_early,
    }
