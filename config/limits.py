"""How large each input may be, so that none can fill the memory. docs/limits.md lists them all."""

DEPTH = 32
CONFIG_BYTES = 1 << 20
CONFIG_VALUES = 10_000
WHOLE_NUMBER = 2**64 - 1
SWEEP_RUNS = 1000
NODES = 16_384
SAMPLES_PER_PROMPT = 65_536
ROW_BYTES = 16 << 20
COLUMNS = 1024
TURNS = 20_000
ROW_TOKENS = 1 << 26
"""In all sequences of a conversation together, which the trainer holds at once."""
REQUEST_BYTES = 32 << 20
IMAGE_PIXELS = 1 << 26
ROW_IMAGES, ROW_IMAGE_BYTES = 1024, 512 << 20
PICTURE_FEATURES = 1 << 16
"""The tokens of one image or video. A feature's id is made with it, so it cannot change."""
VIDEO_FILE_FRAMES = 1 << 20
VIDEO_FRAMES, VIDEO_PIXELS = 2048, 1 << 27
"""Of the frames that are shown."""
EXPANSION = 100
"""How many times its size a large file may unpack to, where all of it is unpacked at once."""
CONFIG_SIZE = f"a config may have {CONFIG_BYTES >> 20} MiB and {CONFIG_VALUES:,} values"
ROW_TOO_LARGE = f"the row is larger than {ROW_BYTES >> 20} MiB"
TOO_WIDE = f"the row has more than {COLUMNS:,} columns"
TOO_DEEP = f"it is nested more than {DEPTH} levels deep"

LARGEST_REWARD = 1e15
"""A critic's loss squares a reward, and adds that up over a batch's tokens in float32."""
REWARD_RANGE = f"finite, and within the limit of ±{LARGEST_REWARD:g}"
PREVIEW_BYTES, PREVIEW_FRAMES = 512 << 10, 32
"""Of the copy of a generated image or video that the log of samples shows."""
