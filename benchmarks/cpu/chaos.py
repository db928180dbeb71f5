"""Kill workers, ranks and agents at random while a tiny model trains; time each recovery.

python benchmarks/cpu/chaos.py [--kills 100] [--seed 0] [--slurm] [--warm]
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import nullcontext, suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests/support"))

import psutil
import tiny
from harness import DELTAS, SUPPORT, Project, Sandbox, slurm_sandbox

from slurmrl.protocol.weights.checkpoints import saved_step

# A module, and how many generations above one of its processes the victim is.
PROCESSES = {
    "worker": ("rollout", 0),
    "rollout node's agent": ("rollout", 1),
    "trainer rank": ("trainers", 0),
    "trainer node's agent": ("trainers", 1),
}
# The later kills of a burst hit a run that is still recovering from the first.
BURST, BURST_KILLS = "any of those, in a burst", 3
# After one of these the job requeues, which takes long, so they are rare. They take turns.
REQUEUEING = ("trainer's node", "rollout node's keeper", "srun", "rollout node", "trainer's keeper")
REQUEUE_EVERY = 40
SAVE_EVERY = 5
# There is one worker, so that the time to recover is that of its restart.
OPTIONS = ["rollout.nodes=1", "trainer.cpu_ranks=2", "trainer.steps=1000000", *DELTAS]
OPTIONS += [
    f"checkpoint.every_steps={SAVE_EVERY}",
    "eval.every_steps=20",
    "cluster.max_restarts=50",
    "cluster.node_timeout_seconds=12",
]
WARM_KEEPERS = f"""
import sys
if "slurmrl.cluster.node.keeper" in sys.orig_argv:
    sys.path.append({str(SUPPORT)!r})
    import warm
    warm.fork_children()
"""


class Chaos:
    """Strikes a run, and checks each recovery."""

    def __init__(self, project: Project, slurm: Sandbox | None, seed: int) -> None:
        self.project, self.run, self.slurm = project, project.run, slurm
        self.random = random.Random(seed)

    def position(self) -> tuple[int, int]:
        """Return the newest attempt, and the number of steps that it has trained."""
        attempt = self.run.attempt(self.run.highest_attempt())
        pointer, start = attempt.pointer(), attempt.start()
        return attempt.number, pointer.version - start.step if pointer and start else 0

    def wait_for_step(self, after: tuple[int, int]) -> None:
        self.project.wait_for("a step", lambda: (now := self.position()) > after and now[1])

    def let_it_train(self) -> None:
        """Wait for a random moment. Steps are counted, so that a slow machine gets as far."""
        for _ in range(self.random.randrange(4)):
            self.wait_for_step(after=self.position())
        time.sleep(self.random.uniform(0, 0.4))

    def find(self, module: str, generations: int = 0) -> psutil.Process:
        """Pick one of a module's processes, or an ancestor of it, as soon as there is one."""

        def pick() -> psutil.Process | None:
            with suppress(psutil.Error, IndexError):  # it has just died, or none has started
                process = self.random.choice(self.project.processes(module))
                line = [process, *process.parents()][: generations + 1]
                return (
                    line[-1] if all("-m slurmrl" in " ".join(p.cmdline()) for p in line) else None
                )

        return self.project.wait_for(f"a process of {module}", pick)

    def kill_process(self, module: str, generations: int) -> None:
        while True:
            with suppress(psutil.NoSuchProcess):
                return self.find(module, generations).kill()

    def kill(self, kind: str) -> None:
        module = "trainers" if "trainer" in kind else "rollout"
        if kind in PROCESSES:
            self.kill_process(*PROCESSES[kind])
        elif kind == BURST:
            for number in range(BURST_KILLS):
                time.sleep(self.random.uniform(0, 1) if number else 0)
                self.kill_process(*self.random.choice(list(PROCESSES.values())))
        elif kind.endswith("keeper"):
            self.kill_process(module, 2)
        elif kind == "srun":
            host = psutil.Process(self.slurm.host_pid(self.slurm.call("squeue -h -o %B")))
            sruns = [each for each in host.children(recursive=True) if each.name() == "srun"]
            next(each for each in sruns if "--launch" in each.cmdline()).kill()
        else:
            self.slurm.cut_power(self.find(module).environ()["SLURMD_NODENAME"])

    def strike(self, kind: str) -> tuple[float, int]:
        """Return the seconds until training went on, and the number of steps to be repeated."""
        first, saved = self.run.highest_attempt(), saved_step(self.run)
        self.kill(kind)
        started = time.monotonic()
        if "trainer" in kind or kind in REQUEUEING:
            self.wait_for_step(after=(first + 1, 0))
        else:
            time.sleep(1)  # until what was delivered before has been trained on
            self.wait_for_step(after=self.position())
        seconds, last = time.monotonic() - started, self.run.highest_attempt()
        if kind in PROCESSES:
            assert last - first == ("trainer" in kind), f"{last - first} restarts of the trainer"
        elif kind in REQUEUEING:
            self.slurm.up()  # it boots a node that is off
        if last == first:
            return seconds, 0
        step = self.run.attempt(last).start().step
        repeated = max(0, self.run.attempt(first).pointer().version - step)
        # Training goes on while a checkpoint is written, but waits before it begins the next.
        assert step >= saved and repeated <= 2 * SAVE_EVERY, (step, saved, repeated)
        return seconds, repeated

    def schedule(self, kills: int, requeue_every: int) -> list[str]:
        """Return kinds that add up to this number of kills."""
        kinds, done, requeues = [], 0, 0
        while done < kills:
            if self.slurm and done + 1 >= (requeues + 0.5) * requeue_every:
                kind, requeues = REQUEUEING[requeues % len(REQUEUEING)], requeues + 1
            else:
                has_room = kills - done >= BURST_KILLS
                kind = self.random.choice([*PROCESSES, BURST] if has_room else [*PROCESSES])
            kinds.append(kind)
            done += kills_of(kind)
        return kinds


