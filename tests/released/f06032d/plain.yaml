model: decoder
data: twins.jsonl
train: {lora_rank: 2, lora_targets: [q_proj, v_proj]}
budget: 2x
device: cpu
out: plain
