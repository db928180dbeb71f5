# Flow-GRPO on PickScore with the published settings, on one node of eight 80 GB GPUs.
# Pass data.train=FILE, with the column `prompt`, and your site's partition. The model is gated.
name: sd35-medium
model: {path: stabilityai/stable-diffusion-3.5-medium}
data: {train: train.jsonl, eval_fraction: 0.02}
rewards: [{fn: clip, args: {path: yuvalkirstain/PickScore_v1}}]
algorithm: {name: flow_grpo, kl: 0.01}
lora: {rank: 32}
diffusion: {height: 512, width: 512}
trainer: {steps: 1000}
cluster: {backend: slurm, placement: shared, gpus_per_node: 8, time: 24h}
