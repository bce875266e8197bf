model: decoder
data: {path: asked.jsonl, system: It is., prompt: "{ask}", completion: "{say}"}
validation: dev.jsonl
test: exam.jsonl
train: {lora_rank: 2, lora_targets: [q_proj, v_proj]}
budget: 2x
device: cpu
out: given
