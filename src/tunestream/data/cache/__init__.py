"""The cache: one entry for each source, with its records and the tokens of its shards as Arrow files."""
