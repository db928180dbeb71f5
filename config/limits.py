"""How large a config, a row and a request may be. Without limits, one could fill the memory."""

DEPTH = 32
CONFIG_BYTES = 1 << 20
CONFIG_VALUES = 10_000
ROW_BYTES = 16 << 20
COLUMNS = 1024
REQUEST_BYTES = 32 << 20
IMAGE_PIXELS = 1 << 26
ROW_TOO_LARGE = f"the row is larger than {ROW_BYTES >> 20} MiB"
TOO_DEEP = f"it is nested more than {DEPTH} levels deep"

LARGEST_REWARD = 1e15
"""A critic's loss squares a reward, and adds that up over a batch's tokens in float32."""
REWARD_RANGE = f"finite, and within the limit of ±{LARGEST_REWARD:g}"
