"""`math` on GSM8K's own solutions: against their answers, and against answers that are off by one.

python benchmarks/cpu/math_reward.py TEST.jsonl     (with the columns `question` and `answer`)
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from math_verify import parse, verify

DISPATCH_JOB = Path(sys.executable).with_name("dispatch_job")
CONFIG = Path(__file__).parents[2] / "examples/gsm8k/one_gpu.yaml"


def main(path: str) -> None:
    solutions = [json.loads(line)["answer"] for line in Path(path).read_text().splitlines()]
    answers = [int(text.rpartition("####")[2].replace(",", "")) for text in solutions]
    for shift in (0, 1, -1):
        pairs = [(text, str(n + shift)) for text, n in zip(solutions, answers, strict=True)]
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
            file.writelines(json.dumps({"completion": c, "answer": a}) + "\n" for c, a in pairs)
            file.flush()
            started = time.monotonic()
            command = [DISPATCH_JOB, "score", CONFIG, file.name, "rewards=[math]"]
            lines = subprocess.check_output(command).splitlines()
        ours = sum(json.loads(line)["reward"] for line in lines), time.monotonic() - started
        started = time.monotonic()
        theirs = sum(verify(parse(a), parse(c)) for c, a in pairs), time.monotonic() - started
        for name, (accepted, seconds) in {
            "dispatch_job score": ours,
            "math-verify": theirs,
        }.items():
            rate = len(pairs) / seconds
            print(f"{shift:+}: {name} accepts {accepted:.0f} of {len(pairs)}, {rate:.0f} a second")


if __name__ == "__main__":
    main(*sys.argv[1:])
