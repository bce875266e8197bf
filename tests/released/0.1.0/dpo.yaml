model: decoder
task: dpo
data: pairs.jsonl
metric: loss
guard: {data: notes.jsonl, tolerance: 0.001}
train: {length: 20 epochs, batch_size: 8, lora_rank: 2, warmup: 0.1, beta: 0.2}
search: {learning_rate: {choices: [0.0003, 0.001, 0.005], prior: 0.0003}}
budget: 3x
device: cpu
out: dpo
