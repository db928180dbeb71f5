name: circles
model: {path: HuggingFaceTB/SmolVLM-256M-Instruct}
data:
  train: train.jsonl
  eval: test.jsonl
  image_args: {size: {longest_edge: 512}, do_image_splitting: false}
rewards: [math]
trainer: {steps: 40, lr: 1e-5, prompts_per_step: 32}
rollout: {max_new_tokens: 8}
eval: {every_steps: 10}
