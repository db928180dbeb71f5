"""The small flow policy: a perceptron over states, a few points of each image, and words."""

import re
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ....config.schema import Config
from ...diffusion.flow import Field
from ..base import Batch
from ..flows import FlowPolicy, time_features
from ..folder import PolicyFolder

_TIME_FEATURES = 16


class Keypoints(nn.Module):
    """Finds where in an image each channel is strongest. Few images suffice to learn that."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, channels, 5, stride=2, padding=2),
            nn.GroupNorm(1, channels),
            nn.SiLU(),
            nn.Conv2d(channels, channels, 3, stride=2, padding=1),
            nn.GroupNorm(1, channels),
            nn.SiLU(),
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            nn.GroupNorm(channels, channels),
        )

    def forward(self, images: Tensor) -> Tensor:
        """[B, 2 x channels]: the expected row and column of each channel's softmax."""
        maps = self.layers(images).float()
        weights = maps.flatten(2).softmax(2).view(maps.shape)
        rows, columns = (torch.linspace(-3, 3, size, device=maps.device) for size in maps.shape[2:])
        return torch.cat([weights.sum(3) @ rows, weights.sum(2) @ columns], dim=1)


class SmallFlow(FlowPolicy):
    def __init__(self, folder: PolicyFolder, config: Config) -> None:
        super().__init__(folder, config)
        width, channels = folder.settings["width"], folder.settings["channels"]
        self._buckets, actions = folder.settings["word_buckets"], folder.chunk * folder.action_size
        self.summary_size = 2 * channels * len(folder.cameras) + self._buckets
        self.encoders = nn.ModuleList(Keypoints(channels) for _ in folder.cameras)
        self.observation_in = nn.Linear(self.summary_size + sum(folder.states.values()), width)
        self.action_in = nn.Linear(actions + _TIME_FEATURES, width, bias=False)
        self.layers = nn.ModuleList(
            nn.Linear(width, width) for _ in range(folder.settings["depth"] - 1)
        )
        self.action_out = nn.Linear(width, actions)

    def _observe(self, inputs: Batch) -> tuple[Field, Tensor]:
        cameras = zip(self.encoders, self._cameras(inputs), strict=True)
        summary = torch.cat([inputs["words"], *(see(images) for see, images in cameras)], dim=1)
        seen = self.observation_in(torch.cat([summary, inputs["state"]], dim=1).to(self.dtype))

        def field(points: Tensor, times: Tensor) -> Tensor:
            clock = time_features(times, _TIME_FEATURES, 0.5, 8.0)
            hidden = seen + self.action_in(torch.cat([points.flatten(1), clock], 1).to(seen.dtype))
            for layer in self.layers:
                hidden = hidden + layer(functional.silu(hidden))
            return self.action_out(functional.silu(hidden)).view(points.shape).float()

        return field, summary

    def _read(self, instructions: Sequence[str], state: np.ndarray) -> dict[str, Any]:
        """Each word marks the bucket of its hash, which is enough to tell a few tasks apart."""
        words = np.zeros((len(instructions), self._buckets), np.float32)
        for row, text in enumerate(instructions if self._buckets else ()):
            for word in re.findall(r"\w+", text.lower()):
                words[row, zlib.crc32(word.encode()) % self._buckets] = 1
        return {"words": words}

    def _resize(self, images: Tensor, size: tuple[int, int]) -> Tensor:
        return functional.interpolate(images, size, mode="bilinear", antialias=True)
