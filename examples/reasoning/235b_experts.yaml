# Qwen3-235B-A22B on 32 nodes of eight 80 GB GPUs: 16 train, and 16 generate.
# Pass data.train=FILE, with the columns `prompt` and `answer`, and your site's partition.
name: reasoning-235b-experts
model: {path: Qwen/Qwen3-235B-A22B}
data: {train: train.jsonl, eval_fraction: 0.02, max_prompt_tokens: 1024, overlong: drop}
rewards: [{fn: math}]
algorithm: {name: gspo}
trainer: {nodes: 16, steps: 500, lr: 1e-6, warmup_steps: 10, prompts_per_step: 256}
rollout:
  nodes: 16
  group_size: 8
  max_new_tokens: 16384
  max_staleness: 4
  expert_parallel: true # each GPU then reads only its own experts' weights and deltas
  router_replay: true
cluster: {backend: slurm, placement: separate, gpus_per_node: 8, memory_gb_per_gpu: 128, time: 24h}
