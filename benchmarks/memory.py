"""The memory plan's estimate for the trainer, against its peak on a GPU.

python benchmarks/memory.py [--only NAME ...] [--room GIB] [--keep FOLDER]

Each case runs in a process of its own, on micro-batches that are as full as its plan allows, and
publishes twice while a full copy holds on to the first version. Cases that fit run side by side.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import synthetic
from contest import workspace

from slurmrl.cluster.hardware import smallest_gpu_bytes
from slurmrl.cluster.plan.trainer_needs import trainer_plan
from slurmrl.config.schema import Algorithm, Config, Lora, Rollout

NEW_TOKENS = 8192
# The shape, the method, and the ZeRO stage, recomputation, offload and micro-batch.
CASES = {
    "4B-kl": ("Qwen3-4B", {"kl": 0.01}, (2, True, False, 16640)),
    "1.7B": ("Qwen3-1.7B", {}, (2, False, False, 12288)),
    "4B-lora": ("Qwen3-4B", {"lora": 32}, (2, False, False, 8320)),
    "1.7B-half": ("Qwen3-1.7B", {}, (2, 0.5, False, 12288)),
    "1.7B-zero3-lora-partly": ("Qwen3-1.7B", {"lora": 32}, (3, 0.75, False, 8320)),
    "1.7B-zero3-2-ranks": ("Qwen3-1.7B", {"ranks": 2}, (3, False, False, 8320)),
    "1.7B-zero3-kl": ("Qwen3-1.7B", {"kl": 0.01}, (3, False, False, 8320)),
    "experts": ("Qwen3-30B-A3B-2-layers", {}, (3, True, False, 16640)),
    "1.7B-offload": ("Qwen3-1.7B", {}, (2, True, True, 8320)),
    "4B-zero3-lora": ("Qwen3-4B", {"lora": 32}, (3, True, False, 16640)),
    "untied-2-ranks": ("Qwen3-8B-2-layers", {"ranks": 2}, (2, False, False, 8320)),
    "untied-2-ranks-zero3-kl": (
        "Qwen3-8B-2-layers",
        {"ranks": 2, "kl": 0.01},
        (3, True, False, 8320),
    ),
    "hybrid": ("Qwen3.5-2B", {}, (2, False, False, 8320)),
    "windows-zero3-lora": ("OLMo3-1.7B", {"lora": 32}, (3, True, False, 16640)),
    "1.7B-entropy": ("Qwen3-1.7B", {"entropy": 0.01}, (2, True, False, 8320)),
}


def ranks_of(name: str) -> int:
    return CASES[name][1].get("ranks", 1)


def start(name: str, root: Path) -> subprocess.Popen:
    """Returns the first rank, which has the most to publish. All ranks use the first GPU."""
    path = [
        str(Path(__file__).parents[1] / "tests/support/many_gpus"),
        os.environ.get("PYTHONPATH"),
    ]
    environment = os.environ | {
        "WORLD_SIZE": str(ranks_of(name)),
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",  # as the agent does
    }
    command, processes = [sys.executable, __file__, "--case", name, "--keep", root], []
    for rank in range(ranks_of(name)):
        with (root / f"{name}.{rank}.log").open("w") as log:
            own = environment | {"RANK": str(rank)}
            processes.append(subprocess.Popen(command, stdout=log, stderr=log, env=own))
    return processes[0]


def plan_of(name: str, root: Path):
    shape, method, settings = CASES[name]
    algorithm = Algorithm(kl=method.get("kl", 0), entropy=method.get("entropy", 0))
    rollout = Rollout(max_new_tokens=NEW_TOKENS)
    config = Config(algorithm=algorithm, lora=Lora(method.get("lora")), rollout=rollout)
    plan = trainer_plan(synthetic.workload(root / shape, config, method.get("ranks", 1)), *settings)
    return plan, plan.applied_to(config)


def measure(name: str, root: Path) -> dict[str, int]:
    import numpy as np
    import torch

    from slurmrl.trainers.parallel import storage
    from slurmrl.trainers.state.writer import StateWriter
    from slurmrl.trainers.text.batching import Tree, TreeCompletion
    from slurmrl.trainers.text.learner import TextLearner

    (plan, config), device = plan_of(name, root), torch.device("cuda:0")
    torch.cuda.set_device(device)
    # So a case also fails if the allocator's own waste does not fit in the estimate.
    allowed = plan.gpu_bytes - plan.parts["runtime"]
    torch.cuda.set_per_process_memory_fraction(min(1, allowed / torch.cuda.mem_get_info()[1]))
    meeting, rank = f"file://{root}/meet-{name}-{os.getppid()}", int(os.environ["RANK"])
    torch.distributed.init_process_group("nccl", meeting, None, ranks_of(name), rank)
    learner = TextLearner(config, root / CASES[name][0], "bfloat16", device)
    writer, random = StateWriter(device, 0, plan.offload_optimizer), np.random.default_rng(0)

    def tree(tokens: int) -> Tree:
        ids = random.integers(learner.model.config.vocab_size, size=tokens)
        prompt, rest = np.split(ids, [synthetic.PROMPT_TOKENS])
        return Tree(prompt, [TreeCompletion(rest, np.full(len(rest), -12.0), random.normal())])

    whole, rest = divmod(plan.micro_batch_tokens, longest := synthetic.PROMPT_TOKENS + NEW_TOKENS)
    batch = [tree(tokens) for tokens in [longest] * whole + [rest] if tokens]
    for completion in (each.completions[0] for each in batch if config.algorithm.kl):
        completion.extras["reference"] = completion.sampler_logprobs
    peaks, held = {"update": 0, "publish": 0}, []
    for is_last in (False, False, True):
        writer.compare(storage.weight_files(learner), wants_delta=bool(held))
        peaks["publish"] = max(peaks["publish"], torch.cuda.max_memory_allocated())
        held = held or [*writer._snapshots.values()]
        peaks["resting"] = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        if is_last:
            break
        if config.algorithm.kl:
            learner.annotate(batch, ["reference"])
        result = learner.update([batch, batch], 2 * plan.micro_batch_tokens, 1e-6)
        assert not result.skipped and result.grad_norm > 0
        peaks["update"] = max(peaks["update"], result.peak_bytes)
    return peaks | {"host": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10}


def report(name: str, root: Path, process: subprocess.Popen) -> None:
    plan, output = plan_of(name, root)[0], (root / f"{name}.0.log").read_text()
    if process.returncode:
        print(f"{name} failed:\n{output[-1500:]}", flush=True)
        return
    peaks = json.loads(next(line for line in output.splitlines() if line.startswith('{"update"')))
    estimate = plan.gpu_bytes - plan.parts["runtime"]
    peak = max(peaks["update"], peaks["publish"])
    print(
        f"{name}: estimate {estimate / 2**30:.1f} GiB, peak {peak / 2**30:.1f}, "
        f"{estimate / peak - 1:+.1%}; host estimate {plan.host_bytes / 2**30:.1f};",
        *(f"{phase} {size / 2**30:.2f}" for phase, size in peaks.items()),
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=[*CASES])
    parser.add_argument("--room", type=float, help="GiB of the GPU to use. Default: all")
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--case", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.case:
        print(json.dumps(measure(options.case, options.keep)), flush=True)
        os._exit(0)
    with workspace(options.keep) as root:
        missing = {CASES[name][0] for name in options.only} - {path.name for path in root.iterdir()}
        makers = [
            subprocess.Popen([sys.executable, synthetic.__file__, s, root / s]) for s in missing
        ]
        assert not any(maker.wait() for maker in makers)
        needs = {name: ranks_of(name) * plan_of(name, root)[0].gpu_bytes for name in options.only}
        room = options.room * 2**30 if options.room else smallest_gpu_bytes()
        waiting, running = list(options.only), {}
        while waiting or running:
            for name in list(waiting):
                if not running or sum(map(needs.get, [name, *running])) < room:
                    waiting.remove(name)
                    running[name] = start(name, root)
            time.sleep(0.2)
            for name in [name for name, process in running.items() if process.poll() is not None]:
                report(name, root, running.pop(name))


if __name__ == "__main__":
    main()
