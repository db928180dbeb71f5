"""Weights, observations and noise that are the same in our Python and in the originals'."""

import math
import string
import zlib

import numpy as np

STATE, ACTION = "observation.state", "action"
FRONT, WRIST = "observation.images.front", "observation.images.wrist"
SEEN = {"observation.images.top": (20, 30), WRIST: (40, 24)}
"""LeRobot's policies call the first `front`, and have a third camera that is missing."""
SIZES = {STATE: 8, ACTION: 7}
INSTRUCTIONS = ["Push the red_block.", " open it\n", "put the bowl on the plate " * 3]
"""The last is longer than SmolVLA reads."""
SEEDS = [5, 6, 7]
TIMES = np.array([0.9, 0.5, 0.05], np.float32)


def generator(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


def weight(name, shape):
    """No weight is 0 or 1, as many are at first, so that leaving any out would show."""
    values = generator(name).standard_normal(shape, np.float32)
    if len(shape) == 1:
        return values / 4 + name.endswith((".weight", ".scale_factor"))
    return values / math.sqrt(math.prod(shape[1:]))


def statistics(sizes=SIZES):
    found = {}
    for key, size in sizes.items():
        mean, std = generator(key).uniform(0.2, 0.8, (2, size)).astype(np.float32)
        spans = {"min": -4, "q01": -2.5, "q10": -1, "q90": 1.5, "q99": 2, "max": 3}
        found[key] = {"mean": mean, "std": std} | {n: mean + k * std for n, k in spans.items()}
    return found


def observations(cameras):
    """One for each instruction. `cameras` has the height and the width of each."""

    def one(random):
        images = {k: random.integers(256, size=(*s, 3), dtype=np.uint8) for k, s in cameras.items()}
        return images | {STATE: random.standard_normal(SIZES[STATE], np.float32)}

    return [one(generator(text)) for text in INSTRUCTIONS]


def demonstration(chunk):
    """Actions, and which of their steps lie after the episode's end."""
    actions = generator(ACTION).standard_normal((len(SEEDS), chunk, SIZES[ACTION]), np.float32)
    return actions, np.arange(chunk) >= np.array([[chunk], [1], [chunk - 1]])


def noise(shape):
    """What a flow of ours draws first from each of the seeds."""
    return np.stack([np.random.default_rng(s).standard_normal(shape, np.float32) for s in SEEDS])


def write_tokenizer(folder):
    """A token for each character."""
    from tokenizers import Tokenizer, models, processors
    from transformers import PreTrainedTokenizerFast

    vocabulary = {token: n for n, token in enumerate(["<unk>", "<s>", "</s>", *string.printable])}
    core = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = {"unk_token": "<unk>", "pad_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)
