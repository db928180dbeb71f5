# As config.yaml, by DiffusionNFT.
model: {path: runs/warm_start/export}
data: {train: train.jsonl, eval: eval.jsonl}
rewards: [{fn: rewards.py:correct}]
algorithm: {name: nft, kl: 0}
diffusion:
  height: 8
  width: 8
  guidance: 1
  steps: 10
  train_every: 2
  eval_steps: 10
  micro_batch: 120
  sampling_batch: 48
rollout: {group_size: 8}
trainer: {steps: 60, prompts_per_step: 6, lr: 1e-3}
eval: {every_steps: 20, samples: 32}
cluster: {backend: local, gpus_per_node: 0}
