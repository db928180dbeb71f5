"""What vLLM records for replay, also from its prefix cache and after preemptions.

python on_replay.py FOLDER FAMILY [GPUS OF THE ENGINE]
"""

import os
import sys
from dataclasses import replace
from itertools import count
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1]))
import numpy as np
import torch
from published import make_published
from replaying import (
    ON_GPU,
    TEMPERATURE,
    check_experts,
    check_mask,
    gaps,
    generate,
    request,
    share_as_trainer,
)

from slurmrl.config.schema import Config, Rollout
from slurmrl.models.loading import load_model, read_model
from slurmrl.protocol.run.directory import Facts
from slurmrl.protocol.run.memory import WorkerPlan
from slurmrl.rollout.engines.table import ENGINES, start_engine
from slurmrl.trainers.text.policy import Policy

SMALL_CACHES = {"qwen3_moe": 1 << 23, "gpt_oss": 1 << 22, "deepseek_v3": 1 << 23}
"""In bytes, for about 4,000 tokens."""


def check_preemption(engine, policy, least_share):
    """Now and then vLLM's cache seems full, so that it preempts a request and begins it again."""
    scheduler, calls = engine._core.engine_core.scheduler, count(1)
    manager, allocate = scheduler.kv_cache_manager, scheduler.kv_cache_manager.allocate_slots

    def scarce(*arguments, **options):
        return allocate(*arguments, **options) if next(calls) % 37 else None

    with (
        patch.object(manager, "allocate_slots", scarce),
        patch.object(scheduler, "_preempt_request", wraps=scheduler._preempt_request) as preempt,
    ):
        trees = generate(engine, request(range(3, 90), 8, experts_from=0, top_k=20, top_p=0.9))
    share, gap = share_as_trainer(policy, trees), gaps(policy, trees).mean()
    print(f"after {preempt.call_count} preemptions {share=:.3f} {gap=:.4f}", flush=True)
    assert preempt.call_count and share >= least_share and gap < 0.03


def check_full_cache(engine, policy, least_share):
    """Prompts return as the cache drops them. vLLM must have the experts of all that it keeps."""
    random, scheduler = np.random.default_rng(0), engine._core.engine_core.scheduler
    prompts = random.integers(3, 200, (24, 300))
    requests = [
        request(prompts[index], experts_from=0, max_tokens=int(random.integers(1, 80)))
        for index in random.integers(len(prompts), size=100)
    ]
    with patch.object(scheduler, "_preempt_request", wraps=scheduler._preempt_request) as preempt:
        share = share_as_trainer(policy, generate(engine, *requests)[::10])
    print(f"with a full cache and {preempt.call_count} preemptions {share=:.3f}", flush=True)
    assert share >= least_share


def load(replica, model):
    replica._loader(read_model(model, False))


def main(folder, family, gpus="1"):
    os.environ.update(ENGINES["vllm"].environment({"TMPDIR": folder}, 0, ON_GPU))
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    model = make_published(Path(folder, "model"), family, quantization=None)
    has_experts = family != "llama"
    rollout = Rollout(engine="vllm", max_new_tokens=80, temperature=TEMPERATURE)
    config = Config(rollout=replace(rollout, router_replay=has_experts))
    config = config.with_values({"trainer.compile": False})
    device = torch.device("cuda:0" if ON_GPU else "cpu")
    policy = Policy(load_model(model, "float32", {}).to(device), config, device)
    facts = Facts("", 0, "bfloat16", [], None, 700, {})
    cache = SMALL_CACHES.get(family, 1 << 29)
    plan = WorkerPlan(cache, sequences=32, tensor_parallel=int(gpus), sleeps=ON_GPU)
    # vLLM would start one more interpreter just to look at the model's class.
    with patch("vllm.model_executor.models.registry._run_in_subprocess", lambda call: call()):
        engine = start_engine(model, config, facts, 0, ON_GPU, plan)
    engine.on_replicas(load, model)
    engine.set_version("first", 0)
    check_mask(engine, policy, 0.05)
    if has_experts:
        replayed, plain = check_experts(engine, policy, 0.75)
        assert replayed < plain
        check_preemption(engine, policy, 0.75)
        if family in SMALL_CACHES:
            check_full_cache(engine, policy, 0.75)
        engine.add(request(range(3, 90), experts_from=0))
        engine.step()
        engine.abort()
        if not engine.sleep():  # which empties the prefix cache
            engine.wake()
            engine.on_replicas(load, model)
        engine.wake()
        check_experts(engine, policy, 0.75)
    print(f"{family} passed", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)
