"""Rows of text to tokens: shapes, templates and masks."""
