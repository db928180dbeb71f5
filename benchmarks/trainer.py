"""The trainer alone on one GPU: the time and MFU of an update.

python benchmarks/trainer.py [CASE ...] [--shape NAME] [--profile] [--keep FOLDER]

By default it runs the three cases of long answers, each in a process of its own. A figure is the
median of three updates, after one that warms up.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")  # as the agent does
os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")

import numpy as np
import synthetic
import torch
from contest import workspace
from synthetic import GROUP, NEW_TOKENS, PROMPT_TOKENS, PROMPTS

from slurmrl.cluster.plan.memory import Hardware, plans
from slurmrl.config.schema import Config, Rollout, Trainer
from slurmrl.runtime.device import gpu_bytes
from slurmrl.trainers.metrics.flops import peak_flops
from slurmrl.trainers.text.batching import Tree, TreeCompletion, make_micro_batches
from slurmrl.trainers.text.learner import TextLearner

RANDOM = np.random.default_rng(0)
LONG = (2, 8, 4096)
# The shape; prompts, completions of each, and their tokens; and what the plan does not choose.
CASES = {
    "long": ("Qwen3-4B", LONG, {}),
    "zero3": ("Qwen3-4B", LONG, {"zero_stage": 3, "activation_checkpointing": True}),
    "experts": ("Qwen3-30B-A3B-6-layers", LONG, {}),
    "offload": ("Qwen3-4B", LONG, {"offload_optimizer": True}),
    "short": ("1.5B", (PROMPTS, GROUP, NEW_TOKENS), {}),  # the throughput benchmark's batch
    "single": ("1.5B", (1, 1, 32768 - PROMPT_TOKENS), {}),
}


def make_trees(vocabulary: int, prompts: int, group: int, new_tokens: int) -> list[Tree]:
    def completion() -> TreeCompletion:
        ids = RANDOM.integers(vocabulary, size=new_tokens)
        return TreeCompletion(ids, np.full(new_tokens, -np.log(vocabulary)), RANDOM.normal())

    return [
        Tree(RANDOM.integers(vocabulary, size=PROMPT_TOKENS), [completion() for _ in range(group)])
        for _ in range(prompts)
    ]


def update(learner: TextLearner, trees: list[Tree]) -> dict[str, float]:
    started = time.monotonic()
    (batches,) = make_micro_batches(trees, 1, learner.token_budget, learner.packs)
    tokens = sum(len(each.token_ids) for tree in trees for each in tree.completions)
    result = learner.update(batches, tokens, 1e-6)  # reading its sums waits for the GPU
    assert not result.skipped and result.grad_norm > 0
    return vars(result) | {"seconds": time.monotonic() - started, "micro_batches": len(batches)}


def measure(name: str, learner: TextLearner, trees: list[Tree], repeats: int = 3) -> None:
    runs = [update(learner, trees) for _ in range(1 + repeats)][1:]
    times, last = sorted(run["seconds"] for run in runs), runs[-1]
    seconds, peak = median(times), peak_flops(learner.device) or float("nan")
    least_seconds = last["flops"] / peak
    apart = [Tree(tree.prompt_ids, [each]) for tree in trees for each in tree.completions]
    print(
        f"{name}: {seconds:.3f} s ({times[0]:.3f} to {times[-1]:.3f}) in {last['micro_batches']} "
        f"micro-batches, {last['peak_bytes'] / 2**30:.1f} GiB; MFU {least_seconds / seconds:.1%} "
        f"({least_seconds / times[-1]:.1%} to {least_seconds / times[0]:.1%}), or "
        f"{sum(map(learner.flops.of, apart)) / seconds / peak:.1%} if each sample's prompt counted",
        flush=True,
    )


def profile(learner: TextLearner, trees: list[Tree]) -> None:
    with torch.profiler.profile(activities=torch.profiler.supported_activities()) as profiler:
        update(learner, trees)
    kernels = [e for e in profiler.key_averages() if e.device_type.name == "CUDA"]
    for kernel in sorted(kernels, key=lambda e: -e.device_time_total)[:48]:
        print(f"{kernel.device_time_total / 1e3:7.1f} ms {kernel.count:5} {kernel.key[:130]}")


def start(name: str, model: Path) -> tuple[TextLearner, list[Tree]]:
    """The case's trainer, under the fastest memory plan for its lengths, and its batch."""
    _, (prompts, group, tokens), settings = CASES[name]
    started, on_gpu = time.monotonic(), torch.cuda.is_available()
    device, tokens = torch.device("cuda:0" if on_gpu else "cpu"), tokens if on_gpu else tokens // 32
    if not torch.distributed.is_initialized():
        meeting = f"file://{model.parent}/meet-{os.getpid()}"
        torch.distributed.init_process_group("nccl" if on_gpu else "gloo", meeting, None, 1, 0)
    config = Config(trainer=Trainer(**settings), rollout=Rollout(max_new_tokens=tokens))
    work = synthetic.workload(model, config, gpus=int(on_gpu))
    plan = plans(work, Hardware(gpu_bytes(device)))[0].trainer
    learner = TextLearner(plan.applied_to(config), model, "bfloat16", device)
    estimate = (plan.gpu_bytes - plan.parts.get("runtime", 0)) / 2**30
    print(f"{name} started in {time.monotonic() - started:.0f} s, with {plan.describe()}")
    print(f"Its tensors are planned to take {estimate:.1f} GiB, publishing included")
    return learner, make_trees(learner.model.config.vocab_size, prompts, group, tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--shape", choices=synthetic.SHAPES, help="in place of the case's own")
    parser.add_argument("--profile", action="store_true", help="list the costliest kernels")
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    if unknown := set(cases := options.cases or [*CASES][:3]) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    with workspace(options.keep) as root:
        if len(cases) > 1:
            flags = ["--keep", root, *(["--profile"] if options.profile else [])]
            flags += ["--shape", options.shape] if options.shape else []
            codes = [subprocess.call([sys.executable, __file__, name, *flags]) for name in cases]
            sys.exit(any(codes))
        shape = options.shape or CASES[cases[0]][0]
        if not (model := root / shape).exists():
            synthetic.save_model(shape, model)
        learner, trees = start(cases[0], model)
        measure(cases[0], learner, trees)
        if options.profile:
            profile(learner, trees)
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
