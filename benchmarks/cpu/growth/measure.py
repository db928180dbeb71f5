"""What the scripts of this folder share: measuring work in a fresh process, and judging it.

    growth("parsing", 1000, lambda size: partial(parse, "x" * size))
    refusal("a long row", lambda: command("check", config), says="at most")
    finish()

Each call prints a row of a table. Work runs in a fork of the script, so whatever the script has
imported costs nothing, and cannot hide the growth.
"""

import gc
import multiprocessing
import os
import resource
import sys
import tempfile
import traceback
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import psutil

from slurmrl.cli.main import main

MOST_RATIO = 13  # linear work scatters this far above ten, through caches and the clock
MOST_TRIES = 3
NOISE_SECONDS, NOISE_MEGABYTES = 0.05, 10  # smaller readings count as these
REFUSAL_SECONDS, REFUSAL_MEGABYTES = 5, 1000
_failed = []


class Cost(NamedTuple):
    seconds: float  # of CPU time, with that of the children that were waited for
    megabytes: float  # the largest process's peak, above what the work started with
    error: str | None  # the end of the output, if the work raised or exited with a failure


def command(*arguments):
    """Work that runs `dispatch_job` with these arguments."""

    def work():
        sys.argv = ["dispatch_job", *map(str, arguments)]
        main()

    return work


def growth(name, size, prepare, most=MOST_RATIO):
    """Measure `prepare(size)()` and `prepare(10 * size)()`. `prepare` itself is not measured."""
    smalls, larges = [], []
    for _ in range(MOST_TRIES):  # a busy machine only adds time, so each size's least counts
        smalls.append(cost(partial(prepare, size)))
        larges.append(cost(partial(prepare, 10 * size)))
        small, large = (next((c for c in cs if c.error), min(cs)) for cs in (smalls, larges))
        time = max(large.seconds, NOISE_SECONDS) / max(small.seconds, NOISE_SECONDS)
        if time <= most or small.error or large.error:
            break
    memory = max(large.megabytes, NOISE_MEGABYTES) / max(small.megabytes, NOISE_MEGABYTES)
    _row(
        f"{name}, {size:,} to {10 * size:,}",
        f"{small.seconds:.2f} to {large.seconds:.2f} (x{time:.1f})",
        f"{small.megabytes:.0f} to {large.megabytes:.0f} (x{memory:.1f})",
        small.error or large.error or (max(time, memory) > most and f"over x{most}"),
    )


def refusal(name, prepare, says):
    """Measure `prepare()()`, which must fail soon, with a message that holds `says`."""
    seconds, megabytes, error = cost(prepare)
    if says not in (error or ""):
        problem = f"not refused with {says!r}: {error}"
    else:
        problem = (seconds > REFUSAL_SECONDS or megabytes > REFUSAL_MEGABYTES) and "too costly"
    _row(f"refusing {name}", f"{seconds:.2f}", f"{megabytes:.0f}", problem)


def finish():
    """Exit with a failure if any row had one."""
    sys.exit(f"Failed: {'; '.join(_failed)}" if _failed else 0)


def cost(prepare):
    """Prepare in one fork, and work in a fork of that, so that only the work is counted."""
    return _in_fork(lambda: _in_fork(partial(_measure, prepare())))


def _in_fork(function):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(function()))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return Cost(0, 0, "the process died")
    finally:
        process.join()


def _measure(work):
    gc.freeze()  # or each collection would walk, and so copy, all that the script has imported
    with tempfile.NamedTemporaryFile() as errors, Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(errors.fileno(), 2)
        before, has_failed = psutil.Process().memory_info().rss, False
        try:
            work()
        except SystemExit as ending:
            has_failed = bool(ending.code)
        except Exception:
            has_failed = True
            traceback.print_exc()
        sys.stderr.flush()
        used = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
        said = Path(errors.name).read_text(errors="replace")[-2000:].strip()
    return Cost(
        sum(each.ru_utime + each.ru_stime for each in used),
        max(0, max(each.ru_maxrss for each in used) * 1024 - before) / 1e6,
        (said or "it failed without a word") if has_failed else None,
    )


@cache
def _print_heading():
    print("| Work | CPU seconds | Added MB | Verdict |\n|---|---|---|---|")


def _row(name, seconds, megabytes, problem):
    _print_heading()
    print(f"| {name} | {seconds} | {megabytes} | {problem or 'ok'} |", flush=True)
    if problem:
        _failed.append(name)
