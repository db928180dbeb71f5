"""Prints written/pi05-3b.json: the tensors of π0.5 as it is published. It needs LeRobot's Python.

Each has its shape, and how many layers have it. `#` stands for a layer's number.
"""

import json
import re
from collections import Counter

import torch
from lerobot.policies.pi05.configuration_pi05 import PI05Config
from lerobot.policies.pi05.modeling_pi05 import PI05Pytorch

with torch.device("meta"):
    tensors = PI05Pytorch(PI05Config(device="cpu")).state_dict()
counts = Counter((re.sub(r"\.\d+\.", ".#.", name), *each.shape) for name, each in tensors.items())
lines = (json.dumps([f"model.{name}", shape, count]) for (name, *shape), count in counts.items())
print("[\n" + ",\n".join(lines) + "\n]")
