# Flow-GRPO teaches the warm start to move a first frame's square the way that is asked for.
model: {path: runs/warm_start}
data: {train: train.jsonl, eval: eval.jsonl}
rewards: [{fn: rewards.py:moves}]
algorithm: {name: flow_grpo, kl: 0}
diffusion:
  height: 16
  width: 16
  frames: 5
  guidance: 1
  window: 3
  clip: 0.01  # a log-prob is a mean over 128 elements here, and not over two million
  eval_steps: 10
  micro_batch: 72
  sampling_batch: 48
rollout: {group_size: 8}
trainer: {steps: 100, prompts_per_step: 6, lr: 3e-4}
eval: {every_steps: 100, samples: 16}
cluster: {backend: local, gpus_per_node: 0}
