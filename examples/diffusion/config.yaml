# Flow-GRPO teaches the warm start to draw the square that is asked for.
model: {path: runs/warm_start/export}
data: {train: train.jsonl, eval: eval.jsonl}
rewards: [{fn: rewards.py:correct}]
algorithm: {name: flow_grpo, kl: 0}
diffusion:
  height: 8
  width: 8
  guidance: 1
  window: 3
  clip: 0.01  # a log-prob is a mean over 64 elements here, and not over 65,536
  eval_steps: 10
  micro_batch: 72
  sampling_batch: 48
rollout: {group_size: 8}
trainer: {steps: 60, prompts_per_step: 6, lr: 3e-4}
eval: {every_steps: 20, samples: 32}
cluster: {backend: local, gpus_per_node: 0}
