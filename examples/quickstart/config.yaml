name: quickstart
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: train.jsonl, eval: test.jsonl}
rewards:
  - {fn: "rewards.py:accuracy", weight: 0.5}
  - {fn: "rewards.py:brevity", weight: 0.5}
trainer: {steps: 24, lr: 3e-5, prompts_per_step: 4}
rollout: {engine: transformers, group_size: 8, max_new_tokens: 12, max_staleness: 0}
eval: {every_steps: 12}
cluster: {backend: local}
