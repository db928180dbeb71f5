"""64 episodes with a tool that takes a second: all at once, against one at a time.

python benchmarks/cpu/episodes.py [key=value ...]
"""

import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests/support"))
sys.path.insert(0, str(Path(__file__).parents[1]))
import tiny_chat
from contest import run_slurmrl, steps

EPISODES, GROUP = 64, 8
TOOL = """
import time

def locker(number: int):
    time.sleep(1)
    return "hat"

def noise(completions):
    return list(range(len(completions)))
"""


def main(overrides: list[str]) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        root, seconds = Path(temporary), {}
        tiny_chat.make_caller(root / "model")
        (root / "tool.py").write_text(TOOL)
        (root / "train.jsonl").write_text(json.dumps({"prompt": tiny_chat.QUESTION}))
        config = {
            "model": {"path": "model"},
            "data": {"train": "train.jsonl"},
            "environment": {"tools": ["tool.py:locker"], "max_turns": 2},
            "rewards": ["tool.py:noise"],
            "trainer": {"lr": 0, "prompts_per_step": EPISODES // GROUP},
            "rollout": {"engine": "vllm", "group_size": GROUP, "max_new_tokens": 8},
        }
        config["rollout"] |= {"max_staleness": 0, "temperature": 0.1}
        (root / "config.yaml").write_text(json.dumps(config))
        for count, timed in ((1, 1), (EPISODES, 4)):
            own = [f"environment.concurrency={count}", *overrides]
            result = run_slurmrl(root / str(count), root / "config.yaml", own, steps(1 + timed))
            assert result.mean("tool_calls") == 1
            seconds[count] = result.median("wait_seconds", after=1)
            print(f"{count} at a time: {seconds[count]:.2f} s for {EPISODES} episodes", flush=True)
        print(f"{seconds[1] / seconds[EPISODES]:.1f} times as fast")


if __name__ == "__main__":
    main(sys.argv[1:])
