model: decoder
data: few.jsonl
validation: notes.jsonl
test: sums.jsonl
train: {method: full, length: 20 epochs, batch_size: 3, warmup: 0.1, weight_decay: 0.1, schedule: constant}
search: {learning_rate: {choices: [0.04, 0.05], prior: 0.04}}
budget: 3x
device: cpu
out: full
