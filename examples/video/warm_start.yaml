# Teaches the random pipeline of make_data.py to move the square of a first frame.
run_dir: runs/warm_start
model: {path: model}
data: {train: captions.jsonl}
algorithm: {name: sft}
diffusion: {height: 16, width: 16, frames: 5, first_frame: true, micro_batch: 16}
trainer: {steps: 1600, prompts_per_step: 16, lr: 3e-3, lr_schedule: cosine, warmup_steps: 20}
checkpoint: {every_steps: 1000}
cluster: {backend: local, gpus_per_node: 0}
