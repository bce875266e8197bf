model: model
data: colours.jsonl
device: cpu
train: {length: 1k tokens, lora_rank: 2}
budget: 2x
out: study
