name: gsm8k
model: {path: HuggingFaceTB/SmolLM2-360M-Instruct}
data: {train: train.jsonl, eval: test.jsonl, prompt_key: question}
rewards: [{fn: math}]
trainer: {steps: 80, lr: 1e-5, prompts_per_step: 64}
rollout: {group_size: 8, max_new_tokens: 256}
eval: {every_steps: 20}
cluster: {placement: shared, gpus_per_node: 1}
