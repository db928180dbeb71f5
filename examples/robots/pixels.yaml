# GRPO for a policy that sees nothing but 48 x 48 pixels. Before it, run:
#   python make_data.py --pixels
#   dispatch_job warm_start.yaml run_dir=runs/pixels model.path=pixels/model data.train=pixels/demonstrations
model: {path: runs/pixels/export}
data:
  train: {tasks: [button-press-v3], initial_states: 3000}
  eval: {tasks: [button-press-v3], initial_states: 100}
algorithm: {name: grpo, minibatches: 2, epochs: 2}
robot:
  simulator: metaworld
  simulator_args: {effects: false}
  simulators: 4
  max_steps: 80
  noise_level: 0.7
  micro_batch: 64
rollout: {group_size: 4}
trainer: {steps: 20, prompts_per_step: 8, lr: 3e-4, dtype: float32}
eval: {every_steps: 20}
tracking: {samples: 2}
cluster: {backend: local, gpus_per_node: 0, env: {OMP_NUM_THREADS: "1"}}
