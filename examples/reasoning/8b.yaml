# Math reasoning on one node of eight 80 GB GPUs, which both roles share.
# Pass data.train=FILE, with the columns `prompt` and `answer`, and your site's partition.
name: reasoning-8b
model: {path: Qwen/Qwen3-8B}
data: {train: train.jsonl, eval_fraction: 0.02, max_prompt_tokens: 1024, overlong: drop}
rewards: [{fn: math}]
algorithm: {name: dapo}
trainer: {steps: 500, lr: 1e-6, warmup_steps: 10, prompts_per_step: 128}
rollout: {group_size: 8, max_new_tokens: 8192}
cluster: {backend: slurm, placement: shared, gpus_per_node: 8, time: 24h}
