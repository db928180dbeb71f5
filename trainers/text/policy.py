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
from ...runtime.device import compiler_works
from . import packing
from .batching import MicroBatch, completions_of, without_replay
from .head import Head, kept_ids, read_logits
from .layers import attention, recurrence  # noqa: F401 (`attention` registers itself)
from .layers.routing import Routing
from .layers.stack import Stack


class Network(torch.nn.Module):
    """Runs a model's decoder on a micro-batch: packed if its family allows, or else padded."""

    def __init__(self, model: Any, config: Config, device: torch.device) -> None:
        super().__init__()
        self.model, self.device, trainer = model, device, config.trainer
        self.family = family_of(model.config)
        self.packs = has_packed_attention(self.family.decoder(model))
        vision = vision_of_run(config, Path(model.name_or_path))
        self.embedder = Embedder(model, vision, trainer.zero_stage == 3) if vision else None
        self.routing = Routing(model, config, device)
        if self.packs:
            self.family.text.pack_recurrences(self.family.decoder(model), recurrence.PACKED)
        is_wanted = device.type == "cuda" if trainer.compile is None else trainer.compile
        layers = decoder_layers(self.family.decoder(model))
        self.stack = Stack(layers, trainer, self.packs and is_wanted and compiler_works(device))
        Stack([layer for layer in decoder_layers(model) if layer not in layers], trainer)  # a tower

    @property
    def compiles(self) -> bool:
        return self.stack.compiles

    @property
    def tree_costs(self) -> dict[str, Any]:
        """The fields of a `Tree` that say what this network keeps of it besides its tokens."""
        family = self.family
        return {"feature_tokens": family.feature_tokens, "state_tokens": family.state_tokens}

    def targets(self, batch: MicroBatch) -> torch.Tensor:
        token_ids = [completion.token_ids for completion in completions_of(batch)]
        return packing.upload(token_ids, np.int64, self.device)

    def outputs(self, batch: MicroBatch) -> torch.Tensor:
        """A vector for each completion token, by which `agreement` judges the network."""
        return self._hidden(batch)

    @torch.no_grad()
    def plain_outputs(self, token_ids: np.ndarray, count: int) -> torch.Tensor:
        """The same for the last `count` tokens of one sequence, by transformers' own pass."""
        ids_1L = packing.upload([token_ids], np.int64, self.device)[None]
        self.routing.prepare_plain()
        if self.packs:
            set_packed_attention(self.model, False)
        with self.stack.uncompiled():
            outputs_1LD = self._plain_pass(ids_1L, count)
        if self.packs:
            set_packed_attention(self.model, True)
        return outputs_1LD[0, -count:]

    def stop_packing(self) -> None:
        """From now on, batches are padded and run uncompiled, as transformers runs them."""
        set_packed_attention(self.model, False)
        self.packs = self.stack.compiles = False

    def _plain_pass(self, ids_1L: torch.Tensor, count: int) -> torch.Tensor:
        return self.family.decoder(self.model)(input_ids=ids_1L, use_cache=False).last_hidden_state

    def _hidden(self, batch: MicroBatch) -> torch.Tensor:
        """Return the hidden states, T by D, of the token before each completion token."""
        layers = self.family.decoder(self.model)
        if not self.packs:
            inputs, wanted_BK = self._padded(batch)
            hidden_BLD = layers(**inputs, use_cache=False).last_hidden_state
            return hidden_BLD[:, -wanted_BK.shape[1] :][wanted_BK]
        inputs, blocks = self._embedded(batch)
        width = self.family.text.convolution_width
        row = packing.pack(batch, self.device, self.model.dtype, width, blocks)
        inputs = inputs or {
            "input_ids": row.token_ids_N[None],
            "position_ids": row.positions_N[None],
        }
        self.routing.prepare(batch, row.predictors_T)
        hidden_1ND = layers(**inputs, segments=row.segments, use_cache=False).last_hidden_state
        return hidden_1ND.squeeze(0).index_select(0, row.predictors_T)

    def _embedded(self, batch: MicroBatch) -> tuple[dict[str, Any], packing.Blocks | None]:
        """In a run with images, the decoder's inputs for a packed row, and where they are."""
        if not self.embedder:
            return {}, None
        inputs, spans = self.embedder.packed(
            [Shown(t.pictures, t.prompt_ids[:-1], [b.inputs for b in t.branches()]) for t in batch]
        )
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
        places_T = wanted_BL.flatten().nonzero().squeeze(1).to(self.device)
        self.routing.prepare(batch, places_T, width=ids_BL.shape[1])
        inputs = {"input_ids": ids_BL.to(self.device)}
        if self.embedder:
            inputs = self.embedder.padded(ids_BL.numpy(), [tree.pictures for tree, _ in pairs])
        # Only the last K positions predict a completion token in any row.
        skipped = min(len(tree.prompt_ids) for tree in batch) - 1
        return inputs, wanted_BL[:, skipped:].to(self.device)


class Policy(Network):
    """Gives the log-probs of a micro-batch's T completion tokens, at the sampling temperature."""

    def __init__(self, model: Any, config: Config, device: torch.device) -> None:
        super().__init__(model, config, device)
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
        targets_T, kept_TK = self.targets(batch), kept_ids(batch, self.device)
        return self.model.get_output_embeddings()(self._hidden(batch), targets_T, kept_TK)

    def read(
        self, batch: MicroBatch, ids: dict[str, torch.Tensor], entropy: bool
    ) -> dict[str, torch.Tensor]:
        """Like `forward`, but by way of all logits. See `read_logits`."""
        targets_T, kept_TK = self.targets(batch), kept_ids(batch, self.device)
        return read_logits(self.logits(batch), targets_T, self.temperature, ids, entropy, kept_TK)

    def logits(self, batch: MicroBatch) -> torch.Tensor:
        if self.packs:
            return self.model.get_output_embeddings()(self._hidden(batch), None)
        if self.embedder:
            return self.embedder.logits(self._hidden(batch))
        inputs, wanted_BK = self._padded(batch)
        kept = wanted_BK.shape[1]
        logits_BKV = self.model(**inputs, use_cache=False, logits_to_keep=kept).logits
        return logits_BKV[:, -kept:][wanted_BK]

    def outputs(self, batch: MicroBatch) -> torch.Tensor:
        return self.logits(batch)

    def _plain_pass(self, ids_1L: torch.Tensor, count: int) -> torch.Tensor:
        return self.model(input_ids=ids_1L, use_cache=False, logits_to_keep=count).logits


class Scorer(Network):
    """A critic or a reward model, which scores the text before each completion token."""

    def forward(self, batch: MicroBatch) -> torch.Tensor:
        return self.model.score(self._hidden(without_replay(batch))).squeeze(1).float()
