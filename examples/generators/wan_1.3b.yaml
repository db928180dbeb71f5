# Flow-GRPO with a window on two seconds of video, on one node of eight 80 GB GPUs.
# Pass data.train=FILE, with the column `prompt`, and your site's partition. PickScore judges
# single frames, so add a reward that sees motion, or the videos may come to stand still.
name: wan-1.3b
model: {path: Wan-AI/Wan2.1-T2V-1.3B-Diffusers}
data: {train: train.jsonl, eval_fraction: 0.01}
rewards: [{fn: clip, args: {path: yuvalkirstain/PickScore_v1}}]
algorithm: {name: flow_grpo, kl: 0.01}
lora: {rank: 32}
diffusion: {height: 480, width: 832, frames: 33, steps: 20, window: 3}
rollout: {group_size: 8}
trainer: {steps: 500, lr: 1e-4, prompts_per_step: 16}
cluster: {backend: slurm, placement: shared, gpus_per_node: 8, time: 24h}
