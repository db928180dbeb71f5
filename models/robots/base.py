"""`RobotPolicy`, which hides flows and tokens, normalisation and padding from all who use one.

Shapes: B decisions, C cameras, and a chunk of T actions of A dimensions.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...runtime.device import send
from .folder import Observation, PolicyFolder
from .processors import ACTION, STATE

Batch = dict[str, Tensor]
"""The first dimension of each tensor is the batch."""
_VALUE_WIDTH = 256


class Acted(NamedTuple):
    """A batch of decisions, on the host."""

    actions: np.ndarray
    """[B, T, A] in the simulator's units."""
    record: dict[str, np.ndarray]
    """What `score` needs besides the observations, with the batch first."""
    log_probs: np.ndarray
    """[B, T, A]. They mean nothing for a decision that did not explore."""


class RobotPolicy(nn.Module, ABC):
    """It is used without dropout, and whatever its dtype, it gives its results in float32."""

    summary_size: int
    """Of the summary of an observation, from which a value head predicts."""
    image_size: tuple[int, int] | None = None
    """The height and the width at which it sees every camera, if not at their own."""

    def __init__(self, folder: PolicyFolder) -> None:
        super().__init__()
        self.folder = folder
        self.critic: nn.Module | None = None

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def blocks(self) -> list[nn.Module]:
        """The repeated layers, in the order of their first call."""
        return []

    def add_value_head(self) -> None:
        """It begins by predicting 0, and sends no gradient into the policy."""
        inputs = self.summary_size + sum(self.folder.states.values())
        last = nn.Linear(_VALUE_WIDTH, 1)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        hidden = nn.Linear(inputs, _VALUE_WIDTH), nn.SiLU(), nn.Linear(_VALUE_WIDTH, _VALUE_WIDTH)
        self.critic = nn.Sequential(*hidden, nn.SiLU(), last).to(self.device, self.dtype)

    def inputs(self, observations: Sequence[Observation], instructions: Sequence[str]) -> Batch:
        """Converts what simulators give, and moves it to the device. Other keys are ignored."""
        folder = self.folder
        rows = [{folder.renames.get(key, key): row[key] for key in row} for row in observations]
        states = {key: np.array([row[key] for row in rows], np.float32) for key in folder.states}
        scaled = [folder.scalings[key].normalize(values) for key, values in states.items()]
        state = np.concatenate([np.empty((len(rows), 0), np.float32), *scaled], axis=1)
        origin = np.zeros((len(rows), 1, folder.action_size), np.float32)
        if relative := folder.relative_dimensions:
            origin[:, 0, relative] = states[STATE][:, relative]
        batch = self._sent({"state": state} | self._read(instructions, state))
        cameras = [key for key in folder.cameras if any(key in row for row in rows)]
        if cameras:
            batch |= self._sent({"has_camera": [[key in row for key in cameras] for row in rows]})
        batch |= {key: self._images(key, [row.get(key) for row in rows]) for key in cameras}
        return batch | {"origin": torch.from_numpy(origin)}  # only the host needs it

    @torch.no_grad()
    def act(self, inputs: Batch, seeds: Sequence[int], explores: Sequence[bool]) -> Acted:
        """Decides. A row's noise depends on its seed, and on neither its batch nor the device."""
        generators = [np.random.default_rng(seed) for seed in seeds]
        scaled, record, log_probs = self._sample(inputs, generators, np.array(explores, bool))
        actions = self.folder.scalings[ACTION].restore(scaled.cpu().numpy())
        on_host = {name: tensor.cpu().numpy() for name, tensor in record.items()}
        return Acted(actions + inputs["origin"].numpy(), on_host, log_probs.cpu().numpy())

    def score(self, inputs: Batch, record: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        """The log-probs [B, T, A] of earlier decisions, and with a value head, the values [B] of
        their observations. The `record` may hold arrays or tensors."""
        log_probs, summary = self._score(inputs, self._sent(record))
        if self.critic is None:
            return log_probs, None
        seen = torch.cat([summary.detach(), inputs["state"]], dim=1).to(self.dtype)
        return log_probs, self.critic(seen)[:, 0].float()

    def imitation_loss(
        self, inputs: Batch, actions: np.ndarray, is_padding: np.ndarray, seeds: Sequence[int]
    ) -> Tensor:
        """[B]: the mean loss on `actions` [B, T, A], but for the steps [B, T] that are padding."""
        relative = np.asarray(actions, np.float32) - inputs["origin"].numpy()
        scaled = self.folder.scalings[ACTION].normalize(relative)
        sent = self._sent({"actions": scaled, "counts": ~np.asarray(is_padding)})
        generators = [np.random.default_rng(seed) for seed in seeds]
        losses = self._imitate(inputs, sent["actions"], generators).mean(2) * sent["counts"]
        return losses.sum(1) / sent["counts"].sum(1).clamp(min=1)

    @abstractmethod
    def _sample(
        self, inputs: Batch, generators: list[np.random.Generator], explores: np.ndarray
    ) -> tuple[Tensor, Batch, Tensor]:
        """Normalised actions, their record and their log-probs."""

    @abstractmethod
    def _score(self, inputs: Batch, record: Batch) -> tuple[Tensor, Tensor]:
        """The log-probs, and the summary of each observation."""

    @abstractmethod
    def _imitate(
        self, inputs: Batch, actions: Tensor, generators: list[np.random.Generator]
    ) -> Tensor:
        """The loss on each element of normalised actions."""

    @abstractmethod
    def _read(self, instructions: Sequence[str], state: np.ndarray) -> dict[str, Any]:
        """The inputs that come from the instructions. The state is normalised."""

    @abstractmethod
    def _resize(self, images: Tensor, size: tuple[int, int]) -> Tensor:
        """Takes and gives [B, 3, height, width], between 0 and 1."""

    def _images(self, camera: str, images: list[np.ndarray | None]) -> Tensor:
        """Between -1 and 1. They travel as bytes, and the device scales them."""
        height, width = self.image_size or self.folder.cameras[camera][:2]
        by_shape = defaultdict[tuple[int, ...], dict[int, np.ndarray]](dict)
        for row, image in enumerate(images):
            if image is not None:
                by_shape[image.shape][row] = image
        batch = torch.zeros(len(images), 3, height, width, dtype=self.dtype, device=self.device)
        for alike in by_shape.values():
            sent = self._sent({"rows": [*alike], "pixels": np.stack([*alike.values()])})
            pixels = sent["pixels"].permute(0, 3, 1, 2) / 255
            if pixels.shape[2:] != (height, width):
                pixels = self._resize(pixels, (height, width))
            batch[sent["rows"]] = (2 * pixels - 1).to(batch.dtype)
        return batch

    def _cameras(self, inputs: Batch) -> list[Tensor]:
        """The images of each camera that any row has, in the order of `has_camera`."""
        return [inputs[key] for key in self.folder.cameras if key in inputs]

    def _sent(self, arrays: dict[str, Any]) -> Batch:
        device = self.device
        return {name: send(torch.as_tensor(values), device) for name, values in arrays.items()}
