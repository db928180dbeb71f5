# GRPO teaches the warm start to reach any goal. `eval_reward` is its success on 100 goals that
# neither the demonstrations nor training have shown.
model: {path: runs/warm_start/export}
data:
  train: {tasks: [reach-v3], initial_states: 1000}
  eval: {tasks: [reach-v3], initial_states: 100}
algorithm: {name: grpo, minibatches: 2, epochs: 4}
robot: {simulator: metaworld, simulators: 8, max_steps: 64, noise_level: 0.7, micro_batch: 512}
rollout: {group_size: 4}
trainer: {steps: 20, prompts_per_step: 16, lr: 3e-4, dtype: float32}
eval: {every_steps: 10}
cluster: {backend: local, gpus_per_node: 0}
