"""The load on the shared filesystem, with up to 1,024 simulated workers on 128 nodes.

The training loop, the agents, the worker loop and all of the protocol are the real ones, on real
files. Models, rewards and the clock are simulated, and all runs in one process. An operation is a
call that names a path in the run directory: open, list, stat, rename, make, remove, or a sync.

    python benchmarks/cpu/scale.py [--nodes 8 32 128] [--step-seconds 10]
"""

import argparse
import logging
import math
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[2] / "tests/support"))

from simulation import RESULT, Idle, OneRank, make_training, write_summary

from slurmrl.cluster.node import agent, child
from slurmrl.config.schema import Config, Data, Model, Reward, Source
from slurmrl.data.group import Group, Sample
from slurmrl.protocol.exchange import heartbeats
from slurmrl.protocol.run.attempt import AttemptRecord
from slurmrl.protocol.run.directory import Facts, Run
from slurmrl.protocol.run.memory import MemoryPlan, TrainerPlan, WorkerPlan
from slurmrl.protocol.run.submission import Origin
from slurmrl.protocol.weights import node_cache
from slurmrl.protocol.weights.manifest import read_manifest
from slurmrl.rollout import worker
from slurmrl.rollout.weights.replica import Replica
from slurmrl.runtime.process import Process

GPUS, PROMPTS_PER_WORKER, TICK_SECONDS = 8, 2, 0.1
WARM_UP, STEPS = 3, 4
EVENTS = {"open", "os.listdir", "os.scandir", "os.rename", "os.mkdir", "os.remove", "os.rmdir"}


class Meter:
    """Counts operations for whoever is acting."""

    def __init__(self) -> None:
        self.root, self.actor, self.counts = "?", None, Counter()
        sys.addaudithook(lambda event, args: self.note(args[0]) if event in EVENTS else None)
        stat = os.stat
        os.stat = lambda path, **options: (self.note(path), stat(path, **options))[1]
        os.fsync = lambda descriptor: self.note(self.root)

    def note(self, path: object) -> None:
        if str(path).startswith(self.root):
            self.counts[self.actor] += 1


class Clock:
    now = 1.0

    def __call__(self) -> float:
        return self.now


class FakeEngine:
    """Also the worker's producer. A request takes from 40% to 90% of a step."""

    outage = None

    def __init__(self, step_seconds: float) -> None:
        self.step_seconds, self.due, self.version, self.staged = step_seconds, {}, 0, None

    @property
    def blocks(self):
        return list(self.due)

    @property
    def generating(self):
        return [block for block in self.due if not self.is_scored(block)]

    def start(self, block) -> None:
        seconds = max(self.step_seconds * random.uniform(0.4, 0.9) for _ in block.tickets)
        self.due[block] = (time.monotonic() + seconds, self.version)

    def is_scored(self, block) -> bool:
        return self.due[block][0] < time.monotonic()

    def take_outcomes(self, block):
        versions = [self.due.pop(block)[1]] * 256
        samples = [Sample([1] * 256, [0] * 256, versions, "", False, r, {}) for r in range(8)]
        return [Group(0, [ticket], samples).to_outcome(ticket) for ticket in block.tickets]

    def take_usage(self):
        return {}

    def on_replicas(self, method, *arguments):
        """Reads the files that a real engine would."""
        if method is Replica.unused:
            return [frozenset()]
        if method is Replica.stage:
            folder, cache = arguments
            self.staged = read_manifest(node_cache.fetch(folder, cache) if cache else folder)
        for folder in arguments[0] if method is Replica.load else ():
            for name in read_manifest(folder).shards:
                (folder / name).read_bytes()
        return [self.staged.base and {} if method is Replica.staged_checksums else True]

    def set_version(self, name: str, version: int) -> None:
        self.version = version

    def has_room(self) -> bool:
        return True

    wake = abort = lambda self: None


