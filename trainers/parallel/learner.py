"""One rank's model and optimizer under DeepSpeed. All ranks call each method together."""

import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import deepspeed
import numpy as np
import torch
import torch.distributed as dist

from ...config.buffers import USUAL_TOKENS
from ...config.schema import Config
from ...models.trained_weights import CRITIC, trained_weights
from ...runtime.device import compute_dtype
from ..algorithms.objective import make_objective
from ..algorithms.tokens import Tokens
from ..metrics.flops import Flops
from ..text.batching import MicroBatch, filler, split_rows
from ..text.networks import Frozen, Teachers, Trained
from . import zero


class Learner:
    def __init__(
        self,
        config: Config,
        model: Path,
        stored_dtype: str,
        device: torch.device,
        tick: Callable[[], None] = lambda: None,
        make_optimizer: Callable[[Iterable[Any]], torch.optim.Optimizer] | None = None,
    ) -> None:
        self.config, self.device, self.tick = config, device, tick
        self.stored_dtype: torch.dtype = getattr(torch, stored_dtype)
        dtype = compute_dtype(config, device.type == "cuda")
        self._rounds_weights = dtype == "float32" != stored_dtype
        settings = zero.training_settings(config, dtype, self._rounds_weights)
        zero.start_deepspeed()
        self.networks = Trained(config, model, dtype, settings, device)
        self.model, self.packs = self.networks.main.model, self.networks.main.packs
        self.objective, self.flops = make_objective(config), Flops(self.model)
        needs_copy = trained_weights(config).needs_reference_copy
        self._reference = Frozen(config, model, dtype, device) if needs_copy else None
        vocabulary = self.model.config.get_text_config().vocab_size
        is_taught = config.distill.teachers and not config.distill.nodes
        self._teachers = Teachers(config, dtype, device, vocabulary) if is_taught else None
        self.token_budget = config.trainer.micro_batch_tokens or USUAL_TOKENS
        adamw = partial(torch.optim.AdamW, weight_decay=config.trainer.weight_decay, fused=True)
        self.optimizer = (make_optimizer or adamw)(self._parameter_groups())
        self.engine = deepspeed.initialize(
            model=self.networks.train(), optimizer=self.optimizer, config=settings
        )[0]
        stage, ranks = self.engine.zero_optimization_stage(), dist.get_world_size()
        if stage == 2 and ranks > 1:
            zero.ReductionOrder(self.engine.optimizer, self.networks.in_backward_order())
        self._can_give_up_forward = ranks > 1 and stage < 3
        self.has_changed = False
        """The optimizer has begun to change the weights since a caller last cleared this."""
        self.idle_step()
        self.set_optimizer_steps(0)
        if stage < 3:  # it linked the moments when only one group had any
            self.engine.optimizer._hp_optimizer_states_linked = False
            self.engine.optimizer._lazy_init_hp_params_optimizer_state()

    def parameters(self) -> dict[str, torch.Tensor]:
        return self.networks.named()

    def update(
        self, batches: list[MicroBatch], divisor: int, lr: float, only_critic: bool = False
    ) -> dict[str, float]:
        """One optimizer step on all ranks' summed loss over `divisor`. Returns this rank's sums.

        If any rank's `ran_out` of memory, nothing has changed.
        """
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"] * (group["of_critic"] or not only_critic)
        sums, routing = Counter[str](), self.networks.main.routing
        had_changed = self.has_changed
        routing.begin_update(batches)
        for index, batch in enumerate(batches):
            self.tick()
            self.engine.set_gradient_accumulation_boundary(is_last := index == len(batches) - 1)
            loss, metrics = self._forward([] if sums["ran_out"] else batch, divisor)
            # DeepSpeed averages gradients over ranks; the mean over all needs their sum.
            self.engine.backward(loss * dist.get_world_size(), scale_wrt_gas=False)
            self.has_changed |= is_last
            self.engine.step()
            sums.update(metrics)
        self.has_changed = had_changed or self.engine.was_step_applied()
        if self._rounds_weights:
            self._round_weights()
        return {name: float(total) for name, total in sums.items()} | {
            **routing.end_update(),
            "flops": sum(self.flops.of(tree) for batch in batches for tree in batch),
            "peak_bytes": self._take_peak_bytes(),
            "grad_norm": float(self.engine.get_global_grad_norm() or 0),
            "skipped": not self.engine.was_step_applied(),  # the gradient was not finite
        }

    @torch.no_grad()
    def measure(self, batches: list[MicroBatch]) -> dict[str, float]:
        sums: Counter[str] = Counter()
        for batch in batches:
            self.tick()
            sums.update(self._loss(batch, 1)[1])
        return {name: float(total) for name, total in sums.items()}

    @torch.no_grad()
    def annotate(self, batch: MicroBatch, names: list[str]) -> list[dict[str, np.ndarray]]:
        own, found = batch or filler(), dict[str, torch.Tensor]()
        if "values" in names:
            found |= self.engine(own, {}, only="values")
        if "proximal" in names:
            found["proximal"] = self.engine(own, {}, only="logprobs")["logprobs"]
        if "reference" in names and self._reference:
            found["reference"] = self._reference(own)
        elif "reference" in names:
            with self.networks.without_adapter():
                found["reference"] = self.engine(own, {}, only="logprobs")["logprobs"]
        if "teacher" in names and self._teachers:
            found |= self._teachers(own)
        return split_rows(batch, found, self.tick)

    def idle_step(self) -> dict[str, float]:
        """Changes no weight. It creates the optimizer's state, and copies the master weights to
        the model, for neither of which DeepSpeed has a call."""
        self._filler = self._probe()
        sums = self.update([[]], divisor=1, lr=0.0)
        self._filler = filler()
        return sums

    def optimizer_steps(self) -> int:
        return max(int(state["step"]) for state in self.optimizer.state.values())

    def set_optimizer_steps(self, steps: int) -> None:
        for state in self.optimizer.state.values():
            if "step" in state:
                state["step"].fill_(steps)

    def _forward(self, batch: MicroBatch, divisor: int) -> tuple[torch.Tensor, dict[str, Any]]:
        """Below ZeRO-3 a forward pass involves no other rank. So one that runs out of memory in it
        can still join the others' backward pass, with a gradient that makes all skip the update."""
        routing = self.networks.main.routing
        try:
            routing.begin_batch(batch or self._filler, is_real=bool(batch))
            result = self._loss(batch, divisor)
            routing.end_batch()
            return result
        except torch.OutOfMemoryError:
            if not (batch and self._can_give_up_forward):
                raise
            traceback.print_exc()
        return self._forward([], divisor)[0] * torch.nan, {"ran_out": 1}

    def _loss(self, batch: MicroBatch, divisor: int) -> tuple[torch.Tensor, dict[str, Any]]:
        if not batch:  # the other ranks need this one in every collective
            outputs = self.engine(self._filler, {}, self._reads_logits)
            return torch.stack([0 * each.sum() for each in outputs.values()]).sum(), {}
        tokens = Tokens(batch, self.device)
        wanted = self.objective.wanted_ids(tokens)
        tokens.outputs = self.engine(batch, wanted, self.objective.needs_entropy)
        terms, metrics = self.objective(tokens)
        loss = torch.stack([*terms.values()]).sum() / divisor
        metrics |= {f"loss/{n}": term / divisor for n, term in terms.items() if len(terms) > 1}
        return loss, {n: torch.as_tensor(m).detach() for n, m in (metrics | {"loss": loss}).items()}

    @property
    def _reads_logits(self) -> bool:
        """A filler does as a real micro-batch would, so that it measures the same memory."""
        distill, centres = self.config.distill, self.config.algorithm.score_centering
        return bool(self.objective.needs_entropy or centres or distill.loss == "jsd")

    def _parameter_groups(self) -> list[dict[str, Any]]:
        groups: dict[tuple[float, bool], list[torch.Tensor]] = {}
        for name, parameter in self.parameters().items():
            kind = self.networks.lr_scale(name), name.startswith(CRITIC)
            groups.setdefault(kind, []).append(parameter)
        return [{"params": own, "lr_scale": s, "of_critic": c} for (s, c), own in groups.items()]

    def _probe(self) -> MicroBatch:
        """On a GPU it is not tiny, because the compiler tunes its kernels for the first batch."""
        if self.device.type != "cuda" or not self.packs:
            return filler()
        return filler(max(1, min(17, self.token_budget // 121)), branches=8, length=15)

    def _take_peak_bytes(self) -> int:
        if self.device.type != "cuda":
            return 0
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak

    def _round_weights(self) -> None:
        """Compute with the very values that workers get. The master weights keep all their bits."""
        for parameter in (each for each in self.model.parameters() if each.requires_grad):
            for tensor in (parameter.data, getattr(parameter, "ds_tensor", None)):
                if tensor is not None:
                    tensor.data.copy_(tensor.data.to(self.stored_dtype))
