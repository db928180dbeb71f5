# SFT of an adapter on five seconds of each video, on one node of eight 80 GB GPUs.
# Pass data.train=FILE, with the columns `prompt` and `video`, and your site's partition.
name: wan-14b-sft
model: {path: Wan-AI/Wan2.1-T2V-14B-Diffusers}
data: {train: train.jsonl, eval_fraction: 0.01, video_args: {fps: 16}}
algorithm: {name: sft}
lora: {rank: 32}
diffusion: {height: 480, width: 832, frames: 81}
trainer: {steps: 1000, lr: 1e-4, prompts_per_step: 8}
cluster: {backend: slurm, gpus_per_node: 8, time: 24h}
