"""A model of transformers, as a function from a micro-batch to its completions' log-probs."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from ...config.schema import Config
from ...models.families import family_of
from ...models.loading import (
    decoder_layers,
    has_packed_attention,
    keep_logits_in_fp32,
    set_packed_attention,
)
from ...models.vision import vision_of_run
from ...models.vision.embedding import Embedder, Shown
from ...runtime.device import compiles
from ..parallel.groups import ALONE, Groups
from . import packing
from .batching import MicroBatch, completions_of, without_replay
from .head import Head, kept_ids, read_logits
from .layers import attention, recurrence  # noqa: F401 (`attention` registers itself)
from .layers.routing import Routing
from .layers.splitting import SplitLayers
from .layers.stack import Stack
from .sharing import Places, filled_up


class Network(torch.nn.Module):
    """Runs a model's decoder on a micro-batch: packed if its family allows, or else padded."""

    places: Places
    """Where the last pass predicted its T completion tokens. This rank computed P of them."""

    def __init__(
        self, model: Any, config: Config, device: torch.device, groups: Groups = ALONE
    ) -> None:
        super().__init__()
        self.model, self.device, trainer = model, device, config.trainer
        self.family, self.groups = family_of(model.config), groups
        self.packs = has_packed_attention(self.family.decoder(model))
        vision = vision_of_run(config, Path(model.name_or_path))
        self.embedder = Embedder(model, vision, trainer.zero_stage == 3) if vision else None
        self.routing = Routing(model, config, device)
        if self.packs:
            self.family.text.pack_recurrences(self.family.decoder(model), recurrence.PACKED)
        layers = decoder_layers(self.family.decoder(model))
        self.stack = Stack(layers, trainer, self.packs and compiles(config, device))
        Stack([layer for layer in decoder_layers(model) if layer not in layers], trainer)  # a tower
        self._split_layers = SplitLayers(groups, model)

    @property
    def compiles(self) -> bool:
        return self.stack.compiles

    @property
    def ordinary_ids(self) -> int:
        """The ids below this are ordinary tokens, and never the placeholder of an image."""
        return min(self.family.text.config.vocab_size // 2, 2000)

    @property
    def tree_costs(self) -> dict[str, Any]:
        """The fields of a `Tree` that say what this network keeps of it besides its tokens."""
        of_tower = self.family.feature_tokens * self.groups.row.size  # each rank runs all of it
        return {"feature_tokens": of_tower, "state_tokens": self.family.state_tokens}

    def targets(self, batch: MicroBatch) -> torch.Tensor:
        token_ids = [completion.token_ids for completion in completions_of(batch)]
        return packing.upload(token_ids, np.int64, self.device)

    def outputs(self, batch: MicroBatch) -> torch.Tensor:
        """A vector for each completion token, by which `agreement` judges the network."""
        outputs_PD = self._own_outputs(batch)
        return self.places.join(outputs_PD)

    @torch.no_grad()
    def plain_outputs(self, token_ids: np.ndarray, count: int) -> torch.Tensor:
        """The same for the last `count` tokens of one sequence, by transformers' own pass."""
        ids_1L = packing.upload([token_ids], np.int64, self.device)[None]
        self.routing.prepare_plain()
        if self.packs:
            set_packed_attention(self.model, False)
        with self.stack.uncompiled(), self._split_layers.on_whole_rows():
            outputs_1LD = self._plain_pass(ids_1L, count)
        if self.packs:
            set_packed_attention(self.model, True)
        return outputs_1LD[0, -count:]

    def stop_packing(self) -> None:
        """From now on, batches are padded and run uncompiled, as transformers runs them."""
        set_packed_attention(self.model, False)
        self.packs = self.stack.compiles = False

    def _own_outputs(self, batch: MicroBatch) -> torch.Tensor:
        return self._hidden(batch)

    def _plain_pass(self, ids_1L: torch.Tensor, count: int) -> torch.Tensor:
        return self.family.decoder(self.model)(input_ids=ids_1L, use_cache=False).last_hidden_state

    def _hidden(self, batch: MicroBatch) -> torch.Tensor:
        """Return the hidden states, P by D, at this rank's `places`."""
        layers = self.family.decoder(self.model)
        if not self.packs:
            inputs, wanted_BK = self._padded(batch)
            hidden_BLD = layers(**inputs, use_cache=False).last_hidden_state
            return hidden_BLD[:, -wanted_BK.shape[1] :][wanted_BK]
        count, group = sum(len(c.token_ids) for c in completions_of(batch)), self.groups.row
        inputs, blocks = self._embedded(batch := filled_up(batch, group.size))
        width = self.family.text.convolution_width
        row = packing.pack(batch, self.device, self.model.dtype, width, blocks, self.groups)
        inputs = inputs or {
            "input_ids": row.token_ids_N[None],
            "position_ids": row.positions_N[None],
        }
        self.places = Places(row.predictors_T[:count], len(row.token_ids_N), group, self.device)
        self.routing.prepare(batch, self.places)
        hidden_1ND = layers(**inputs, segments=row.segments, use_cache=False).last_hidden_state
        return self.places.pick(hidden_1ND.squeeze(0))

    def _embedded(self, batch: MicroBatch) -> tuple[dict[str, Any], packing.Blocks | None]:
        """In a run with images, the decoder's inputs for a packed row, and where they are."""
        if not self.embedder:
            return {}, None
        rows = [
            Shown(t.pictures, t.prompt_ids[:-1], [b.inputs for b in t.branches()]) for t in batch
        ]
        inputs, spans = self.embedder.packed(rows, self.groups.row.index, self.groups.row.size)
        only_sliding = "full_attention" not in self.embedder.family.two_way_layers
        return inputs, packing.Blocks(spans, only_sliding) if spans else None

    def _padded(self, batch: MicroBatch) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        """Return the model's inputs with a row for each branch, and a mask of the positions that
        predict a completion token. Padding is on the right, where causal attention never looks."""
        pairs = [(tree, branch) for tree in batch for branch in tree.branches()]
        rows = [torch.from_numpy(np.append(t.prompt_ids[:-1], b.inputs)).long() for t, b in pairs]
        ids_BL = pad_sequence(rows, batch_first=True)
        wanted_BL = torch.zeros(ids_BL.shape, dtype=torch.bool)
        for index, (tree, branch) in enumerate(pairs):
            wanted_BL[index, len(tree.prompt_ids) - 1 + branch.predictors] = True
        self.places = Places(np.flatnonzero(wanted_BL), ids_BL.numel(), ALONE.row, self.device)
        self.routing.prepare(batch, self.places, width=ids_BL.shape[1])
        inputs = {"input_ids": ids_BL.to(self.device)}
        if self.embedder:
            inputs = self.embedder.padded(ids_BL.numpy(), [tree.pictures for tree, _ in pairs])
        # Only the last K positions predict a completion token in any row.
        skipped = min(len(tree.prompt_ids) for tree in batch) - 1
        return inputs, wanted_BL[:, skipped:].to(self.device)


class Policy(Network):
    """Gives the log-probs of a micro-batch's T completion tokens, at the sampling temperature."""

    def __init__(
        self, model: Any, config: Config, device: torch.device, groups: Groups = ALONE
    ) -> None:
        super().__init__(model, config, device, groups)
        self.temperature = config.rollout.temperature
        trainer = config.trainer
        if trainer.fp32_head:
            keep_logits_in_fp32(model)
        if self.packs:
            frugal, cap = trainer.activation_checkpointing == 1, self.family.logit_cap
            head = Head(self.temperature, cap, trainer.fp32_head, frugal, self.compiles)
            output = model.get_output_embeddings()
            plain = output.forward

            # Inside the module's own call, which is when ZeRO-3 gathers its weight.
            def forward(hidden: torch.Tensor, *targets: torch.Tensor | None) -> torch.Tensor:
                return head(output.weight, hidden, *targets) if targets else plain(hidden)

            output.forward = forward

    def forward(self, batch: MicroBatch) -> torch.Tensor:
        if not self.packs:
            return self.read(batch, {}, entropy=False)["logprobs"]
        hidden_PD, head = self._hidden(batch), self.model.get_output_embeddings()
        return self.places.join(head(hidden_PD, *self._own_targets(batch)))

    def read(
        self, batch: MicroBatch, ids: dict[str, torch.Tensor], entropy: bool
    ) -> dict[str, torch.Tensor]:
        """Like `forward`, but by way of all logits. See `read_logits`."""
        logits_PV = self.logits(batch)
        own_ids = {name: self.places.take(each) for name, each in ids.items()}
        return self.read_own(batch, logits_PV, own_ids, entropy)

    def read_own(
        self,
        batch: MicroBatch,
        logits_PV: torch.Tensor,
        ids: dict[str, torch.Tensor],
        entropy: bool,
    ) -> dict[str, torch.Tensor]:
        """Like `read`, from the last pass's `logits`, and with `ids` for this rank's places."""
        targets_P, kept_PK = self._own_targets(batch)
        found = read_logits(logits_PV, targets_P, self.temperature, ids, entropy, kept_PK)
        return {name: self.places.join(each) for name, each in found.items()}

    def logits(self, batch: MicroBatch) -> torch.Tensor:
        """Return all logits at this rank's `places`."""
        if self.packs:
            return self.model.get_output_embeddings()(self._hidden(batch), None)
        if self.embedder:
            return self.embedder.logits(self._hidden(batch))
        inputs, wanted_BK = self._padded(batch)
        kept = wanted_BK.shape[1]
        logits_BKV = self.model(**inputs, use_cache=False, logits_to_keep=kept).logits
        return logits_BKV[:, -kept:][wanted_BK]

    def _own_targets(self, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor | None]:
        return self.places.take(self.targets(batch)), self.places.take(kept_ids(batch, self.device))

    def _own_outputs(self, batch: MicroBatch) -> torch.Tensor:
        return self.logits(batch)

    def _plain_pass(self, ids_1L: torch.Tensor, count: int) -> torch.Tensor:
        return self.model(input_ids=ids_1L, use_cache=False, logits_to_keep=count).logits


class Scorer(Network):
    """A critic or a reward model, which scores the text before each completion token."""

    def forward(self, batch: MicroBatch) -> torch.Tensor:
        scores_P1 = self.model.score(self._hidden(without_replay(batch)))
        return self.places.join(scores_P1.squeeze(1).float())
