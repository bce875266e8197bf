command: python3 train.py {x} --clip={clip} --fast={fast}
search:
  x: {low: 0.0, high: 1.0, prior: 0.9}
  clip: [null, 1.0]
  fast: [true, false]
metric: val_loss
steps: 10
budget: 4x
out: sweep
