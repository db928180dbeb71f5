model: {path: ./runs/warm_start/export}
data: {train: train.jsonl, eval: test.jsonl}
environment: {tools: ["lockers.py:locker"], max_turns: 2, max_tokens: 512}
rewards: [exact]
trainer: {steps: 20, lr: 2e-5, prompts_per_step: 8}
rollout: {group_size: 4, max_new_tokens: 40}
eval: {every_steps: 10}
