"""Kill workers, ranks and agents at random while a tiny model trains; time each recovery.

python benchmarks/cpu/chaos.py [--kills 100] [--seed 0]
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests/support"))

import tiny
from harness import DELTAS, Project

from slurmrl.protocol.weights.checkpoints import saved_step

# A module, and a word of the command line that tells its processes apart.
VICTIMS = {
    "worker": ("rollout", ""),
    "trainer rank": ("trainers", ""),
    "rollout node's agent": ("cluster.node.agent", "--node=1"),
    "trainer node's agent": ("cluster.node.agent", "--node=0"),
}
SAVE_EVERY = 5
# There is one worker, so that the time to recover is that of its restart.
OPTIONS = ["rollout.nodes=1", "trainer.cpu_ranks=2", "trainer.steps=1000000", *DELTAS]
OPTIONS += [
    f"checkpoint.every_steps={SAVE_EVERY}",
    "eval.every_steps=20",
    "cluster.max_restarts=50",
]


def kill_one(project: Project, kind: str, generator: random.Random) -> tuple[float, int]:
    """Returns the seconds until training went on, and the number of steps that were lost."""
    module, word = VICTIMS[kind]
    victims = [p for p in project.processes(module) if word in " ".join(p.cmdline())]
    attempt, saved = project.run.highest_attempt(), saved_step(project.run)
    generator.choice(victims).kill()
    started = time.monotonic()
    if "trainer" not in kind:
        time.sleep(1)  # until what was delivered before has been trained on
        project.wait_for_steps(1)
        assert project.run.highest_attempt() == attempt, "the trainer restarted"
        return time.monotonic() - started, 0
    project.wait_for_steps(1, after_attempt=attempt)
    seconds, start = time.monotonic() - started, project.run.attempt(attempt + 1).start()
    assert project.run.highest_attempt() == attempt + 1 and start.step >= saved
    lost = project.run.attempt(attempt).pointer().version - start.step
    assert lost <= SAVE_EVERY
    return seconds, lost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    generator, results = random.Random(options.seed), defaultdict(list)
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"working in {folder}")
    project = Project(tiny.make_project(folder, tiny.make_model(folder / "model")))
    with project.start("config.yaml", *OPTIONS, stdout=subprocess.DEVNULL) as command:
        try:
            project.wait_for_steps(1)
            for number in range(1, options.kills + 1):
                time.sleep(generator.uniform(0, 2))
                kind = generator.choice(list(VICTIMS))
                results[kind].append(result := kill_one(project, kind, generator))
                print(f"{number}: {kind}, {result[0]:.1f} s, {result[1]} steps lost", flush=True)
        finally:
            project.call("stop", "run")
    steps = project.status()["step"]
    project.call("resume", "run", f"trainer.steps={steps + 1}")
    assert command.returncode == 0 and project.processes() == []
    project.assert_each_prompt_trained_once(steps + 1)
    evaluated = [row["step"] for row in project.lines("metrics") if "eval_reward" in row]
    assert evaluated == sorted({*range(0, steps + 1, 20), steps + 1})
    print(f"{steps + 1} steps; every prompt was trained on once, and no evaluation is missing")
    print("| Killed | Kills | Median recovery | Longest | Most steps lost |\n|---|---|---|---|---|")
    for kind in filter(results.get, VICTIMS):
        seconds, lost = zip(*results[kind], strict=True)
        times = f"{statistics.median(seconds):.1f} s | {max(seconds):.1f} s"
        print(f"| {kind} | {len(seconds)} | {times} | {max(lost)} |")


if __name__ == "__main__":
    main()
