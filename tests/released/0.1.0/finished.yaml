model: decoder
data: [colours.jsonl, sums.jsonl]
train: {lora_rank: 2}
budget: 2x
device: cpu
out: finished
