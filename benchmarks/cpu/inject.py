"""Fails every filesystem call on the run directory in turn, with each fault.

After each, the run must finish by itself or by `resume`, `verify` must be content, and its samples,
losses, checkpoints and export must be those of an unbroken run, bit for bit.
tests/support/injection says what is real and what is simulated.

    python benchmarks/cpu/inject.py [--progress FILE] [--minutes 4] [--part 1/2] [--sample 100]

With --progress, it skips the cases that the file shows to have passed. So the same command goes on
after --minutes, or repeats only the failed cases after a fix. Parts may share one file. The exit
status is 1 if a case has failed.
"""

import argparse
import json
import random
import re
import runpy
import sys
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests/support"))

from injection.disk import FAULTS
from injection.sweep import FAILED, OUTCOMES, sweep


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--progress", type=lambda path: Path(path).absolute())
    parser.add_argument("--minutes", type=float, default=float("inf"), help="by the wall clock")
    parser.add_argument("--part", default="1/1", help="K/N: every Nth call site, from the Kth")
    parser.add_argument("--sample", type=int, help="try only so many cases, chosen by --seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stories", nargs="+", help="as in tests/support/injection/stories.py")
    parser.add_argument("--only", default="", help="a regular expression for `describe` of a case")
    parser.add_argument("--patch", help="Python that alters slurmrl first")
    return parser.parse_args()


def describe(case) -> str:
    return f"{case.name} in {case.site.call}, story {case.story}: {' > '.join(case.site.stack)}"


def print_counts(cases, outcomes) -> None:
    counts = Counter((case.fault, outcomes.get(case.name)) for case in cases)
    counts.update(("all", outcomes.get(case.name)) for case in cases)
    print(f"| Fault | Cases | {' | '.join(OUTCOMES)} | not tried |\n{'|---' * 7}|")
    for fault in (*FAULTS, "all"):
        row = [counts[fault, outcome] for outcome in (*OUTCOMES, None)]
        print(f"| {fault} | {sum(row)} | {' | '.join(map(str, row))} |")


def main() -> int:
    options, outcomes = parse_arguments(), {}
    deadline = time.monotonic() + 60 * options.minutes
    if options.progress and options.progress.exists():
        outcomes = dict(json.loads(line)[:2] for line in options.progress.read_text().splitlines())
    part, parts = map(int, options.part.split("/"))
    with sweep(options.stories, lambda: options.patch and runpy.run_path(options.patch)) as found:
        cases = [case for case in found.cases if re.search(options.only, describe(case))]
        cases = [case for case in cases if int(case.site.name, 16) % parts == part - 1]
        if options.sample is not None:
            chosen = set(random.Random(options.seed).sample(cases, options.sample))
            cases = [case for case in cases if case in chosen]
        left = [case for case in cases if outcomes.get(case.name, FAILED) == FAILED]
        left.sort(key=lambda case: case.name in outcomes)  # or --minutes might never get past them
        for case, outcome, problem in found.run(left, until=lambda: time.monotonic() > deadline):
            outcomes[case.name] = outcome
            if problem:
                print(f"FAILED: {describe(case)}\n  {problem[:2000]}\n", flush=True)
            if options.progress:
                with options.progress.open("a") as file:
                    file.write(json.dumps([case.name, outcome, describe(case)]) + "\n")
        print(f"{len(found.sites)} call sites, {found.runs} runs, {time.process_time():.0f} CPU-s")
    print_counts(cases, outcomes)
    return int(any(outcomes.get(case.name) == FAILED for case in cases))


if __name__ == "__main__":
    sys.exit(main())
