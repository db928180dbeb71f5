# GRPO teaches the warm start to reach any goal. `eval_reward` is its success on 100 goals that
# neither the demonstrations nor training have shown.
model: {path: runs/warm_start/export}
data:
  train: {tasks: [reach-v3], initial_states: 3000}
  eval: {tasks: [reach-v3], initial_states: 100}
algorithm: {name: grpo, minibatches: 2, epochs: 4}
robot:
  simulator: metaworld
  simulator_args: {effects: false}  # shadows would make each video take seconds
  simulators: 16
  max_steps: 64
  noise_level: 0.7
  micro_batch: 512
rollout: {group_size: 4}
trainer: {steps: 40, prompts_per_step: 16, lr: 8e-4, lr_schedule: linear, dtype: float32}
eval: {every_steps: 10}
tracking: {samples: 2}
cluster: {backend: local, gpus_per_node: 0, env: {OMP_NUM_THREADS: "1"}}
