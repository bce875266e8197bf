model: decoder
data: [twins.jsonl, sums.jsonl]
train: {lora_rank: 2, lora_targets: [q_proj, v_proj]}
budget: 4x
device: cpu
out: paused
