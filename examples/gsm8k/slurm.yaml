# Add your site's cluster.partition and cluster.account.
name: gsm8k
model: {path: Qwen/Qwen2.5-1.5B-Instruct}
data: {train: train.jsonl, eval: test.jsonl, prompt_key: question}
rewards: [{fn: math}]
trainer: {nodes: 1, steps: 200, lr: 1e-6, prompts_per_step: 256}
rollout: {nodes: 2, group_size: 8, max_new_tokens: 512}
eval: {every_steps: 20}
cluster: {backend: slurm, placement: separate, gpus_per_node: 8, time: 4h}
