# Like config.yaml, but by PPO: one episode from each initial state, and a value head.
model: {path: runs/warm_start/export}
data:
  train: {tasks: [reach-v3], initial_states: 3000}
  eval: {tasks: [reach-v3], initial_states: 100}
algorithm: {name: ppo, epochs: 4}
critic:
  bootstrap: true
  gamma: 0.8  # of a decision, and an episode has only eight
  lam: 0.8
  lr_scale: 5
robot:
  simulator: metaworld
  simulator_args: {effects: false}  # shadows would make each video take seconds
  simulators: 16
  max_steps: 64
  noise_level: 0.7
  micro_batch: 512
trainer: {steps: 30, prompts_per_step: 64, lr: 6e-4, lr_schedule: linear, dtype: float32}
eval: {every_steps: 10}
tracking: {samples: 2}
cluster: {backend: local, gpus_per_node: 0, env: {OMP_NUM_THREADS: "1"}}
