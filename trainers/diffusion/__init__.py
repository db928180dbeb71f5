"""The diffusion kind of policy: generators of images and video."""
