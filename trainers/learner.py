"""One rank's model and optimizer under DeepSpeed. All ranks call each method together."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations import HfDeepSpeedConfig

from ..config.device import compute_dtype
from ..config.errors import Fatal
from ..config.schema import Config
from .batching import MicroBatch, collate
from .objective import policy_loss

_BUCKET_ELEMENTS = 100_000_000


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
        if config.trainer.activation_checkpointing:
            reentrant = config.trainer.zero_stage == 3  # the other kind rejects sharded weights
            self.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        adamw = partial(torch.optim.AdamW, weight_decay=config.trainer.weight_decay, fused=True)
        self.optimizer = (make_optimizer or adamw)(self.parameters().values())
        self.engine = deepspeed.initialize(
            model=self.model.train(), optimizer=self.optimizer, config=settings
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
            loss, metrics = policy_loss(
                self._logprobs(batch),
                torch.from_numpy(batch.sampler_logprobs_T).to(self.device),
                torch.from_numpy(batch.advantages_T).to(self.device),
                self.config.algorithm,
            )
            # DeepSpeed averages gradients over ranks; the token mean needs their sum.
            self.engine.backward(loss * dist.get_world_size() / tokens, scale_wrt_gas=False)
            self.engine.step()
            sums.update({"loss": loss.detach(), "tokens": len(batch.advantages_T), **metrics})
        if self._rounds_weights:
            self._round_weights()
        return {name: float(total) for name, total in sums.items()} | {
            "grad_norm": float(self.engine.get_global_grad_norm() or 0),
            "skipped": not self.engine.was_step_applied(),  # the gradient was not finite
        }

    def idle_step(self) -> None:
        """Changes no weight. It creates the optimizer's state, and copies the master weights to
        the model, for neither of which DeepSpeed has a call."""
        self.update([collate([])], tokens=1, lr=0.0)

    def optimizer_steps(self) -> int:
        return max(int(state["step"]) for state in self.optimizer.state.values())

    def set_optimizer_steps(self, steps: int) -> None:
        for state in self.optimizer.state.values():
            if "step" in state:
                state["step"].fill_(steps)

    def _logprobs(self, batch: MicroBatch) -> torch.Tensor:
        ids_BL = torch.from_numpy(batch.token_ids_BL).to(self.device)
        # Only the last K positions predict a completion token in any sequence.
        kept = ids_BL.shape[1] - max(1, int(batch.is_completion_BL.any(0).argmax()))
        wanted_BK = torch.from_numpy(batch.is_completion_BL[:, -kept:]).to(self.device)
        # Padding is on the right, where causal attention never looks: no mask is needed.
        output = self.engine(input_ids=ids_BL[:, :-1], use_cache=False, logits_to_keep=kept)
        logits_TV = output.logits[:, -kept:][wanted_BK].float() / self.config.rollout.temperature
        targets_T = ids_BL[:, -kept:][wanted_BK]
        return -torch.nn.functional.cross_entropy(logits_TV, targets_T, reduction="none")

    def _round_weights(self) -> None:
        """Compute with the very values that workers get. The master weights keep all their bits."""
        for parameter in self.model.parameters():
            for tensor in (parameter.data, getattr(parameter, "ds_tensor", None)):
                if tensor is not None:
                    tensor.data.copy_(tensor.data.to(self.stored_dtype))


def load_model(folder: Path, dtype: str, settings: dict[str, Any]) -> Any:
    """Under ZeRO-3 the model is born sharded, and filled a module at a time from mapped files."""
    sharding = HfDeepSpeedConfig(settings)  # transformers looks for it while it loads
    config = AutoConfig.from_pretrained(folder)
    for section in (config, config.get_text_config()):
        for name, value in list(vars(section).items()):
            if isinstance(value, float) and ("drop" in name or "jitter" in name):
                setattr(section, name, 0.0)  # noise would set trainer and sampler apart
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype=dtype, output_loading_info=True
    )
    del sharding
    if missing := sorted(report["missing_keys"]):  # transformers has filled them with noise
        raise Fatal(f"model.path: the weights lack {len(missing)} tensors, such as {missing[0]}")
    return model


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
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler on the node
    }
