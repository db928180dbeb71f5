"""Finds the call sites, and tries each fault at each."""

import gc
import os
import shutil
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from . import disk as disk_module
from . import machine as machine_module
from .disk import Site, disk
from .machine import machine

OUTCOMES = "no restart", "restarted by itself", "resumed or repeated", "failed"
SURVIVED, RESTARTED, REPEATED, FAILED = OUTCOMES
MOST_RESTARTS = 20
MILD = ("short", "empty", "empty lasting", "misreport")  # these should cost no restart anywhere


class Case(NamedTuple):
    story: str
    site: Site
    fault: str

    @property
    def name(self):
        return f"{self.site.name} {self.fault}"

    @property
    def is_absorbed(self):
        """Whether it should end within protocol/files.py, so that its caller never learns of it."""
        return self.fault in ("ESTALE", "EIO") and self.site.is_retried


class Trial:
    """The faults of one telling of a story. It takes as many of the cases as it soundly can.

    Restarts are the cost, so one run has many faults, one after another. But a restart could undo
    the harm of a fault that a process had survived. So such a fault counts only if no later one
    leads to a restart, and a restart only if a single fault can have caused it.
    """

    def __init__(self, cases=(), tolerant=frozenset(), suspects=frozenset()):
        self.waiting, self.tolerant, self.suspects = {}, tolerant, suspects
        for case in cases:
            self.waiting.setdefault(case.site.name, []).append(case)
        self.sites, self.outcomes, self.retries = {}, {}, Counter()
        self.last, self.victim, self.struck = None, None, set()
        self.victims = {}
        self.last_time, self.failed_commands = 0.0, 0

    def choose(self, site):
        self.sites.setdefault(site.name, site)
        if not (cases := self.waiting.get(site.name)):
            return None
        if not (case := next(filter(self.may_begin, cases), None)):
            return None
        cases.remove(case)
        self.last, self.victim, self.last_time = case, machine.process, machine.now
        self.outcomes[case], self.failed_commands = SURVIVED, 0
        self.retries[retry_loop(site)] += 1
        self.struck.add(site.name)
        self.victims[self.victim] = case
        return case.fault

    def may_begin(self, case):
        if case.is_absorbed:
            return self.retries[retry_loop(case.site)] < 4  # or together they would be lasting
        if self.last is None:
            return True
        if self.outcomes[self.last] != SURVIVED:
            return len(self.outcomes) < MOST_RESTARTS
        if self.last in self.suspects or case in self.suspects:
            return False
        if not is_tolerated(case, self.tolerant) or self.victim.returncode not in (None, 0):
            return False
        if case.fault in MILD and self.last.fault in MILD:
            return case.site.name not in self.struck
        return not disk.lasting and machine.now > self.last_time + 0.01

    def on_start(self, process):
        for victim, case in self.victims.items():
            if victim.module == process.module and victim.returncode:
                self.last = case
                self.recovered(RESTARTED)

    def on_repeat(self):
        """Returns whether there is hope: a command without a fault must not fail."""
        if self.last:
            self.recovered(REPEATED)
        self.failed_commands += 1
        return bool(self.last) and self.failed_commands < 2

    def recovered(self, outcome):
        disk.recover()
        del self.outcomes[self.last]  # it goes after all that the restart may have masked
        self.outcomes[self.last], self.victims = outcome, {}

    def sort_out(self):
        """Returns the outcomes that are proven, and the cases that may have caused a restart."""
        proven, suspects, survived = {}, set(), []
        for case, outcome in self.outcomes.items():
            if outcome == SURVIVED:
                survived.append(case)
            elif survived:
                suspects |= {survived[-1], case}
                survived = []
            else:
                proven[case] = outcome
        return proven | dict.fromkeys(survived, SURVIVED), suspects


def retry_loop(site):
    ends = [frame.endswith(" retried") for frame in site.stack]
    return site.stack[: ends.index(True)] if True in ends else None


def family(case):
    """Faults that a call site will probably treat alike."""
    return case.site.name, case.fault == "crash", case.fault.startswith(("ENOSPC", "EDQUOT"))


def is_tolerated(case, tolerant):
    return case.fault in MILD or family(case) in tolerant


def difference(found, expected):
    wrong = (key for key in expected if found[key] != expected[key])
    return next((f"{key}: {found[key]}, not {expected[key]}" for key in wrong), None)


