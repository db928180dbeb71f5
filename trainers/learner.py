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
from .batching import MicroBatch, filler
from .flops import Flops
from .objective import policy_loss
from .packing import has_flash, upload
from .policy import Policy, load_model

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
        make_optimizer: Callable[[Iterable[torch.Tensor]], torch.optim.Optimizer] | None = None,
    ) -> None:
        self.config, self.device, self.tick = config, device, tick
        self.stored_dtype: torch.dtype = getattr(torch, stored_dtype)
        dtype = compute_dtype(config, device.type == "cuda")
        self._rounds_weights = dtype == "float32" != stored_dtype
        settings = deepspeed_settings(config, dtype, self._rounds_weights)
        # Or DeepSpeed tries the compiler on every op, and on CPUs builds one for half a minute.
        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
        deepspeed.init_distributed(dist.get_backend())
        self.model = load_model(model, dtype, settings)
        self.policy, self.flops = Policy(self.model, config, device), Flops(self.model)
        self.packs = self.policy.packs
        self.token_budget = config.trainer.micro_batch_tokens or _USUAL_TOKENS
        adamw = partial(torch.optim.AdamW, weight_decay=config.trainer.weight_decay, fused=True)
        self.optimizer = (make_optimizer or adamw)(self.parameters().values())
        self.engine = deepspeed.initialize(
            model=self.policy.train(), optimizer=self.optimizer, config=settings
        )[0]
        self.idle_step()
        self.set_optimizer_steps(0)

    def parameters(self) -> dict[str, torch.Tensor]:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def update(self, batches: list[MicroBatch], tokens: int, lr: float) -> dict[str, float]:
        """One optimizer step on the mean loss of `tokens` tokens. Returns this rank's sums."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        sums: Counter[str] = Counter()
        for index, batch in enumerate(batches):
            self.tick()
            self.engine.set_gradient_accumulation_boundary(index == len(batches) - 1)
            loss, metrics = self._loss(batch or filler())
            # DeepSpeed averages gradients over ranks; the token mean needs their sum.
            self.engine.backward(loss * dist.get_world_size() / tokens, scale_wrt_gas=False)
            self.engine.step()
            sums.update({name: total * bool(batch) for name, total in metrics.items()})
        if self._rounds_weights:
            self._round_weights()
        return {name: float(total) for name, total in sums.items()} | {
            "flops": sum(self.flops.of(tree) for batch in batches for tree in batch),
            "peak_bytes": self._take_peak_bytes(),
            "grad_norm": float(self.engine.get_global_grad_norm() or 0),
            "skipped": not self.engine.was_step_applied(),  # the gradient was not finite
        }

    def idle_step(self) -> dict[str, float]:
        """Changes no weight. It creates the optimizer's state, and copies the master weights to
        the model, for neither of which DeepSpeed has a call."""
        return self.update([self._probe()], tokens=1, lr=0.0)

    def fit_micro_batches(self, gpu_bytes: int) -> None:
        """Set the token budget from what a small batch takes, unless the config has one."""
        dtype = next(self.model.parameters()).dtype
        is_linear = self.packs and has_flash(self.device, dtype)  # memory grows with tokens alone
        if self.config.trainer.micro_batch_tokens or not is_linear:
            return
        resting, forward = torch.cuda.memory_allocated(), []
        note = self.policy.register_forward_hook(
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

    def _loss(self, batch: MicroBatch) -> tuple[torch.Tensor, dict[str, Any]]:
        completions = [each for tree in batch for each in tree.completions]
        advantages = [np.full(len(each.token_ids), each.advantage) for each in completions]
        logprobs_T = self.engine(batch)
        loss, metrics = policy_loss(
            logprobs_T,
            upload([each.sampler_logprobs for each in completions], np.float32, self.device),
            upload(advantages, np.float32, self.device),
            self.config.algorithm,
        )
        return loss, {"loss": loss.detach(), "tokens": len(logprobs_T), **metrics}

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
        for parameter in self.model.parameters():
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
