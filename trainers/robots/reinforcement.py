"""GRPO's and PPO's loss: the clipped ratio of the executed actions, and a value head's error."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...data.robots.episodes import Decision
from ...runtime.device import send
from ..algorithms import losses
from ..metrics.sums import LossSums, summed
from .learner import RobotLearner


@dataclass
class Choice:
    """A decision, as an update sees it."""

    decision: Decision
    instruction: str
    advantage: float = 0.0
    old_logprobs: np.ndarray | None = None
    """The trainer's, before the batch's first update. In that update they need not be known."""
    old_value: float = 0.0
    target: float = 0.0
    """The return that the value head should have predicted."""


class ReinforcedLearner(RobotLearner):
    _blank: Choice
    """What a rank without data runs, to keep in step with the others."""

    @torch.no_grad()
    def appraise(self, batch: list[Choice]) -> list[tuple[np.ndarray, float]]:
        """The log-probs and the value of each, under the weights as they are."""
        self.tick()
        logprobs, values = self._score(batch or [self._blank])
        numbers = [0.0] * len(logprobs) if values is None else values.tolist()
        return list(zip(logprobs.cpu().numpy(), numbers, strict=True))[: len(batch)]

    def _check_networks(self) -> None:
        observation = dict(self.model.folder.blank_observation())
        with torch.no_grad():
            inputs = self.model.inputs([observation], [""])
            acted = self.engine(partial(self.model.act, inputs, [0], [True]))
        record = {name: rows[0] for name, rows in acted.record.items()}
        self._blank = Choice(Decision(observation, record, acted.log_probs[0], 1, 0.0, 0), "")

    def _loss(self, batch: list[Choice], divisor: int) -> tuple[Tensor, LossSums]:
        if not batch:
            return 0 * self._loss([self._blank], divisor)[0], LossSums()
        logprobs_BTA, values_B = self._score(batch)
        losses_B, totals = self._policy_loss(batch, logprobs_BTA)
        if values_B is not None:
            earlier, targets = self._stack([(each.old_value, each.target) for each in batch]).T
            errors_B = losses.value(values_B, earlier, targets, self.config.critic.clip)
            losses_B = losses_B + errors_B
            totals |= {"value_loss": errors_B, "value_mean": values_B}
        return summed(losses_B, divisor, **totals)

    def _policy_loss(self, batch: list[Choice], new: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Each decision's sum over its executed actions, and its metrics' means over them."""
        algorithm, steps = self.config.algorithm, self._stack([c.decision.steps for c in batch])
        is_executed = torch.arange(new.shape[1], device=self.device)[:, None] < steps[:, None, None]

        def total(values: Tensor) -> Tensor:
            return values.where(is_executed, 0).sum((1, 2))

        def ratio(logs: Tensor) -> Tensor:
            """An action keeps its own gradient, even where it has the ratio of its chunk."""
            if self.config.robot.ratio == "chunk":
                logs = total(logs.detach())[:, None, None] + (logs - logs.detach())
            return logs.where(is_executed, 0).clamp(max=losses.LARGEST_LOG).exp()

        is_first = batch[0].old_logprobs is None
        old = new.detach() if is_first else self._stack([each.old_logprobs for each in batch])
        gaps = old - self._stack([each.decision.logprobs for each in batch])
        advantages = self._stack([each.advantage for each in batch])[:, None, None]
        clipped, is_clipped = losses.clip(ratio(new - old), advantages, algorithm)
        metrics = {"clipped_share": is_clipped.float(), "logprob_gap": gaps.abs()}
        metrics["logprob_shift"] = (new - old).abs()
        means = {name: total(values) / (steps * new.shape[2]) for name, values in metrics.items()}
        return total(losses.bound(ratio(gaps), algorithm) * clipped), means

    def _score(self, batch: list[Choice]) -> tuple[Tensor, Tensor | None]:
        decisions = [each.decision for each in batch]
        seen = [{key: np.asarray(a) for key, a in each.observation.items()} for each in decisions]
        inputs = self.model.inputs(seen, [each.instruction for each in batch])
        names = decisions[0].record
        record = {name: np.stack([np.asarray(d.record[name]) for d in decisions]) for name in names}
        return self.engine(partial(self.model.score, inputs, record))

    def _stack(self, values: list) -> Tensor:
        return send(torch.from_numpy(np.array(values, np.float32)), self.device)
