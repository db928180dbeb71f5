name: circles
model: {path: HuggingFaceTB/SmolVLM-256M-Instruct}
data:
  train: train.jsonl
  eval: test.jsonl
  image_args: {size: {longest_edge: 512}, do_image_splitting: false}
rewards: [math]
trainer: {steps: 60, lr: 2e-6, warmup_steps: 5, prompts_per_step: 32}
rollout: {max_new_tokens: 8, max_staleness: 0}
eval: {every_steps: 10}
