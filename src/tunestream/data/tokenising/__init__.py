"""Rows to tokens, and which of those are trained."""

from tunestream.data.tokenising.encoder import Encoder, SourceEncoder
from tunestream.data.tokenising.remarks import describe_remark

__all__ = ["Encoder", "SourceEncoder", "describe_remark"]
