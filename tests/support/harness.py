"""Driving dispatch_job and a sandbox Slurm cluster as a user would. Benchmarks use this too."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import warm
from tiny import GATED_REWARDS

from slurmrl.data.order import row_of
from slurmrl.protocol.provenance import CARD, STAGES
from slurmrl.protocol.run.directory import Run
from slurmrl.tracking import history

ROOT = Path(__file__).parents[2]
SUPPORT = ROOT / "tests/support"
DISPATCH_JOB = shutil.which(
    "dispatch_job", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}"
)
QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "SLURMRL_PROFILE": "none",
    "SLURMRL_CACHE_DIR": str(Path(tempfile.gettempdir()) / f"slurmrl-tests-{os.getuid()}/cache"),
    "XDG_STATE_HOME": str(Path(tempfile.gettempdir()) / f"slurmrl-tests-{os.getuid()}"),
}
os.environ.update(QUIET)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process would compile slurmrl again
# Every process pays for its own imports and has only its own memory; see warm.py.
COLD = {"COLD_TESTS": "1"}
# Steps so small that versions are deltas, and chains so short that faults meet full copies too.
DELTAS = ["trainer.lr=1e-5", "trainer.full_weights_every=4"]


def wait_for(what, condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.05)
    return value


def abandon(submission):
    """As if the command that created a local run had ended without starting it."""
    origin = vars(submission.origin) | {"process_started": 0}
    (submission.folder / "origin.json").write_text(json.dumps(origin))


def model_files(folder):
    """An export's content by name, but for its card, which tells how the run got there."""
    paths = (path for path in sorted(folder.iterdir()) if not path.name.startswith("."))
    return {path.name: path.read_bytes() for path in paths if path.name not in (CARD, STAGES)}


class Command(subprocess.Popen):
    def __exit__(self, error, *details):
        """A failed test must not wait for a run that will never end."""
        try:
            if error is None:
                self.wait(300)
        finally:
            self.kill()
            super().__exit__(error, *details)


