model: encoder
task: classify
data: labels.jsonl
train: {length: 20 epochs, batch_size: 10, lora_rank: 2, warmup: 0.1, weight_decay: 0.5}
search: {learning_rate: {choices: [0.001, 0.003], prior: 0.001}}
budget: 3x
device: cpu
out: classify
