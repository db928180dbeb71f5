"""The `Learner` of a language model: its networks, and the loss of a micro-batch of trees."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...config.buffers import USUAL_TOKENS
from ...models.lora.layers import as_reference
from ...models.trained_weights import trained_weights
from ..algorithms.objective import make_objective
from ..algorithms.tokens import Tokens
from ..metrics.flops import Flops
from ..metrics.sums import LossSums
from ..parallel import zero
from ..parallel.learner import Learner
from .agreement import confirm
from .batching import MicroBatch, filler, split_rows, without_replay
from .networks import Frozen, Teachers, Trained


class TextLearner(Learner):
    """Besides the policy, it may hold a critic, a reference and teachers."""

    networks: Trained

    def _build(self, folder: Path, dtype: str, settings: dict[str, Any], resumes: bool) -> Trained:
        config, device, groups = self.config, self.device, self.mesh.groups
        networks = Trained(config, folder, dtype, settings, device, resumes, groups)
        self.model, self.packs = networks.main.model, networks.main.packs
        self.tree_costs = networks.main.tree_costs
        self.objective, self.flops = make_objective(config), Flops(self.model)
        needs_copy = trained_weights(config).needs_reference_copy
        self._reference = Frozen(config, folder, dtype, device, groups) if needs_copy else None
        if self._reference and (embedder := networks.main.embedder):
            embedder.share_with(self._reference.policy.embedder)
        vocabulary = self.model.config.get_text_config().vocab_size
        is_taught = config.distill.teachers and not config.distill.nodes
        self._teachers = Teachers(config, dtype, device, vocabulary, groups) if is_taught else None
        self.token_budget = (config.trainer.micro_batch_tokens or USUAL_TOKENS) * groups.row.size
        return networks

    def describe(self) -> str:
        return f"{'packed' if self.packs else 'padded'}, of up to {self.token_budget} tokens"

    @torch.no_grad()
    def annotate(self, batch: MicroBatch, names: list[str]) -> list[dict[str, np.ndarray]]:
        """Run the named networks, and return their outputs for each completion of the batch."""
        inputs, found = batch or filler(), dict[str, torch.Tensor]()
        if "values" in names:
            found |= self.engine(inputs, {}, only="values")
        if "proximal" in names:
            found["proximal"] = self.engine(inputs, {}, only="logprobs")["logprobs"]
        if "reference" in names and self._reference:
            found["reference"] = self._reference(inputs)
        elif "reference" in names:
            with as_reference(self.networks.main.model):
                outputs = self.engine(without_replay(inputs), {}, only="logprobs")
                found["reference"] = outputs["logprobs"]
        if "teacher" in names and self._teachers:
            found |= self._teachers(inputs)
        return split_rows(batch, found, self.tick)

    def idle_step(self) -> None:
        self._filler = self._probe()
        super().idle_step()
        self._filler = filler()

    def published_dtype(self, name: str, tensor: torch.Tensor) -> torch.dtype:
        return self.model.layout.other_dtypes.get(name, super().published_dtype(name, tensor))

    def parameter_name(self, saved: str) -> str:
        return self.networks.main.family.parameter_name(saved)

    def unread(self) -> list[tuple[str, torch.Tensor]]:
        models = [network.model for network in self.networks.all()]
        return [
            (n, p) for model in models for n, p in model.named_parameters() if n in model.unread
        ]

    def _check_networks(self) -> None:
        for network in self.networks.all():
            self.tick()
            with zero.as_in_engine(network):
                if zero.on_any_rank(network.compiles):  # under ZeRO-3, a pass needs all ranks
                    network(self._probe())
                confirm(network, zero.on_any_rank)
        # A padded network would take far more memory for batches that were planned as packed.
        others = filter(None, [self._reference and self._reference.policy, self._teachers])
        self.packs = all(network.packs for network in (*self.networks.all(), *others))

    def _begin_part(self, batches: list[MicroBatch]) -> float:
        self.networks.main.routing.begin_update(batches, self.mesh)
        return sum(self.flops.of(tree) for batch in batches for tree in batch)

    def _end_update(self) -> dict[str, float]:
        return self.networks.main.routing.end_update(self.mesh)

    def _training_loss(self, batch: MicroBatch, divisor: int) -> tuple[torch.Tensor, LossSums]:
        routing = self.networks.main.routing
        routing.begin_batch(is_real=bool(batch))
        result = self._loss(batch, divisor)
        routing.end_batch()
        return result

    def _loss(self, batch: MicroBatch, divisor: int) -> tuple[torch.Tensor, LossSums]:
        if not batch:  # the other ranks need this one in every collective
            outputs = self.engine(self._filler, {}, self._reads_logits)
            return torch.stack([0 * output.sum() for output in outputs.values()]).sum(), LossSums()
        tokens = Tokens(batch, self.device)
        wanted = self.objective.wanted_ids(tokens)
        tokens.outputs = self.engine(batch, wanted, self.objective.needs_entropy)
        terms, totals, count = self.objective(tokens)
        loss = torch.stack([*terms.values()]).sum() / divisor
        losses = {"loss": loss.detach()}
        if len(terms) > 1:
            losses |= {f"loss/{name}": term.detach() / divisor for name, term in terms.items()}
        return loss, LossSums(losses, {name: t.detach() for name, t in totals.items()}, count)

    @property
    def _reads_logits(self) -> bool:
        """A filler does as a real micro-batch would, so that it measures the same memory."""
        distill, centres = self.config.distill, self.config.algorithm.score_centering
        return bool(self.objective.needs_entropy or centres or distill.loss == "jsd")

    def _probe(self) -> MicroBatch:
        """The first batch. On a GPU it is not tiny, since the compiler tunes for it."""
        if self.device.type != "cuda" or not self.packs:
            return filler()
        size = 121 + 10 * self.tree_costs["state_tokens"]
        trees = max(1, min(17, self.token_budget // size))
        return filler(trees, branches=8, length=15, ids=self.networks.main.ordinary_ids)
