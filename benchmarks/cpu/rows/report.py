"""How long a report of 1,000 steps and 100,000 samples takes to write, to open and to search.

    python benchmarks/cpu/rows/report.py [MEAN_CHARACTERS]

The run is made up. Its texts are words of Python's documentation in a random order, with
log-normal lengths. Each opening is in a new Chromium, and is timed from the navigation.
"""

import os
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean, median

sys.path.insert(0, str(Path(__file__).parents[3] / "tests/support"))

from harness import DISPATCH_JOB
from playwright.sync_api import sync_playwright
from reports import SHOWN, add_attempt, blank_run, sample

from slurmrl.data.store import Row
from slurmrl.tracking.log import append

STEPS, PROMPTS, GROUP_SIZE, METRICS, OPENINGS, MOST_SECONDS = 1000, 10, 10, 50, 5, 3
WORDS = " ".join(topics.values()).split()
WORD_CHARACTERS = 1 + fmean(map(len, WORDS))
NAMES = ["reward", "entropy", "truncated_share", "completion_length", "loss", "kl", "grad_norm"]


def text(mean_characters):
    words = mean_characters / WORD_CHARACTERS * random.lognormvariate(-0.125, 0.5)
    return " ".join(random.choices(WORDS, k=round(words)))


def make_run(folder, characters):
    random.seed(0)
    run = blank_run(folder, [Row(text(400), "7", number=n) for n in range(STEPS * PROMPTS)])
    names = [*NAMES, *(f"reward_on/{n}" for n in range(METRICS - len(NAMES)))]
    attempt = add_attempt(run, [{name: random.random() for name in names} for _ in range(STEPS)])
    for row in range(STEPS * PROMPTS):
        step, rewards = 1 + row // PROMPTS, random.choices([0.0, 1.0], k=GROUP_SIZE)
        append(attempt.samples, [sample(step, text(characters), r, row) for r in rewards])
    print(f"the samples' log: {attempt.samples.stat().st_size / 1e6:.0f} MB")
    return run


def open_once(playwright, path):
    """Seconds until curves and samples are drawn, until the file is read, and for a search."""
    with playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser:
        tab = browser.new_page()
        tab.set_default_timeout(120_000)
        began = time.monotonic()
        tab.goto(path.as_uri(), wait_until="commit")
        tab.wait_for_selector(f"{SHOWN} .completion")
        tab.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        drawn = time.monotonic()
        assert tab.locator("svg .line").count() >= len(NAMES)
        tab.wait_for_load_state("load")
        loaded = time.monotonic()
        tab.fill("#text", "no sample has these words")
        tab.wait_for_selector(f"{SHOWN}:empty", state="attached")
        return drawn - began, loaded - began, time.monotonic() - loaded


def main(folder, characters):
    run, path = make_run(folder / "run", characters), folder / "report.html"
    began = time.monotonic()
    subprocess.run([DISPATCH_JOB, "report", run.root, "--output", path], check=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"writing: {time.monotonic() - began:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of "
        f"CPU, at most {usage.ru_maxrss / 1024:.0f} MiB"
    )
    with sync_playwright() as playwright:
        drawn, loaded, searched = zip(
            *(open_once(playwright, path) for _ in range(OPENINGS)), strict=True
        )
    for name, times in (("drawn", drawn), ("all read", loaded), ("a full search", searched)):
        print(f"{name}: median {median(times):.2f} s, from {min(times):.2f} to {max(times):.2f}")
    print(f"load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    return median(drawn) <= MOST_SECONDS


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        is_fast = main(Path(name), int(sys.argv[1]) if sys.argv[1:] else 2000)
    sys.exit(0 if is_fast else f"it took over {MOST_SECONDS} s to open")
