# Teaches the new policy of make_data.py to imitate the demonstrations.
run_dir: runs/warm_start
model: {path: model}
data: {train: demonstrations}
algorithm: {name: sft}
robot: {micro_batch: 64}
trainer: {steps: 300, prompts_per_step: 64, lr: 1e-3, lr_schedule: cosine, dtype: float32}
checkpoint: {every_steps: 300}
cluster: {backend: local, gpus_per_node: 0, env: {OMP_NUM_THREADS: "1"}}