class Project:
    """A user's folder, whose config.yaml puts the run in `run`."""

    def __init__(self, folder: Path, run_dir="run", env=None, wrapper=()):
        self.folder, self.env, self.wrapper = folder, dict(env or {}), wrapper
        self.run = Run(folder / run_dir)

    def start(self, *arguments, **options):
        command = [*self.wrapper, DISPATCH_JOB, *map(str, arguments)]
        env = {**os.environ, **QUIET, **self.env}
        return Command(command, cwd=self.folder, env=env, text=True, **options)

    def call(self, *arguments, expect=0):
        with self.start(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            out, err = process.communicate(timeout=400)
        assert process.returncode == expect, f"{out}\n{err}\n{self.logs()}"
        return subprocess.CompletedProcess(arguments, expect, out, err)

    def logs(self):
        paths = sorted(self.run.root.rglob("*.log")) if self.run.root.is_dir() else []
        return "\n".join(f"== {p}\n{p.read_text(errors='replace')[-6000:]}" for p in paths)

    def status(self):
        return json.loads(self.call("status", self.run.root, "--json").stdout)

    def lines(self, command, *options):
        output = self.call(command, self.run.root, *options).stdout
        return [json.loads(line) for line in output.splitlines()]

    def steps(self):
        return [row for row in history.metrics(self.run) if "loss" in row]

    def wait_for_steps(self, count, after_attempt=0, seconds=240):
        """Until an attempt later than `after_attempt` has trained `count` more steps."""

        def trained():
            return {(r["attempt"], r["step"]) for r in self.steps() if r["attempt"] > after_attempt}

        before = trained()
        self.wait_for(f"{count} more steps", lambda: len(trained() - before) >= count, seconds)

    def inject(self, code):
        """Have every Python process of the run execute `code` as it starts."""
        (self.folder / "fault").mkdir(exist_ok=True)
        with (self.folder / "fault/sitecustomize.py").open("a") as file:
            file.write(f"{code}\n")
        path = [str(self.folder / "fault"), os.environ.get("PYTHONPATH")]
        self.env["PYTHONPATH"] = os.pathsep.join(filter(None, path))

    def add_gate(self, steps):
        """From now on the run goes only as far as `allow` says, so that faults hit where meant."""
        rows = 4 * steps
        due = {row_of(ticket, rows, 0): ticket // 4 + 1 for ticket in range(rows)}
        for name, numbers in (("train", range(rows)), ("eval", range(rows, rows + 4))):
            lines = [{"prompt": f"say {i}", "due": due.get(i, 0)} for i in numbers]
            (self.folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, lines)))
        (self.folder / "rewards.py").write_text(GATED_REWARDS)
        self.allow(0, wait=False)
        # With four, the next step's rewards, waiting at the gate, would hold up a second try.
        patient = ["rewards.0.timeout_seconds=600", "rewards.0.processes=5"]
        return ["config.yaml", f"trainer.steps={steps}", *patient, *DELTAS]

    def allow(self, step, wait=True, after_attempt=0):
        """Let the run go on to `step`, and wait until a later attempt than given has trained it."""
        (self.folder / "allowed").write_text(str(step))
        if wait:
            self.wait_for(
                f"step {step}",
                lambda: any(
                    r["step"] == step and r["attempt"] > after_attempt for r in self.steps()
                ),
            )

    def wait_for(self, what, condition, seconds=240):
        try:
            return wait_for(what, condition, seconds)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.logs()}") from None

    def processes(self, module=""):
        """Those of slurmrl that work in this folder."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                command = " ".join(process.cmdline())
                if f"-m slurmrl.{module}" in command and Path(process.cwd()) == self.folder:
                    found.append(process)
        return found

    def assert_deltas_were_served(self):
        """The last version is always full."""
        *sizes, full = (row["weights_bytes"] for row in self.steps())
        assert max(sizes) < full / 5
        assert "in place" not in (logs := self.call("logs", self.run.root).stdout)
        assert "afresh" not in logs

    def assert_each_prompt_trained_once(self, steps, prompts=4, group=4):
        """By the samples themselves, not by the trainer's own ledger."""
        rows = self.run.facts.rows["train"]
        expected = [
            (ticket // prompts + 1, row_of(ticket, rows, 0))
            for ticket in range(steps * prompts)
            for _ in range(group)
        ]
        assert [(s["step"], s["row"]) for s in self.lines("samples", "--json")] == expected
        self.call("verify", self.run.root)


class Sandbox:
    """A real Slurm cluster of four nodes on this machine."""

    def __init__(self, accounts=False):
        self.accounts = accounts
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))
        self.env = {
            "SLURM_CONF": f"{self.folder}/etc/slurm.conf",
            "PATH": f"{self.folder}/bin:{os.environ['PATH']}",
        }

    @staticmethod
    def missing(accounts=False):
        path = f"{os.environ['PATH']}:/usr/sbin"
        if os.geteuid() or not shutil.which("slurmctld", path=path):
            return "needs root, and Slurm installed"
        if accounts and not all(shutil.which(name, path=path) for name in ("slurmdbd", "mariadbd")):
            return "needs slurmdbd and MariaDB"

    def up(self):
        env = os.environ | {"SLURM_SANDBOX_DB": "1" * self.accounts}
        subprocess.run([ROOT / "tests/tools/slurm-sandbox", "up", self.folder], env=env, check=True)

    def admit(self, project):
        """Have the project submit to this cluster."""
        project.env |= self.env
        config = project.folder / "config.yaml"
        config.write_text(config.read_text().replace("backend: local", "backend: auto"))

    def down(self):
        subprocess.run([ROOT / "tests/tools/slurm-sandbox", "down", self.folder], check=True)

    def call(self, command):
        options = {"env": {**os.environ, **self.env}, "cwd": self.folder, "text": True}
        return subprocess.check_output(shlex.split(command), **options).strip()

    def jobs(self):
        return self.call("squeue -h -o %i").split()

    def host_pid(self, host):
        return int((self.folder / "run" / f"{host}.pid").read_text())

    def cut_power(self, host):
        """Slurm is told at once, which only saves waiting for its own timeout."""
        os.kill(self.host_pid(host), signal.SIGKILL)
        self.call(f"scontrol update NodeName={host} State=DOWN Reason=power")

    @contextmanager
    def short_memory(self):
        """The controller forgets a job at once, and not after five minutes."""
        path = Path(self.env["SLURM_CONF"])
        usual = path.read_text()
        path.write_text(f"{usual}\nMinJobAge=2\n")
        self.call("scontrol reconfigure")
        try:
            yield
        finally:
            path.write_text(usual)
            self.call("scontrol reconfigure")

    def clear(self):
        if jobs := self.jobs():
            self.call(f"scancel {' '.join(jobs)}")
        self.up()
        wait_for("an empty queue", lambda: not self.jobs())


@contextmanager
def slurm_sandbox(accounts=False):
    sandbox = Sandbox(accounts)
    try:
        sandbox.up()
        yield sandbox
    finally:
        sandbox.down()
        shutil.rmtree(sandbox.folder)


def call_warm(folder, jobs):
    """Runs each list of arguments. Returns all output, in which a failure shows as `== status`."""
    warm.enable()
    output = []
    for arguments in jobs:
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with Project(folder).start(*arguments, **streams) as command:
            output += [" ".join(map(str, ["==", *arguments])), command.communicate()[0]]
        if command.returncode:
            output.append(f"== status {command.returncode}")
    return "\n".join(output)
