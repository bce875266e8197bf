# Trains the winner again: tunestream run study.yaml --out NEW_FOLDER
model: /tmp/tmpqu6rmsy7/f06032d/decoder
data:
  - path: /tmp/tmpqu6rmsy7/f06032d/twins.jsonl
    name: twins
train:
  lora_rank: 2
  lora_targets:
    - q_proj
    - v_proj
  length: 1.45 epochs
  schedule_length: 1 epoch
  keep: last
  max_length: 96
  learning_rate: 0.003
  batch_size: 2
  weight_decay: 0.0
  warmup: 0.05
  schedule: constant
  weight_averaging: 0.25
  optimizer: adamw
  adam_beta1: 0.5
  adam_beta2: 0.95
  max_grad_norm: 1.0
  lora_alpha: 32.0
  lora_dropout: 0.0
  lora_variant: plain
metric:
  name: bits_per_byte
budget: 1x
