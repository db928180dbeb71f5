"""What workers stored, on its way to a rank's device. None of it waits for a GPU's queued work."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ...models.diffusion import Conditioning
from ...protocol.exchange.bulk import StoredArray
from ...runtime.device import send

_HELD_ARRAYS = 8  # of a few prompts, since a micro-batch has its prompts' samples side by side


class DeviceInputs:
    def __init__(self, device: torch.device) -> None:
        self._device, self._held = device, lru_cache(_HELD_ARRAYS)(self._load)

    def stack(self, values: Sequence[Any]) -> torch.Tensor:
        """Numbers or arrays, as one tensor in float32."""
        return self._load(np.stack([np.asarray(each, np.float32) for each in values]))

    def conditioning(self, prompt: dict[str, StoredArray]) -> Conditioning:
        """It is many times a latent's size, and the same for all samples of a group."""
        return {name: self._held(stored) for name, stored in prompt.items()}

    def _load(self, array: Any) -> torch.Tensor:
        return send(torch.from_numpy(np.asarray(array)), self._device)
