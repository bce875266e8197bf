"""Spaces and policies: history in, next segment out."""