class Cluster:
    def __init__(self, folder: Path, nodes: int, step_seconds: float, meter: Meter) -> None:
        self.meter, self.step_seconds, self.clock = meter, step_seconds, time.monotonic
        config = Config("x", "x", 0, Model("x"), Data([Source("x")]), [Reward("math")])
        config = config.with_values({"rollout.nodes": nodes, "cluster.gpus_per_node": GPUS})
        config = config.with_values({"trainer.prompts_per_step": nodes * GPUS * PROMPTS_PER_WORKER})
        self.run = run = Run(folder / "run")
        run.create()
        write_summary(run, rows=9)
        run.seal(Facts("x", 1, "float32", [], None, 1, {"train": 9}))
        run.next_submission().freeze(config, Origin("host", 0, 0, "", {}), None)
        memory = MemoryPlan(None, TrainerPlan(), WorkerPlan())
        self.attempt = run.new_attempt(AttemptRecord(1, "launch", 0, memory=memory))
        meter.root, self.workers, self.agents, self.due = str(run.root), [], [], {}
        with patch("slurmrl.protocol.run.submission.load_saved", lambda path: config):
            for index in range(1, nodes + 1):
                (scratch := folder / f"node{index}").mkdir()
                arguments = [str(run.root), "--submission=1", "--launch=launch", f"--node={index}"]
                self.agents.append(own := agent.NodeAgent(scratch, arguments))
                own.environment = SimpleNamespace(for_worker=lambda *_: {}, on_gpu=False)
                own.memory = SimpleNamespace(for_workers=lambda _: memory)
                self.due[own] = random.uniform(0, own.plan.poll_seconds)
                with patch.object(child.Child, "start", lambda *given: self.start_worker(*given)):
                    own.tick()
            process = Process(self.workers[0].process.assignment)
        process.report = lambda **changes: None
        self.ranks = ranks = OneRank()
        ranks.learner.update, ranks.others_act = self.update, self.pass_time
        ranks.updates_are_slow, self.update_ends, self.trainer_seconds = True, 0.0, 0.0
        self.training = make_training(process, ranks)

    def start_worker(self, own: child.Child, assignment, environment, logs) -> None:
        """Its status goes to the agent directly, since a node's own disk is not in question."""
        process, engine = Process(assignment), FakeEngine(self.step_seconds)
        process._mailbox = SimpleNamespace(report=lambda status: None)
        own.mailbox.status = lambda: process.status
        own._process = SimpleNamespace(poll=lambda: None)
        self.workers.append(worker.Worker(process, engine, engine, sleeps=False))

    def update(self, *_):
        self.update_ends = self.clock.now + self.step_seconds
        self.ranks.event_thread.run()
        self.ranks.learner.trained = [self.training.step]  # a small change, and so a delta
        return RESULT

    def pass_time(self, seconds: float) -> None:
        """All other nodes act while the trainer sleeps."""
        started, until = time.process_time(), self.clock.now + seconds
        while self.clock.now < until:
            self.clock.now += TICK_SECONDS
            self.meter.actor = None
            heartbeats.beat(self.attempt, "node0", heartbeats.Heartbeat("", 1, beat=self.clock.now))
            for index in random.sample(range(len(self.agents)), len(self.agents)):
                self.meter.actor, own = (index, int(self.clock.now)), self.agents[index]
                if self.due[own] <= self.clock.now:
                    self.due[own] += own.plan.poll_seconds
                    own.tick()
                    for each in self.workers[index * GPUS :][:GPUS]:
                        each.exchange()
        self.meter.actor = "trainer"
        self.trainer_seconds -= time.process_time() - started
        if self.ranks.event_thread.is_running and self.clock.now >= self.update_ends:
            raise Idle


def measure(nodes: int, step_seconds: float, meter: Meter) -> None:
    random.seed(0)
    clock = Clock()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        for change in (
            patch.object(time, "monotonic", clock),
            patch("slurmrl.protocol.clock._LONGEST_GAP_SECONDS", math.inf),
            # Or it would lag by whatever a slow import has made it take for a suspension.
            patch("slurmrl.protocol.clock._last", (clock.now, clock.now)),
            patch("slurmrl.rollout.weights.delta_follower.DeltaFollower._agree", lambda *_: True),
        ):
            stack.enter_context(change)
        cluster = Cluster(Path(folder), nodes, step_seconds, meter)
        cluster.training.start()
        for _ in range(WARM_UP):
            cluster.training.train_step()
        at_start = max(count for actor, count in meter.counts.items() if isinstance(actor, tuple))
        meter.counts.clear()
        began, cluster.trainer_seconds = clock.now, -time.process_time()
        for _ in range(STEPS):
            cluster.training.train_step()
        cpu, seconds = cluster.trainer_seconds + time.process_time(), clock.now - began
    by_second = {actor: n for actor, n in meter.counts.items() if isinstance(actor, tuple)}
    by_node = [
        sum(n for (node, _), n in by_second.items() if node == index) for index in range(nodes)
    ]
    prompts = STEPS * nodes * GPUS * PROMPTS_PER_WORKER
    print(
        f"| {nodes * GPUS} | {seconds / STEPS:.1f} s | {max(by_node) / seconds:.1f} | "
        f"{max(by_second.values())} | {at_start} | {meter.counts['trainer'] / prompts:.2f} | "
        f"{cpu / prompts * 1e3:.2f} ms |",
        flush=True,
    )
    meter.counts.clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[8, 32, 128])
    parser.add_argument("--step-seconds", type=float, default=10)
    options, meter = parser.parse_args(), Meter()
    logging.disable()
    print("| Workers | Step | Busiest node, a second | Its worst second | At the start ", end="")
    print("| Trainer, a prompt | Trainer's CPU, a prompt |\n" + "|---" * 7 + "|")
    for nodes in options.nodes:
        measure(nodes, options.step_seconds, meter)


if __name__ == "__main__":
    main()
