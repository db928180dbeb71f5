"""A model of transformers, as a function from a micro-batch to its completions' log-probs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from ...config.schema import Config
from ...models.families import Family, family_of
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
from .batching import MicroBatch, completions_of
from .head import Head, read_logits
from .layers import attention, recurrence  # noqa: F401 (`attention` registers itself)
from .layers.routing import Routing

# Without this, that fusion would compile again for each range of token counts.
_COMPILER_OPTIONS = {"triton.mix_order_reduction_non_strict_mode": True}


class Network(torch.nn.Module):
    """Runs a model's decoder on a micro-batch: packed if its family allows, or else padded."""

    def __init__(self, model: Any, config: Config, device: torch.device) -> None:
        super().__init__()
        self.model, self.device, trainer = model, device, config.trainer
        self.family = family_of(model.config)
        self.packs = has_packed_attention(self.family.decoder(model))
        vision = vision_of_run(config, Path(model.name_or_path))
        self.embedder = Embedder(model, vision, trainer.zero_stage == 3) if vision else None
        self.routing = Routing(model, trainer.router_balance, device)
        if self.packs:
            self.family.text.pack_recurrences(self.family.decoder(model), recurrence.PACKED)
        if trainer.activation_checkpointing:
            model.gradient_checkpointing_enable(_recomputation(self.family, trainer.zero_stage))
        if trainer.zero_stage == 3 and (trainer.activation_checkpointing or self.routing.layers):
            # Behind frozen embeddings, layers would be skipped, and experts released too early.
            model.enable_input_require_grads()
        by_default = device.type == "cuda" and trainer.zero_stage != 3 and not self.routing.layers
        is_wanted = self.packs and (by_default if trainer.compile is None else trainer.compile)
        self.compiles = is_wanted and compiler_works(device)
        self._layers = decoder_layers(self.family.decoder(model))
        self._written = [layer.forward for layer in self._layers]
        if self.compiles:
            self._use_forwards(_compiled(self._written))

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
        if self.packs:
            set_packed_attention(self.model, False)
        with self.uncompiled():
            outputs_1LD = self._plain_pass(ids_1L, count)
        if self.packs:
            set_packed_attention(self.model, True)
        return outputs_1LD[0, -count:]

    @contextmanager
    def uncompiled(self) -> Iterator[None]:
        """Within this block, the layers run as they are written."""
        before = [layer.forward for layer in self._layers]
        self._use_forwards(self._written)
        yield
        self._use_forwards(before)

    def stop_packing(self) -> None:
        """From now on, batches are padded and run uncompiled, as transformers runs them."""
        set_packed_attention(self.model, False)
        self._use_forwards(self._written)
        self.packs = self.compiles = False

    def _use_forwards(self, forwards: list[Any]) -> None:
        for layer, forward in zip(self._layers, forwards, strict=True):
            layer.forward = forward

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
        self.routing.places_T = row.predictors_T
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
        self.routing.places_T = wanted_BL.flatten().nonzero().squeeze(1).to(self.device)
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
            frugal, cap = bool(trainer.activation_checkpointing), self.family.logit_cap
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
        targets_T = self.targets(batch)
        return self.model.get_output_embeddings()(self._hidden(batch), targets_T)

    def read(
        self, batch: MicroBatch, ids: dict[str, torch.Tensor], entropy: bool
    ) -> dict[str, torch.Tensor]:
        """Like `forward`, but by way of all logits. See `read_logits`."""
        return read_logits(self.logits(batch), self.targets(batch), self.temperature, ids, entropy)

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
        return self.model.score(self._hidden(batch)).squeeze(1).float()


def _recomputation(family: Family, zero_stage: int | None) -> dict[str, Any]:
    """The options of `torch.utils.checkpoint`."""
    if zero_stage != 3:
        return {"use_reentrant": False}
    if not family.layers_share_keys:
        return {"use_reentrant": True}  # the other kind recomputes in the midst of ZeRO-3's hooks
    # The reentrant kind would lose the gradient of the shared keys. The other is safe here, since
    # these layers end in a product without weights, whose backward pass starts the recomputation.
    # It must not compare shapes, which sharding changes, nor stop before the hooks have run.
    return {"use_reentrant": False, "determinism_check": "none", "early_stop": False}


def _compiled(forwards: list[Any]) -> list[Any]:
    """All layers of a kind share the same compiled code, for any number of tokens."""
    torch._dynamo.config.suppress_errors = True  # a layer that cannot be traced warns, and runs
    torch._dynamo.config.recompile_limit = 32  # Gemma 4 has six kinds of layer
    known = torch._inductor.list_options()
    options: dict[str, Any] = {name: v for name, v in _COMPILER_OPTIONS.items() if name in known}
    return [torch.compile(forward, dynamic=True, options=options) for forward in forwards]
