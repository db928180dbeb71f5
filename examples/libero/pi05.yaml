# PPO for π0.5 on LIBERO-Long, on one node of eight 80 GB GPUs. It has been checked, and never run.
# Pass your site's partition, and robot.simulator_python=PYTHON for a Python that has LIBERO.
name: pi05-libero
model: {path: lerobot/pi05_libero_finetuned_v044}
robot: {simulator: libero, simulators: 16, executed_steps: 10, denoising_steps: 5}
data:
  train:
    name: libero_10
    tasks: &tasks [
      libero_10/0, libero_10/1, libero_10/2, libero_10/3, libero_10/4,
      libero_10/5, libero_10/6, libero_10/7, libero_10/8, libero_10/9,
    ]
    initial_states: 40
  eval: {name: libero_10, tasks: *tasks, initial_states: 10}  # the last of each task's 50
algorithm: {name: ppo}
trainer: {steps: 300, prompts_per_step: 256}
eval: {every_steps: 20, samples: 4}
cluster:
  {backend: slurm, placement: shared, gpus_per_node: 8, cpus_per_gpu: 12, memory_gb_per_gpu: 64, time: 24h}
