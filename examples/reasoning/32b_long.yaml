# Answers that fill 131,072 tokens, on eight nodes of eight 80 GB GPUs: four train, four generate.
# Pass data.train=FILE, with the columns `prompt` and `answer`, and your site's partition.
# Qwen3-32B reaches this length only with YaRN. Give model.path a copy whose config.json has
# that `rope_scaling`, and 131072 as its `max_position_embeddings`.
name: reasoning-32b-long
model: {path: Qwen3-32B-YaRN}
data: {train: train.jsonl, eval_fraction: 0.02, max_prompt_tokens: 1024, overlong: drop}
rewards: [{fn: math}]
algorithm: {name: dapo}
trainer: {nodes: 4, steps: 200, lr: 1e-6, warmup_steps: 10, prompts_per_step: 32}
rollout: {nodes: 4, group_size: 8, max_new_tokens: 130048, max_staleness: 4}
cluster: {backend: slurm, placement: separate, gpus_per_node: 8, time: 24h}
