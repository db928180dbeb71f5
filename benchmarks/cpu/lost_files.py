"""Delete each file and folder of real runs in turn, and prove what `verify` then says.

Every resume and export that should still work is run, and compared byte for byte with that of the
whole run. The exit status is 1 if any deletion was neither harmless nor reported by name.
"""

import argparse
import logging
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests/support"))

import tiny
import warm
from damage.deletions import Sweep, make_run

LORA = ("lora.rank=4", "algorithm.kl=0.1")
RUNS = {
    "full-finished": (False, ()),
    "full-stopped": (True, ()),
    "lora-finished": (False, LORA),
    "lora-stopped": (True, LORA),
}
COLUMNS = ("harmless", "reported", "resumes run", "exports run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--paths", default="**/*", help="a glob within the run directory")
    parser.add_argument("--no-jobs", action="store_true", help="only see that they are accepted")
    options, faults = parser.parse_args(), []
    warm.enable()
    logging.disable()  # each repair would log a warning
    print(f"| Run | Deleted | {' | '.join(map(str.capitalize, COLUMNS))} | Faults |\n{'|---' * 7}|")
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny.make_model(Path(scratch, "model"))
        for name in options.runs:
            is_stopped, overrides = RUNS[name]
            project = make_run(Path(scratch, name), model, is_stopped, *overrides)
            tally = Sweep(project, runs_jobs=not options.no_jobs).run(options.paths)
            counts = [tally.counts[column] for column in COLUMNS]
            row = [name, sum(counts[:2]) + len(tally.faults), *counts, len(tally.faults)]
            print(f"| {' | '.join(map(str, row))} |", flush=True)
            faults += (f"{name}, {fault}" for fault in tally.faults)
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
