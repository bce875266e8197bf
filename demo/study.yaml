# `make demo`: teach a small model the way Python's documentation speaks.
model: EleutherAI/pythia-14m
data:
  - generator: sources:docstrings
  - generator: sources:reference
budget: 5x
out: ../runs/demo
