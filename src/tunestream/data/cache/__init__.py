"""The token cache: one entry for each source, one Arrow file for each of its blocks."""
