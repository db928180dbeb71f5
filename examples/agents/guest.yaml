model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: orders.jsonl}
environment: {fn: "guest.py:Guest", max_turns: 4, max_tokens: 512, discount: 0.9}
trainer: {steps: 50, lr: 2e-5, prompts_per_step: 4}
rollout: {max_new_tokens: 48}
