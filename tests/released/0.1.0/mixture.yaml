model: decoder
data: [colours.jsonl, sums.jsonl]
train: {lora_targets: [q_proj, v_proj]}
budget: 2.5x
device: cpu
out: mixture
