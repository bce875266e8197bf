"""Rows to tokens, and which of those are trained."""

from tunestream.text.tokenising.encoder import VERSION, Encoder, SourceEncoder

__all__ = ["VERSION", "Encoder", "SourceEncoder"]