def kills_of(kind: str) -> int:
    return BURST_KILLS if kind == BURST else 1


def check_that_nothing_is_lost(project: Project) -> None:
    """Have the stopped run complete, and look at all that it has trained on."""
    steps = project.status()["step"] + 1
    project.call("resume", "run", f"trainer.steps={steps}", "--wait")
    assert project.processes() == []
    project.assert_each_prompt_trained_once(steps)
    evaluated = [row["step"] for row in project.lines("metrics") if "eval_reward" in row]
    assert evaluated == sorted({*range(0, steps, 20), steps})
    print(f"{steps} steps; every prompt was trained on once, and no evaluation is missing")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--slurm", action="store_true", help="on a sandbox cluster; needs root")
    parser.add_argument("--warm", action="store_true", help="import torch once for each node")
    parser.add_argument("--requeue-every", type=int, default=REQUEUE_EVERY, metavar="KILLS")
    options, results = parser.parse_args(), defaultdict(list)
    if options.slurm and (missing := Sandbox.missing()):
        parser.error(f"--slurm {missing}")
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"working in {folder}")
    project = Project(tiny.make_project(folder, tiny.make_model(folder / "model")))
    if options.warm:
        project.inject(WARM_KEEPERS)
    with slurm_sandbox() if options.slurm else nullcontext() as slurm:
        if slurm:
            slurm.admit(project)
        chaos, done = Chaos(project, slurm, options.seed), 0
        with project.start("config.yaml", *OPTIONS, "--wait", stdout=subprocess.DEVNULL) as command:
            chaos.wait_for_step(after=(0, 0))
            for kind in chaos.schedule(options.kills, options.requeue_every):
                chaos.let_it_train()
                results[kind].append(result := chaos.strike(kind))
                done += kills_of(kind)
                print(f"{done}: {kind}, {result[0]:.1f} s, {result[1]} steps repeated", flush=True)
            project.call("stop", "run")
        assert command.returncode == 0
        check_that_nothing_is_lost(project)
    print("| Killed | Kills | Median recovery | Longest | Most steps repeated |")
    print("|---|---|---|---|---|")
    for kind in filter(results.get, [*PROCESSES, BURST, *REQUEUEING]):
        seconds, repeated = zip(*results[kind], strict=True)
        times = f"{statistics.median(seconds):.1f} s | {max(seconds):.1f} s"
        print(f"| {kind} | {len(seconds) * kills_of(kind)} | {times} | {max(repeated)} |")


if __name__ == "__main__":
    main()
