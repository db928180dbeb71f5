"""vLLM alone on one GPU: a decoding step's time on the CPU and on the GPU, and its kernels.

python benchmarks/engine.py [--vllm JSON]      such as '{"compilation_config": {"mode": 3}}'
"""

import argparse
import json
import os
import time
from functools import partial
from unittest.mock import patch

import synthetic
import torch
from contest import workspace
from synthetic import GROUP, NEW_TOKENS, PROMPT_TOKENS

from slurmrl.config.schema import Config
from slurmrl.protocol.run.directory import Facts
from slurmrl.protocol.run.memory import WorkerPlan
from slurmrl.rollout.engines.base import Engine, Request
from slurmrl.rollout.weights.replica import Replica

ON_GPU = torch.cuda.is_available()
STEPS = 20


def measure(engine: Engine, sequences: int) -> None:
    """Halfway through the completions, where the KV cache has its mean size."""
    for _ in range(sequences // GROUP):
        engine.add(Request(None, torch.randint(2000, [PROMPT_TOKENS]).tolist(), [0] * GROUP, 1.0))
    for _ in range(NEW_TOKENS // 2 - STEPS if ON_GPU else 2):
        engine.step()
    started = time.monotonic()
    for _ in range(STEPS):
        engine.step()
    seconds = time.monotonic() - started
    with torch.profiler.profile() as profiler:
        for _ in range(STEPS):
            engine.step()
    engine.abort()
    kernels = [each for each in profiler.key_averages() if each.device_type.name == "CUDA"]
    times = sorted(
        ((each.device_time_total / STEPS / 1e3, each.key) for each in kernels), reverse=True
    )
    on_gpu = sum(milliseconds for milliseconds, _ in times)
    print(f"{sequences} sequences: {seconds / STEPS * 1e3:.2f} ms a step, {on_gpu:.2f} in kernels")
    for milliseconds, name in times[:16]:
        print(f"    {milliseconds:.3f} ms {name[:110]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", type=json.loads, default={}, help="arguments in place of ours")
    parser.add_argument("--shape", choices=synthetic.SHAPES, default="1.5B")
    options = parser.parse_args()
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", GLOO_SOCKET_IFNAME="lo")
    os.environ.update({} if ON_GPU else {"VLLM_TARGET_DEVICE": "cpu"}, VLLM_LOGGING_LEVEL="ERROR")
    with workspace(None) as root:
        from slurmrl.rollout.engines.vllm import engine as vllm_engine

        synthetic.make_config(options.shape).save_pretrained(root)
        facts = Facts("", 0, "bfloat16", [], None, PROMPT_TOKENS, {})
        memory = torch.cuda.mem_get_info()[1] if ON_GPU else None
        split, started = WorkerPlan(12 << 30, sequences=512), time.monotonic()
        changed = partial(_with, vllm_engine.EngineArgs, options.vllm)
        with patch.object(vllm_engine, "EngineArgs", changed):
            engine = vllm_engine.VllmEngine(root, Config(), facts, 0, memory, split)
        engine.on_replicas(Replica.forget)  # any first call brings in our kernel
        engine.set_version("random", 0)
        print(f"Started in {time.monotonic() - started:.0f} s")
        for sequences in (32, 256, 512):
            measure(engine, sequences)
    os._exit(0)


def _with(build: type, changes: dict, **arguments: object) -> object:
    return build(**arguments | changes)


if __name__ == "__main__":
    main()