class Sweep:
    """Knows each story's call sites, and what it leaves when nothing fails."""

    def __init__(self, folder, stories=None):
        from .stories import STORIES, Lost, Stage

        self.stage = Stage(folder)
        self.stories = {name: STORIES[name] for name in stories or STORIES}
        self.expected, self.sites, self.runs = {}, {}, 0
        self.tolerant, self.suspects = set(), set()
        kinds = dict.fromkeys(story.kind for story in self.stories.values())
        unbroken = {kind: self.stage.unbroken(kind, Trial()) for kind in kinds}
        for name, story in self.stories.items():
            found = self.stage.tell(story, trial := Trial())
            self.expected[name] = found | unbroken[story.kind]
            if problem := difference(found, self.expected[name]):
                raise Lost(
                    f"the story {name} goes wrong with no fault of the filesystem. {problem}"
                )
            for site in trial.sites.values():
                self.sites.setdefault(site.name, (name, site))
        self.cases = [
            Case(*each, fault) for each in self.sites.values() for fault in each[1].faults
        ]
        gc.collect()
        gc.freeze()
        gc.disable()  # it would close files at unforeseeable moments

    def attempt(self, story, cases):
        """Returns the trial, and what is wrong after it, if anything."""
        self.runs += 1
        trial = Trial(cases, self.tolerant, self.suspects)
        try:
            found, expected = self.stage.tell(self.stories[story], trial), self.expected[story]
        except Exception as error:
            return trial, "".join(traceback.format_exception_only(error)).strip()
        return trial, difference(found, expected)

    def alone(self, case):
        trial, problem = self.attempt(case.story, [case])
        if not trial.outcomes:
            problem = "the story did not reach this site again"
        return case, FAILED if problem else trial.outcomes[case], problem

    def group(self, case):
        """Cases of one group can share a run. Those that need a restart stay among themselves."""
        kind = self.stories[case.story].kind
        if case.is_absorbed or case.fault in MILD:
            return kind, "absorbed" if case.is_absorbed else "mild"
        return kind, "tolerated" if family(case) in self.tolerant else "restarts"

    def run(self, cases, until):
        """Yields each case with its outcome, and with the problem if it failed."""
        waiting = dict.fromkeys(cases)
        while waiting and not until():
            first = next(iter(waiting))
            group = self.group(first)
            alike = [case for case in waiting if self.group(case) == group]
            trial, problem = self.attempt(first.story, alike)
            if problem or not trial.outcomes:
                results = list(self.blame(first.story, list(trial.outcomes) or [first], problem))
            else:
                proven, suspects = trial.sort_out()
                results = [(case, outcome, None) for case, outcome in proven.items()]
                if not results and suspects <= self.suspects:
                    results = [self.alone(first)]
                self.suspects |= suspects
            gc.collect(0)  # only this run's objects, since all the older ones would take longer
            for case, outcome, problem in results:
                waiting.pop(case, None)
                if outcome != SURVIVED:
                    self.tolerant.discard(family(case))
                elif not case.is_absorbed and case.fault not in MILD:
                    self.tolerant.add(family(case))
                yield case, outcome, problem

    def blame(self, story, cases, problem):
        """Halve the cases of a failed run, and then try them one by one until one fails."""
        while len(cases) > MOST_RESTARTS:
            halves = cases[: len(cases) // 2], cases[len(cases) // 2 :]
            if not (half := next((h for h in halves if self.attempt(story, h)[1]), None)):
                break
            cases = half
        for case in reversed(cases):
            yield (result := self.alone(case))
            if result[1] == FAILED:
                return
        if problem:
            yield cases[-1], FAILED, f"only after {[case.name for case in cases[:-1]]}: {problem}"


@contextmanager
def sweep(stories, alter):
    """Takes this interpreter over, and yields a `Sweep` in a temporary folder."""
    folder = Path(tempfile.mkdtemp(prefix="inject-", dir="/dev/shm"))
    os.environ.update(SLURMRL_PROFILE="none", XDG_STATE_HOME=f"{folder}/tmp", HF_HUB_OFFLINE="1")
    os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    alter()
    machine_module.install(disk_module.write_log)
    disk_module.install()
    from slurmrl.protocol import files

    sys.dont_write_bytecode = True
    files._RETRY_DELAYS = [0.001] * len(files._RETRY_DELAYS)
    (folder / "tmp").mkdir()
    tempfile.tempdir = f"{folder}/tmp"
    try:
        yield Sweep(folder, stories)
    finally:
        shutil.rmtree(folder)
