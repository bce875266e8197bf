model: [decoder, other]
data: twins.jsonl
train: {lora_rank: 2, lora_targets: [q_proj, v_proj]}
budget: 3x
device: cpu
out: several
