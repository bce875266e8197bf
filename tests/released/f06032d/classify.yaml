model: encoder
task: classify
data: labels.jsonl
train: {lora_rank: 2}
budget: 2x
device: cpu
out: classify
