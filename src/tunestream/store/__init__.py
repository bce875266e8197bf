"""The study folder: study.db, checkpoints and result.json."""
