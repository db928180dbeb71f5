"""The least time in which this GPU could do a step, from the bytes and FLOPs that it needs."""

import json
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from slurmrl.config.schema import Config


@dataclass
class Hardware:
    bytes_per_second: float
    flops: float
    memory_bytes: int

    @classmethod
    def measure(cls) -> "Hardware":
        """Reading a tensor far larger than the caches, and a large product in bfloat16."""
        import torch

        device = torch.device("cuda" if (on_gpu := torch.cuda.is_available()) else "cpu")

        def seconds(work, repeats: int) -> float:
            work().flatten()[0].item()
            began = time.perf_counter()
            for _ in range(repeats):
                result = work()
            result.flatten()[0].item()
            return (time.perf_counter() - began) / repeats

        side, repeats = (8192, 200) if on_gpu else (1024, 3)
        stream = torch.ones(8 * side**2, device=device)
        matrix = torch.randn(side, side, device=device, dtype=torch.bfloat16)
        return cls(
            stream.nbytes / seconds(stream.sum, repeats),
            2 * side**3 / seconds(lambda: matrix @ matrix.T, repeats),
            torch.cuda.mem_get_info()[1] if on_gpu else 0,
        )


@dataclass
class StepWork:
    """What a mean step needs in bfloat16, for a dense model with plain attention."""

    samples: int
    tokens: float
    cache_bytes: float
    """Each new token reads the keys and values of all before it; a group reads its prompt once."""
    weight_bytes: float
    """Each decoding step reads the weights. The batch holds as many steps' samples as staleness
    allows, and each step's longest sample takes one decoding step for every token."""
    decoding_flops: float
    update_flops: float

    @classmethod
    def of(cls, config: Config, prompt_tokens: int, mean_length: int | None) -> "StepWork":
        model = json.loads(Path(config.model.path, "config.json").read_text())
        hidden, layers = model["hidden_size"], model["num_hidden_layers"]
        head_width = model.get("head_dim") or hidden // model["num_attention_heads"]
        query, key = (head_width * model[f"num_{n}_heads"] for n in ("attention", "key_value"))
        trunk = layers * hidden * (2 * query + 2 * key + 3 * model["intermediate_size"])
        head = hidden * model["vocab_size"]

        prompts, group = config.trainer.prompts_per_step, config.rollout.group_size
        place_T = np.arange(config.rollout.max_new_tokens)
        alive_T = (1 - 1 / (mean_length or np.inf)) ** place_T  # the share that reaches each place
        tokens, longest = prompts * group * alive_T.sum(), _any_of(alive_T, prompts * group).sum()
        own_pairs = prompts * group * (alive_T * place_T).sum()
        keys_read = own_pairs + prompts * prompt_tokens * _any_of(alive_T, group).sum()
        pairs = own_pairs + prompt_tokens * (tokens + prompts * prompt_tokens / 2)
        products = trunk * (tokens + prompts * prompt_tokens) + head * tokens
        return cls(
            samples=prompts * group,
            tokens=tokens,
            cache_bytes=keys_read * layers * 2 * key * 2,
            weight_bytes=2 * (trunk + head) * longest / (config.rollout.max_staleness + 1),
            decoding_flops=2 * products,
            update_flops=6 * (products + pairs * layers * 2 * query),
        )

    def phases(self, hardware: Hardware) -> dict[str, float]:
        """The seconds of each kind of kernel, if they take turns and each runs at the limit."""
        reading_weights = self.weight_bytes / hardware.bytes_per_second
        return {
            "reading the KV cache": self.cache_bytes / hardware.bytes_per_second,
            "decoding's matrix products": max(
                reading_weights, self.decoding_flops / hardware.flops
            ),
            "the update": self.update_flops / hardware.flops,
        }

    def seconds(self, hardware: Hardware) -> float:
        return sum(self.phases(hardware).values())

    def overlapped_seconds(self, hardware: Hardware) -> float:
        """If memory and arithmetic were both busy all the time."""
        return max(
            (self.cache_bytes + self.weight_bytes) / hardware.bytes_per_second,
            (self.decoding_flops + self.update_flops) / hardware.flops,
        )


def _any_of(chance_T: np.ndarray, count: int) -> np.ndarray:
    return 1 - (1 - chance_T) ** count
