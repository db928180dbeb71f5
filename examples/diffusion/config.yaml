# Flow-GRPO teaches the warm start to draw the square that is asked for. For DDRL, add
# `algorithm.name=ddrl diffusion.sft_weight=1e-4`. The weight is low since half of its examples,
# which are the rows' images, are wrong.
model: {path: runs/warm_start/export}
data: {train: train.jsonl, eval: eval.jsonl}
rewards: [{fn: rewards.py:correct}]
algorithm: {name: flow_grpo, kl: 0}
diffusion:
  height: 8
  width: 8
  guidance: 1
  steps: 10
  window: 3
  train_every: 1
  clip: 0.01  # a log-prob is a mean over 64 elements here, and not over 65,536
  eval_steps: 10
  micro_batch: 72
  sampling_batch: 48
rollout: {group_size: 8}
trainer: {steps: 80, prompts_per_step: 6, lr: 1e-3}
eval: {every_steps: 20, samples: 32}
cluster: {backend: local, gpus_per_node: 0}
