"""vLLM alone on one GPU: a decoding step's time, with bursts and without, and its kernels.

python benchmarks/generation/decoding.py [--shape SHAPE] [--context 256] [--sequences 32 256 512]
    [--unshared]       each sequence has a context of its own, as long answers do
    [--vllm JSON]      such as '{"compilation_config": {"mode": 3}}'
"""

import argparse
import json
import os
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1]))
import synthetic
import torch
from contest import workspace
from synthetic import GROUP

from slurmrl.config.schema import Config
from slurmrl.protocol.run.directory import Facts
from slurmrl.protocol.run.memory import WorkerPlan
from slurmrl.rollout.engines.base import Engine, Request
from slurmrl.rollout.weights.replica import Replica

ON_GPU = torch.cuda.is_available()
STEPS = 128 if ON_GPU else 16


def requests_for(sequences: int, context: int, group: int) -> list[Request]:
    """The prompts leave room for `STEPS` tokens around a context of that length."""
    prompts = torch.randint(2000, [sequences // group, max(1, context - STEPS)]).tolist()
    return [Request(None, prompt, [0] * group, 1.0, max_tokens=4 * STEPS) for prompt in prompts]


def step_milliseconds(engine: Engine, requests: list[Request]) -> float:
    """Times `STEPS` tokens of each sequence."""
    lengths: list[int] = []
    times: list[float] = []
    for request in requests:
        engine.add(request)
    while not lengths or lengths[-1] < STEPS * 3 // 2:
        engine.step()
        lengths.append(len(engine._newest.token_ids))
        times.append(time.monotonic())
    first = next(index for index, length in enumerate(lengths) if length >= STEPS // 2)
    return (times[-1] - times[first]) / (lengths[-1] - lengths[first]) * 1e3


def measure(engine: Engine, sequences: int, requests: list[Request]) -> None:
    from slurmrl.rollout.engines.vllm import bursts

    for name, fewest in (("in bursts", bursts.FEWEST_SEQUENCES), ("one by one", sys.maxsize)):
        times = []
        for _ in range(3):
            with patch.object(bursts, "FEWEST_SEQUENCES", fewest):
                times.append(step_milliseconds(engine, requests))
            engine.abort()
        spread = f"{median(times):.2f} ms a step ({min(times):.2f} to {max(times):.2f})"
        print(f"{sequences} sequences, {name}: {spread}", flush=True)


def list_kernels(engine: Engine, sequences: int, requests: list[Request]) -> None:
    """This comes after all timing, since the profiler slows every later launch."""
    step_milliseconds(engine, requests)
    before = len(engine._newest.token_ids)
    with torch.profiler.profile() as profiler:
        while (steps := len(engine._newest.token_ids) - before) < STEPS // 2:
            engine.step()
    engine.abort()
    kernels = [each for each in profiler.key_averages() if each.device_type.name == "CUDA"]
    times = sorted(
        ((each.device_time_total / steps / 1e3, each.key) for each in kernels), reverse=True
    )
    on_gpu = sum(milliseconds for milliseconds, _ in times)
    print(f"{sequences} sequences: {on_gpu:.2f} ms a step in kernels")
    for milliseconds, name in times[:16]:
        print(f"    {milliseconds:.3f} ms {name[:110]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", type=json.loads, default={}, help="arguments in place of ours")
    parser.add_argument("--shape", choices=synthetic.SHAPES, default="1.5B")
    parser.add_argument("--context", type=int, default=256, help="a group shares its prompt")
    parser.add_argument("--unshared", action="store_true", help="no two sequences share a prompt")
    parser.add_argument("--sequences", type=int, nargs="+", default=[32, 256, 512])
    parser.add_argument("--cache-gb", type=int, default=8)
    options = parser.parse_args()
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", GLOO_SOCKET_IFNAME="lo")
    os.environ.update({} if ON_GPU else {"VLLM_TARGET_DEVICE": "cpu"}, VLLM_LOGGING_LEVEL="ERROR")
    with workspace(None) as root:
        from slurmrl.rollout.engines.vllm import engine as vllm_engine

        model = synthetic.make_config(options.shape)
        model.eos_token_id = None  # or a sequence that is timed might end
        model.save_pretrained(root)
        facts = Facts("", 0, "bfloat16", [], None, options.context + 2 * STEPS, {})
        memory = torch.cuda.mem_get_info()[1] if ON_GPU else None
        split, started = WorkerPlan(options.cache_gb << 30, sequences=512), time.monotonic()
        changed = partial(_with, vllm_engine.EngineArgs, options.vllm)
        with patch.object(vllm_engine, "EngineArgs", changed):
            engine = vllm_engine.VllmEngine(root, Config(), facts, 0, memory, split)
        engine.on_replicas(Replica.forget)  # any first call brings in our kernel
        engine.set_version("random", 0)
        print(f"Started in {time.monotonic() - started:.0f} s")
        group = 1 if options.unshared else GROUP
        batches = {n: requests_for(n, options.context, group) for n in options.sequences}
        for report in (measure, list_kernels):
            for sequences, requests in batches.items():
                report(engine, sequences, requests)
    os._exit(0)


def _with(build: type, changes: dict, **arguments: object) -> object:
    return build(**arguments | changes)


if __name__ == "__main__":
    main()
