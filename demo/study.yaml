# `make demo`: teach a small model the way Python's documentation speaks.
model: EleutherAI/pythia-14m
data:
  - generator: sources:docstrings
  - generator: sources:reference
train:
  length: 40k tokens
budget: 10x
out: ../runs/demo
