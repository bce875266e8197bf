"""Bring a study of an older format up to today's, as it is opened for writing."""

from tunestream.store.database import FORMAT, Database


def upgrade(database: Database) -> None:
    if database.format < FORMAT:
        database.execute(f"PRAGMA user_version = {FORMAT}")
