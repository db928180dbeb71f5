"""The sizes of the roles' buffers. The memory plan counts them, so both read them from here."""

SHARD_BYTES = 4 << 30
"""Weights and checkpoints are gathered, compared and written in files of about this size."""
BUCKET_ELEMENTS = 100_000_000
"""Gradients are summed over the ranks in buckets of this size."""
SUB_GROUP_ELEMENTS = 250_000_000
"""ZeRO-3 updates this many of a rank's parameters at a time."""
LIVE_ELEMENTS = 500_000_000
"""ZeRO-3 keeps up to this many gathered parameters, for layers that it will soon need again."""
OFFLOAD_CHUNK_ELEMENTS, OFFLOAD_STREAMS = 1 << 23, 3
"""An offloaded optimizer's state passes through the GPU in chunks, so many at a time."""
LOGITS_CHUNK, FRUGAL_LOGITS_CHUNK = 1 << 30, 1 << 27
"""How many logits the head turns into log-probs at a time, compiled and otherwise."""
PREFILL_TOKENS = 8192
"""The most tokens in one forward pass of vLLM."""
PIXEL_CACHE_BYTES, FEATURE_CACHE_BYTES = 1 << 30, 2 << 30
"""In host memory: the latest pictures' pixels, and in a rank what a frozen tower made of them."""
USUAL_TOKENS = 8192
"""A micro-batch, where a larger one is not known to be faster."""
HELD_DIFFUSION_BLOCKS = 8
"""The most blocks that a diffusion model's worker is denoising, or waiting to have scored."""
HELD_ROBOT_BLOCKS = 8
"""The most blocks whose episodes a robot policy's worker is playing."""
