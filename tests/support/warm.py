"""Runs many commands in a row without paying for Python's imports each time.

python warm.py JOBS.json, where a job is a list of `dispatch_job`'s arguments. The agents, ranks and
workers are the real ones, but they are forked from this process instead of being started afresh.
"""

import json
import os
import runpy
import subprocess
import sys
import traceback
import warnings
from importlib import import_module
from pathlib import Path

os.environ |= {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
os.environ["TOKENIZERS_PARALLELISM"] = "false"


class Forked(subprocess.Popen):
    def _execute_child(self, *arguments, execute=subprocess.Popen._execute_child):
        command, env, outputs = arguments[0], arguments[6], (arguments[13], arguments[15])
        if list(command[1:3]) != ["-P", "-m"] or command[3].endswith(".server"):
            return execute(self, *arguments)
        if pid := os.fork():
            self.pid, self._child_created = pid, True
            return
        status = 1
        try:
            for number, output in enumerate(outputs, 1):
                os.dup2(output if output >= 0 else number, number)
            if env is not None:
                os.environ.clear()
                os.environ.update(env)
            sys.argv = list(command[3:])
            runpy.run_module(command[3], run_name="__main__")
            status = 0
        except SystemExit as ending:
            status = ending.code or 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)


def main(path):
    warnings.filterwarnings("ignore")
    for name in (
        "trainers.offline",
        "rollout.worker",
        "rollout.engines.transformers_engine",
        "cli.control",
    ):
        import_module(f"slurmrl.{name}")
    for name in ("peft", "transformers.models.llama.modeling_llama", "torch._inductor.compile_fx"):
        import_module(name)
    subprocess.Popen = Forked
    for arguments in json.loads(Path(path).read_text()):
        print("==", *arguments, flush=True)
        sys.argv = ["dispatch_job", *map(str, arguments)]
        try:
            import_module("slurmrl.cli.main").main()
        except SystemExit as ending:
            if ending.code:
                print("== status", ending.code, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
