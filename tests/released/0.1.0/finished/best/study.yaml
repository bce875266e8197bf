# Trains the winner again: tunestream run study.yaml --out NEW_FOLDER
model: /tmp/tmp97lu6s9s/0.1.0/decoder
data:
  - path: /tmp/tmp97lu6s9s/0.1.0/colours.jsonl
    name: colours
  - path: /tmp/tmp97lu6s9s/0.1.0/sums.jsonl
    name: sums
train:
  lora_rank: 2
  length: 1019 tokens
  max_length: 96
  learning_rate: 0.001
  batch_size: 2
  weight_decay: 0.0
  warmup: 0.05
  schedule: linear
  max_grad_norm: 1.0
  lora_alpha: 32.0
  lora_dropout: 0.0
  mixture:
    colours: 0.6447497546614328
    sums: 0.35525024533856725
budget: 1x
