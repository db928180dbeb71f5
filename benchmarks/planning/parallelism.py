"""How a rank's weights and activations divide with the degrees, against the ideal and the plan.

python benchmarks/planning/parallelism.py [sequence|tensor|experts|long ...] [--shape NAME]

All ranks of a case use the first GPU, or else CPUs, so the times mean nothing. An adapter trains,
so that the optimizer leaves them room. `long` trains on one sequence of 131,072 tokens.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from dataclasses import replace

import synthetic
from contest import workspace

from slurmrl.cluster.plan.trainer_needs import trainer_plan
from slurmrl.config.schema import Config, Degrees, Lora, Rollout

# The shape, the tokens of the one sequence, what should divide, and the degrees to try.
CASES = {
    "sequence": ("Qwen3-1.7B", 8192, "activations", [Degrees(n) for n in (1, 2, 4)]),
    "tensor": ("Qwen3-8B", 1024, "weights", [Degrees(tensor=n) for n in (1, 2, 4)]),
    "experts": ("Qwen3-30B-A3B-6-layers", 2048, "experts", [Degrees(experts=n) for n in (1, 2, 4)]),
    "long": ("Qwen3-1.7B", 131072, "activations", [Degrees(), Degrees(2)]),
}


def ranks_of(degrees: Degrees) -> int:
    return max(degrees.row, degrees.experts)


def plan_of(model: Path, tokens: int, degrees: Degrees, is_long: bool):
    rollout = Rollout(max_new_tokens=tokens - synthetic.PROMPT_TOKENS)
    config = Config(lora=Lora(None if is_long else 8), rollout=rollout)
    config = config.with_values({"trainer.compile": None if is_long else False})
    work = replace(synthetic.workload(model, config, ranks_of(degrees)), degrees=degrees)
    plan = trainer_plan(work, 2, is_long, False, tokens // degrees.row)
    return plan, plan.applied_to(config)


def measure(model: Path, tokens: int, degrees: Degrees, is_long: bool, meeting: str) -> dict:
    import numpy as np
    import torch

    from slurmrl.trainers.text.batching import Tree, TreeCompletion
    from slurmrl.trainers.text.learner import TextLearner

    on_gpu, rank = torch.cuda.is_available(), int(os.environ["RANK"])
    backend, device = ("nccl", "cuda:0") if on_gpu else ("gloo", "cpu")
    torch.distributed.init_process_group(backend, meeting, None, ranks_of(degrees), rank)
    config = plan_of(model, tokens, degrees, is_long)[1]
    config = config.with_values({"trainer.dtype": "bfloat16"})
    learner = TextLearner(config, model, "bfloat16", torch.device(device))

    random = np.random.default_rng(rank // degrees.row)
    ids = random.integers(learner.model.config.vocab_size, size=tokens + 1)
    prompt, rest = np.split(ids, [synthetic.PROMPT_TOKENS])
    batch = [Tree(prompt, [TreeCompletion(rest, np.full(len(rest), -12.0), 1.0)])]
    weights, saved = {p.untyped_storage().data_ptr() for p in learner.model.parameters()}, {}

    def count(tensor: torch.Tensor) -> torch.Tensor:
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    # A GPU's allocator knows what a pass has left. On CPUs, count what autograd has kept.
    readings, in_use = [], torch.cuda.memory_allocated if on_gpu else lambda: sum(saved.values())
    learner.networks.register_forward_pre_hook(lambda *_: readings.append(in_use()))
    learner.networks.register_forward_hook(lambda *_: readings.append(in_use()))
    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        result = learner.update([batch], tokens, 1e-6)
    assert not result.skipped and result.grad_norm > 0
    held = {name: each.nbytes for name, each in learner.model.named_parameters()}
    return {
        "activations": readings[1] - readings[0],
        "weights": sum(held.values()),
        "experts": sum(size for name, size in held.items() if ".experts." in name),
        "peak": result.peak_bytes,
    }


def run_ranks(root: Path, model: Path, tokens: int, degrees: Degrees, is_long: bool) -> list[dict]:
    many_gpus = Path(__file__).parents[2] / "tests/support/many_gpus"
    common = os.environ | {
        "WORLD_SIZE": str(ranks_of(degrees)),
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(many_gpus), os.environ.get("PYTHONPATH")])),
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    }
    meeting = f"file://{root}/meet-{os.urandom(4).hex()}"
    case = json.dumps([str(model), tokens, degrees, is_long, meeting])
    command = [sys.executable, __file__, "--rank-of", case]
    ranks = [
        subprocess.Popen(command, env=common | {"RANK": str(rank)}, stdout=subprocess.PIPE)
        for rank in range(ranks_of(degrees))
    ]
    return [json.loads(rank.communicate()[0].splitlines()[-1]) for rank in ranks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*CASES])
    parser.add_argument("--shape", choices=synthetic.SHAPES, help="in place of each case's own")
    parser.add_argument("--tokens", type=int, help="likewise")
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--rank-of", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank_of:
        model, tokens, degrees, *rest = options.rank_of
        print(json.dumps(measure(Path(model), tokens, Degrees(*degrees), *rest)), flush=True)
        os._exit(0)
    with workspace(options.keep) as root:
        for name in options.cases:
            shape, tokens, divided, tried = CASES[name]
            model, tokens, whole = root / (options.shape or shape), options.tokens or tokens, 0
            if not model.exists():
                subprocess.run([sys.executable, synthetic.__file__, model.name, model], check=True)
            for degrees in tried:
                found = run_ranks(root, model, tokens, degrees, name == "long")
                sizes = [rank[divided] for rank in found]
                whole, peak = whole or sizes[0], max(rank["peak"] for rank in found)
                plan = plan_of(model, tokens, degrees, name == "long")[0]
                estimate = plan.gpu_bytes - plan.parts["runtime"] - plan.parts["published"]
                print(
                    f"{name} over {len(found)}: {divided} of {min(sizes) / 2**20:,.0f} to "
                    f"{max(sizes) / 2**20:,.0f} MiB a rank, {max(sizes) * len(found) / whole:.2f} "
                    f"times the ideal; peak {peak / 2**30:.1f} GiB, plan {estimate / 2**30:.1f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
