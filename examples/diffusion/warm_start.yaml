# Teaches the random pipeline of make_data.py to draw squares.
run_dir: runs/warm_start
model: {path: model}
data: {train: train.jsonl}
algorithm: {name: sft}
diffusion: {height: 8, width: 8, micro_batch: 16}
trainer: {steps: 1000, prompts_per_step: 16, lr: 3e-3, lr_schedule: cosine, warmup_steps: 20}
checkpoint: {every_steps: 1000}
cluster: {backend: local, gpus_per_node: 0}
