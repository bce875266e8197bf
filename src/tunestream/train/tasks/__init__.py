"""One file a task: what its loss is, and what it can measure."""
