"""One rank's model and optimizer under DeepSpeed. All ranks call each method together."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import deepspeed
import numpy as np
import torch
import torch.distributed as dist

from ..config.device import compute_dtype
from ..config.schema import Config
from ..data.trained_weights import CRITIC
from .batching import MicroBatch, filler, split_rows
from .flops import Flops
from .networks import Teachers, Trained, load_frozen
from .objective import make_objective
from .packing import has_flash
from .tokens import Tokens

_BUCKET_ELEMENTS = 100_000_000
_FEWEST_TOKENS, _USUAL_TOKENS, _MOST_TOKENS = 1024, 8192, 49152
_HEADROOM = 0.85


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
        settings = deepspeed_settings(config, dtype, self._rounds_weights)
        # Or DeepSpeed tries the compiler on every op, and on CPUs builds one for half a minute.
        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
        deepspeed.init_distributed(dist.get_backend())
        self.networks = Trained(config, model, dtype, settings, device)
        self.model, self.packs = self.networks.main.model, self.networks.main.packs
        self.objective, self.flops = make_objective(config), Flops(self.model)
        needs_copy = config.algorithm.needs_reference and not config.lora.rank
        self._reference = load_frozen(config, model, dtype, device) if needs_copy else None
        vocabulary = self.model.config.get_text_config().vocab_size
        is_taught = config.distill.teachers and not config.distill.nodes
        self._teachers = Teachers(config, dtype, device, vocabulary) if is_taught else None
        self.token_budget = config.trainer.micro_batch_tokens or _USUAL_TOKENS
        adamw = partial(torch.optim.AdamW, weight_decay=config.trainer.weight_decay, fused=True)
        self.optimizer = (make_optimizer or adamw)(self._parameter_groups())
        self.engine = deepspeed.initialize(
            model=self.networks.train(), optimizer=self.optimizer, config=settings
        )[0]
        self.idle_step()
        self.set_optimizer_steps(0)
        if config.trainer.zero_stage < 3:  # it linked the moments when only one group had any
            self.engine.optimizer._hp_optimizer_states_linked = False
            self.engine.optimizer._lazy_init_hp_params_optimizer_state()

    def parameters(self) -> dict[str, torch.Tensor]:
        return self.networks.named()

    def update(
        self, batches: list[MicroBatch], divisor: int, lr: float, only_critic: bool = False
    ) -> dict[str, float]:
        """One optimizer step on all ranks' summed loss over `divisor`. Returns this rank's sums."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"] * (group["of_critic"] or not only_critic)
        sums, routing = Counter[str](), self.networks.main.routing
        routing.begin_update(batches)
        for index, batch in enumerate(batches):
            self.tick()
            self.engine.set_gradient_accumulation_boundary(index == len(batches) - 1)
            routing.begin_batch(batch or self._filler, is_real=bool(batch))
            loss, metrics = self._loss(batch, divisor)
            routing.end_batch()
            # DeepSpeed averages gradients over ranks; the mean over all needs their sum.
            self.engine.backward(loss * dist.get_world_size(), scale_wrt_gas=False)
            self.engine.step()
            sums.update(metrics)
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

    def fit_micro_batches(self, gpu_bytes: int) -> None:
        """Set the token budget from what a small batch takes, unless the config has one."""
        dtype = next(self.model.parameters()).dtype
        is_linear = self.packs and has_flash(self.device, dtype)  # memory grows with tokens alone
        if self.config.trainer.micro_batch_tokens or not is_linear:
            return
        resting, forward = torch.cuda.memory_allocated(), []
        note = self.networks.register_forward_hook(
            lambda *_: forward.append(torch.cuda.max_memory_allocated())
        )
        peak = self.idle_step()["peak_bytes"]
        note.remove()
        self.set_optimizer_steps(0)
        tokens = sum(tree.tokens for tree in self._probe())
        more = (_HEADROOM * gpu_bytes - peak) / ((forward[0] - resting) / tokens)
        budget = torch.tensor(int(tokens + more), device=self.device)
        dist.all_reduce(budget, dist.ReduceOp.MIN)
        self.token_budget = int(budget.clamp(_FEWEST_TOKENS, _MOST_TOKENS))

    def optimizer_steps(self) -> int:
        return max(int(state["step"]) for state in self.optimizer.state.values())

    def set_optimizer_steps(self, steps: int) -> None:
        for state in self.optimizer.state.values():
            if "step" in state:
                state["step"].fill_(steps)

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


def deepspeed_settings(config: Config, dtype: str, rounds_weights: bool) -> dict[str, Any]:
    trainer = config.trainer
    zero: dict[str, Any] = {"stage": trainer.zero_stage, "reduce_bucket_size": _BUCKET_ELEMENTS}
    # In float32, ZeRO-3 keeps master weights apart from the model's only if they are offloaded.
    if trainer.offload_optimizer or (rounds_weights and trainer.zero_stage == 3):
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    return {
        "train_micro_batch_size_per_gpu": 1,  # unused: `update` marks the last micro-batch itself
        "gradient_clipping": trainer.max_grad_norm,
        "bf16": {"enabled": dtype == "bfloat16"},
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_optimization": zero,
        "timers": {"throughput": {"enabled": False}},  # it waits for the GPU at each micro-batch
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler on the node
    }
