"""What the tasks of a causal language model share: its head, its answers and their metrics."""
