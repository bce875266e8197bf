"""Rows as they are, with no tokenizer: tables, images and audio."""
