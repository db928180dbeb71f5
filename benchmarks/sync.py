"""From an update's end to serving, at a size whose optimizer would not fit on the same GPU.

The trainer's writer publishes made-up changes, and a worker's follower takes them into a vLLM
that is generating, in another process. That one polls the pointer as often as an agent does.

    python benchmarks/sync.py [--shape 7B] [--changed 0.015] [--keep FOLDER]
"""

import argparse
import multiprocessing
import os
import shutil
import sys
import time
from pathlib import Path
from statistics import median
from types import SimpleNamespace

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

import synthetic
import torch
from contest import workspace

from slurmrl.config.schema import Config
from slurmrl.protocol import files
from slurmrl.protocol.run.directory import Facts
from slurmrl.protocol.run.memory import WorkerPlan
from slurmrl.protocol.weights.manifest import read_manifest
from slurmrl.rollout.engines.base import Engine, Request

VERSIONS, POLL_SECONDS = 7, 0.05
ON_GPU = torch.cuda.is_available()


def serve(folder: Path, reports: multiprocessing.Queue) -> None:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", GLOO_SOCKET_IFNAME="lo")
    os.environ.update({} if ON_GPU else {"VLLM_TARGET_DEVICE": "cpu"}, VLLM_LOGGING_LEVEL="ERROR")
    from slurmrl.rollout.engines.vllm.engine import VllmEngine
    from slurmrl.rollout.usage import Usage
    from slurmrl.rollout.weights.delta_follower import DeltaFollower

    sys.setswitchinterval(0.0005)  # as in a worker
    config, usage, loads = Config(), Usage(), []
    facts = Facts("", 0, "bfloat16", [], None, synthetic.PROMPT_TOKENS, {})
    memory = torch.cuda.mem_get_info()[1] if ON_GPU else None
    engine = VllmEngine(folder, config, facts, 0, memory, WorkerPlan(6 << 30))
    process = SimpleNamespace(
        run=SimpleNamespace(weights=folder / "weights"),
        scratch=folder,
        config=config,
        assignment=SimpleNamespace(poll_seconds=POLL_SECONDS),
        report=lambda is_loading=False: loads.append(is_loading),
    )
    follower, wanted, next_poll = DeltaFollower(process, engine, usage), None, 0.0
    while True:
        if time.monotonic() > next_poll:
            next_poll = time.monotonic() + POLL_SECONDS
            wanted = (files.read_bytes(folder / "LATEST") or b"").decode()
        if wanted and wanted != follower.held:
            follower.approach(wanted)
            if wanted == follower.held:
                for _ in range(50 * wanted.endswith("v000000")):  # vLLM's first steps are slow
                    generate(engine)
                reports.put((time.monotonic(), usage.take()["pause_seconds"], sum(loads)))
        generate(engine) if follower.held else time.sleep(POLL_SECONDS)


def generate(engine: Engine) -> None:
    if engine.has_room():
        prompt = torch.randint(2000, [synthetic.PROMPT_TOKENS]).tolist()
        engine.add(Request(None, prompt, [0] * synthetic.GROUP, 1.0))
    engine.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=synthetic.SHAPES, default="7B")
    parser.add_argument("--changed", type=float, default=0.015, help="the share of elements")
    parser.add_argument("--keep", type=Path)
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    with workspace(options.keep) as root:
        folder, reports = root / "sync", context.Queue()
        synthetic.make_config(options.shape).save_pretrained(folder)
        worker = context.Process(target=serve, args=(folder, reports), daemon=True)
        worker.start()
        try:
            measure(folder, options.shape, options.changed, reports)
        finally:
            worker.kill()
            shutil.rmtree(folder)


def measure(folder: Path, shape: str, changed: float, reports: multiprocessing.Queue) -> None:
    from versions import Publisher, nudge

    from slurmrl.trainers.parallel.storage import plan_shards

    weights = {name: p.data for name, p in synthetic.make_model(shape).named_parameters()}
    shards = [{name: weights[name] for name in names} for names in plan_shards(weights, 2)]
    publisher, rows = Publisher(folder / "weights", "cuda" if ON_GPU else "cpu"), []
    for _ in range(1 + VERSIONS):
        nudge(weights, changed)
        next(iter(weights.values())).sum().item()  # waits for the GPU
        started = time.monotonic()
        version = publisher.publish(*shards)
        files.write_atomic(folder / "LATEST", version.name.encode(), durable=False)
        written = time.monotonic()
        served, pause, full_loads = reports.get(timeout=240)
        assert full_loads == 1  # else a delta did not give the trainer's checksums
        rows.append((read_manifest(version).size / 1e6, written - started, served - started, pause))
        print(
            "{:.0f} MB, written after {:.2f} s, served after {:.2f} s, pause {:.3f} s".format(
                *rows[-1]
            ),
            flush=True,
        )
    for name, values in zip(
        ("MB", "written", "served", "pause"), zip(*rows[1:], strict=True), strict=True
    ):
        print(f"Deltas, {name}: median {median(values):.3f}, at most {max(values):.3f}")


if __name__ == "__main__":
    main()
